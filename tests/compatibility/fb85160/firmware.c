/* The message engine's firmware: it walks subgraphs, keeps their flow control, and posts WQEs.
 *
 * A subgraph issues until something holds it, and notes what. Only the event that ends that hold
 * makes it ready again, so a held subgraph costs nothing, and most completions cost little.
 * The hardware checks each WQE as it is posted, and issues nothing after a bad one.
 */
#include <stdbool.h>
#include <stddef.h>

#include "hardware.h"

/* A taken branch costs three cycles, so the usual path should fall through. */
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))

struct subgraph {
    _Alignas(SLOT_BYTES) union {
        uint8_t marks[MAX_WINDOW]; /* see STATE_OFFSET in rtl/spec/firmware.py */
        uint32_t mark_words[MAX_WINDOW / 4];
    };
    struct subgraph_state state;
    uint32_t count;
    uint32_t window;
    uint32_t completed;
    uint32_t wake_at;   /* the value of `completed` that ends a SYNC or FINISHING hold */
    uint32_t received;  /* no RECV before this WQE is in flight */
    uint32_t fetched;   /* WQEs before this one have arrived in the ring */
    uint32_t requested; /* and those before this one have been asked for */
    uint64_t address;   /* of WQE `requested` */
    bool has_nmc_room;  /* handed over by the REDUCE that freed it */
    uintptr_t port;
    const volatile uint32_t *headers;
    struct subgraph *link; /* a slot is on one list at most */
};

_Static_assert(sizeof(struct subgraph) == SLOT_BYTES, "an entry is the offset of its mark");
_Static_assert(1u << ENTRY_SLOT_SHIFT == SLOT_BYTES, "an entry is the offset of its mark");
_Static_assert(offsetof(struct subgraph, state) == STATE_OFFSET, "the host reads it there");
_Static_assert(EVENT_KIND_COMPLETED << EVENT_KIND_SHIFT == REGION_BASE(REGION_DATA),
               "a completion with no error is the address of its mark");
_Static_assert(RING_WQES >= 2 * FETCH_WQES, "fetching overlaps issuing");

struct queue {
    struct subgraph *first;
    struct subgraph **end; /* the link to set next */
};

static struct subgraph slots[SLOTS] __attribute__((section(".bss.slots")));

static struct {
    struct queue ready;
    struct queue nmc_waiters;
    uint32_t nmc_room;
    struct subgraph *free;
    uint32_t unprepared; /* slots */
} engine;

INLINE uint32_t min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

/* Whether a header is a bare SEND, RECV, WRITE or WRITE_IMM, or a mark is one that none awaits. */
INLINE bool is_plain(uint32_t header_or_mark)
{
    return header_or_mark <= OPCODE_WRITE_IMM;
}

/* ---- Lists ---- */

INLINE void clear(struct queue *queue)
{
    queue->first = NULL;
    queue->end = &queue->first;
}

INLINE void push(struct queue *queue, struct subgraph *s)
{
    s->link = NULL;
    *queue->end = s;
    queue->end = &s->link;
}

INLINE struct subgraph *pop(struct queue *queue)
{
    struct subgraph *s = queue->first;
    if (!(queue->first = s->link))
        queue->end = &queue->first;
    return s;
}

INLINE void wake(struct subgraph *s)
{
    s->state.held = HOLD_NONE;
    push(&engine.ready, s);
}

INLINE void free_slot(struct subgraph *s)
{
    s->link = engine.free;
    engine.free = s;
}

/* Once for each slot after a restart: a subgraph that ends leaves its marks clear. */
static void prepare_slot(void)
{
    uint32_t slot = SLOTS - engine.unprepared--;
    struct subgraph *s = &slots[slot];
#pragma clang loop unroll(full)
    for (uint32_t word = 0; word < MAX_WINDOW / 4; word++)
        s->mark_words[word] = 0;
    s->has_nmc_room = false;
    s->port = port_of_slot(slot);
    s->headers = headers_of_slot(slot);
    free_slot(s);
}

/* ---- Issuing ---- */

/* A subgraph has one fetch under way at most, which its place in the completion queue covers. */
INLINE void prefetch(struct subgraph *s)
{
    const uint32_t first = s->requested, left = s->count - first;
    if (!left || first != s->fetched || first - s->state.next > RING_WQES - FETCH_WQES)
        return;
    const uint64_t address = s->address;
    const uintptr_t port = s->port;
    const uint32_t count = min(left, FETCH_WQES - (uint32_t)address / WQE_BYTES % FETCH_WQES);
    command(port, SLOT_COMMANDS_ARGUMENT, (uint32_t)address);
    command(port, SLOT_COMMANDS_ARGUMENT + 4, address >> 32);
    command(port, SLOT_COMMANDS_FETCH, first % RING_WQES | count << FETCH_COUNT_SHIFT);
    s->requested = first + count;
    s->address = address + count * WQE_BYTES;
}

/* Whether WQE `index` is in flight. If so, its completion will wake the subgraph. */
INLINE bool await(struct subgraph *s, uint32_t index)
{
    uint8_t *mark = &s->marks[index % MAX_WINDOW];
    if (!*mark)
        return false;
    *mark |= AWAITED;
    return true;
}

/* Whether any WQE before `next` is in flight. If so, the last to complete wakes the subgraph. */
INLINE bool await_all(struct subgraph *s, uint32_t next)
{
    s->wake_at = next;
    return s->completed != next;
}

/* Whether any RECV before `next` is in flight. If so, the oldest will wake the subgraph. */
INLINE bool await_receives(struct subgraph *s, uint32_t next)
{
    uint32_t index = next - min(next - s->received, s->window);
    while (index != next && s->marks[index % MAX_WINDOW] != OPCODE_RECV)
        index++;
    s->received = index;
    return index != next && await(s, index);
}

/* Whether the NMC is full. If so, the subgraph joins the queue for it. */
INLINE bool await_nmc(struct subgraph *s)
{
    if (RARELY(s->has_nmc_room)) {
        s->has_nmc_room = false;
    } else if (RARELY(!engine.nmc_room)) {
        push(&engine.nmc_waiters, s);
        return true;
    } else {
        engine.nmc_room--;
    }
    return false;
}

/* What, apart from the window, keeps WQE `next` from issuing. */
INLINE enum hold check(struct subgraph *s, uint32_t next, uint32_t header, uint32_t window)
{
    uint32_t distance = FIELD(header, WQE_WQE_SYNC);
    if (distance - 1 < window && RARELY(await(s, next - distance))) /* from 1 to the window */
        return HOLD_WQE_SYNC;
    if (RARELY(header & (FLOW_SYNC | FLOW_RX_SYNC) << WQE_FLOW_SHIFT)) {
        if (header & FLOW_SYNC << WQE_FLOW_SHIFT) {
            if (await_all(s, next))
                return HOLD_SYNC;
        } else if (await_receives(s, next)) {
            return HOLD_RX_SYNC;
        }
    }
    if (FIELD(header, WQE_OPCODE) == OPCODE_REDUCE && await_nmc(s))
        return HOLD_NMC_ROOM;
    return HOLD_NONE;
}

/* Posts WQEs, counting them in `*next`, until something holds the subgraph. Says what. */
INLINE enum hold issue(struct subgraph *s, uint32_t *next)
{
    const uint32_t fetched = s->fetched, window = s->window;
    const volatile uint32_t *headers = s->headers;
    const uintptr_t port = s->port;

    while (*next != fetched) {
        const uint32_t index = *next, header = headers[index % RING_WQES];
        uint8_t *mark = &s->marks[index % MAX_WINDOW];
        if (RARELY(await(s, index - window)))
            return HOLD_WINDOW;
        if (RARELY(!is_plain(header))) {
            enum hold hold = check(s, index, header, window);
            if (RARELY(hold != HOLD_NONE))
                return hold;
            bool waits = FIELD(header, WQE_OPCODE) == OPCODE_WAIT;
            if (RARELY(waits || header & FLOW_FENCE << WQE_FLOW_SHIFT)) {
                command(port, SLOT_COMMANDS_POST, (*next)++);
                *mark = FIELD(header, WQE_OPCODE) | AWAITED;
                return waits ? HOLD_WAIT : HOLD_FENCE;
            }
        }
        command(port, SLOT_COMMANDS_POST, (*next)++);
        *mark = FIELD(header, WQE_OPCODE);
    }
    return fetched == s->count ? HOLD_FINISHING : HOLD_FETCH;
}

INLINE void advance(struct subgraph *s)
{
    uint32_t next = s->state.next;
    enum hold hold = issue(s, &next);
    s->state.next = next;
    s->state.held = hold;
    if (hold != HOLD_FINISHING) {
        prefetch(s);
    } else if (!await_all(s, next)) {
        command(s->port, SLOT_COMMANDS_FINISH, s->window);
        free_slot(s);
    }
}

/* ---- Events ---- */

INLINE void on_offered(void)
{
    if (RARELY(!engine.free))
        prepare_slot();
    struct subgraph *s = engine.free;
    engine.free = s->link;
    s->state.next = s->completed = s->wake_at = s->received = s->fetched = s->requested = 0;
    s->state.held = HOLD_FETCH;
    s->state.number = read_register(CORE_REGISTERS_OFFER_NUMBER);
    s->window = read_register(CORE_REGISTERS_OFFER_WINDOW);
    s->count = read_register(CORE_REGISTERS_OFFER_COUNT);
    s->address = read_register(CORE_REGISTERS_OFFER_ADDRESS) |
                 (uint64_t)read_register(CORE_REGISTERS_OFFER_ADDRESS + 4) << 32;
    command(s->port, SLOT_COMMANDS_ACCEPT, 1);
    if (RARELY(!s->count))
        wake(s);
    else
        prefetch(s);
}

INLINE void on_fetched(struct subgraph *s)
{
    s->fetched = s->requested;
    if (s->state.held == HOLD_FETCH)
        wake(s);
    prefetch(s);
}

INLINE void on_completed(uint8_t *mark)
{
    struct subgraph *s = (struct subgraph *)((uintptr_t)mark & -SLOT_BYTES);
    const uint32_t was = *mark, completed = s->completed + 1;
    *mark = 0;
    s->completed = completed;
    if (RARELY(completed == s->wake_at))
        wake(s);
    if (!RARELY(!is_plain(was)))
        return;
    if (was & AWAITED)
        wake(s);
    if ((was & ~AWAITED) != OPCODE_REDUCE)
        return;
    if (RARELY(engine.nmc_waiters.first)) {
        struct subgraph *waiter = pop(&engine.nmc_waiters);
        waiter->has_nmc_room = true;
        wake(waiter);
    } else {
        engine.nmc_room++;
    }
}

/* Reports the failure, and then changes nothing more, so that the host finds the scene intact. */
static _Noreturn void on_failed(struct subgraph *s, uint32_t event)
{
    const bool posted = FIELD(event, EVENT_KIND) == EVENT_KIND_COMPLETED;
    const uint32_t newest = s->state.next - 1;
    const uint32_t age = (newest - FIELD(event, ENTRY_INDEX)) % MAX_WINDOW;
    s->state.held = HOLD_FAILED;
    command(s->port, SLOT_COMMANDS_ARGUMENT,
            FIELD(event, EVENT_STATUS) << FAILURE_STATUS_SHIFT | posted << FAILURE_POSTED_SHIFT);
    command(s->port, SLOT_COMMANDS_FAIL, posted ? newest - age : s->fetched);
    for (;;)
        read_register(CORE_REGISTERS_NEXT_EVENT);
}

/* Handles `event`, and all those behind it. */
INLINE void drain(uint32_t event)
{
    for (;;) {
        while (event - REGION_BASE(REGION_DATA) < 1u << EVENT_ENTRY_WIDTH) {
            const uint32_t following = read_register(CORE_REGISTERS_POLL_EVENT);
            on_completed((uint8_t *)event);
            event = following;
        }
        if (!RARELY(event))
            return;
        struct subgraph *s = &slots[FIELD(event, ENTRY_SLOT)];
        if (RARELY(FIELD(event, EVENT_STATUS) != STATUS_SUCCESS))
            on_failed(s, event);
        if (FIELD(event, EVENT_KIND) == EVENT_KIND_FETCHED)
            on_fetched(s);
        else
            on_offered();
        event = read_register(CORE_REGISTERS_POLL_EVENT);
    }
}

/* Slots are prepared in idle time, so that a launch waits neither for all of them nor for each. */
INLINE uint32_t next_event(void)
{
    while (RARELY(engine.unprepared)) {
        uint32_t event = read_register(CORE_REGISTERS_POLL_EVENT);
        if (event)
            return event;
        prepare_slot();
    }
    return read_register(CORE_REGISTERS_NEXT_EVENT);
}

/* Events come before issuing, so that a busy engine wakes a subgraph once for many completions. */
_Noreturn void run(void)
{
    clear(&engine.ready);
    clear(&engine.nmc_waiters);
    engine.nmc_room = NMC_QUEUE_DEPTH;
    engine.free = NULL;
    engine.unprepared = SLOTS;
    for (;;) {
        drain(next_event());
        while (engine.ready.first)
            advance(pop(&engine.ready));
    }
}
