/* What the compiler calls for the operations that RV32I lacks, under libgcc's names.
 *
 * Each function is weak, so that firmware may bring its own, and has a section to itself, so that
 * the linker drops it if nothing calls it.
 */
#include <stddef.h>
#include <stdint.h>

#define HELPER(type, name) __attribute__((weak, section(".text." #name))) type name
#define INLINE static inline __attribute__((always_inline))

/* A function, so that the fault's message has its name. */
INLINE void division_by_zero(void) { __builtin_trap(); }

/* The same long multiplication and division serve both widths. */
#define ARITHMETIC(mode, U, S)                                                                    \
    HELPER(U, __mul##mode##3)(U a, U b)                                                           \
    {                                                                                             \
        U product = 0;                                                                            \
        for (; b; a <<= 1, b >>= 1)                                                               \
            if (b & 1)                                                                            \
                product += a;                                                                     \
        return product;                                                                           \
    }                                                                                             \
                                                                                                  \
    /* Gives the quotient, and leaves the remainder in `rest`. */                                 \
    INLINE U divide_##mode(U *rest, U divisor)                                                    \
    {                                                                                             \
        if (!divisor)                                                                             \
            division_by_zero();                                                                   \
        U quotient = 0, bit = 1;                                                                  \
        for (; divisor <= *rest >> 1; bit <<= 1)                                                  \
            divisor <<= 1;                                                                        \
        for (; bit; bit >>= 1, divisor >>= 1)                                                     \
            if (*rest >= divisor) {                                                               \
                *rest -= divisor;                                                                 \
                quotient |= bit;                                                                  \
            }                                                                                     \
        return quotient;                                                                          \
    }                                                                                             \
                                                                                                  \
    INLINE U magnitude_##mode(S a) { return a < 0 ? -(U)a : (U)a; }                               \
                                                                                                  \
    HELPER(U, __udiv##mode##3)(U a, U b) { return divide_##mode(&a, b); }                         \
                                                                                                  \
    HELPER(U, __umod##mode##3)(U a, U b)                                                          \
    {                                                                                             \
        divide_##mode(&a, b);                                                                     \
        return a;                                                                                 \
    }                                                                                             \
                                                                                                  \
    HELPER(S, __div##mode##3)(S a, S b)                                                           \
    {                                                                                             \
        const U quotient = __udiv##mode##3(magnitude_##mode(a), magnitude_##mode(b));             \
        return (a < 0) != (b < 0) ? -quotient : quotient;                                         \
    }                                                                                             \
                                                                                                  \
    HELPER(S, __mod##mode##3)(S a, S b)                                                           \
    {                                                                                             \
        const U rest = __umod##mode##3(magnitude_##mode(a), magnitude_##mode(b));                 \
        return a < 0 ? -rest : rest;                                                              \
    }

ARITHMETIC(si, uint32_t, int32_t)
ARITHMETIC(di, uint64_t, int64_t)

/* Safe for an overlap in which `target` comes first. A misaligned word would be a fault. */
INLINE void copy_upwards(uint8_t *target, const uint8_t *source, size_t bytes)
{
    if (((uintptr_t)target | (uintptr_t)source) % 4 == 0)
        for (; bytes >= 4; bytes -= 4, target += 4, source += 4)
            *(uint32_t *)target = *(const uint32_t *)source;
    while (bytes--)
        *target++ = *source++;
}

HELPER(void *, memcpy)(void *target, const void *source, size_t bytes)
{
    copy_upwards(target, source, bytes);
    return target;
}

HELPER(void *, memmove)(void *target, const void *source, size_t bytes)
{
    if ((uintptr_t)target <= (uintptr_t)source)
        copy_upwards(target, source, bytes);
    else
        while (bytes--)
            ((uint8_t *)target)[bytes] = ((const uint8_t *)source)[bytes];
    return target;
}

HELPER(void *, memset)(void *target, int value, size_t bytes)
{
    while (bytes--)
        ((uint8_t *)target)[bytes] = value;
    return target;
}

HELPER(int, memcmp)(const void *left, const void *right, size_t bytes)
{
    for (const uint8_t *a = left, *b = right; bytes--; a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}
