/* Access to the engine's hardware. spec.h is generated from rtl/spec. */
#ifndef HARDWARE_H
#define HARDWARE_H

#include "spec.h"

#define FIELD(word, name) ((word) >> name##_SHIFT & ((1u << name##_WIDTH) - 1))
#define REGION_BASE(region) ((region) * REGION_BYTES)

static inline uint32_t read_register(uint32_t offset)
{
    return *(volatile uint32_t *)(REGION_BASE(REGION_REGISTERS) + offset);
}

/* `port` is the address of a slot's commands. */
static inline void command(uintptr_t port, uint32_t offset, uint32_t word)
{
    *(volatile uint32_t *)(port + offset) = word;
}

static inline uintptr_t port_of_slot(uint32_t slot)
{
    return REGION_BASE(REGION_COMMANDS) + slot * SLOT_BYTES;
}

static inline const volatile uint32_t *headers_of_slot(uint32_t slot)
{
    return (const volatile uint32_t *)REGION_BASE(REGION_HEADERS) + slot * RING_WQES;
}

_Noreturn void run(void);

#endif
