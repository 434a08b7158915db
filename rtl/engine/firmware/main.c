/* The message engine's firmware: it walks subgraphs, keeps their flow control, and posts WQEs.
 *
 * A subgraph issues until something holds it, and notes what. Only the event that ends that hold
 * makes it ready again, so a held subgraph costs nothing, and most completions cost little.
 * The hardware checks each WQE as it is posted, and issues nothing after a bad one.
 */
#include <stdbool.h>
#include <stddef.h>

#include "hardware.h"

/* Everything is inlined into run(), which keeps the engine's state in registers. */
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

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
    uint32_t receives;  /* in flight */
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
_Static_assert(RING_WQES >= 2 * FETCH_WQES, "fetching overlaps issuing");

struct queue {
    struct subgraph *first, *last;
};

struct engine {
    struct queue ready;
    struct queue nmc_waiters;
    uint32_t nmc_room;
    struct subgraph *free;
    uint32_t slots_prepared;
};

static struct subgraph slots[SLOTS] __attribute__((section(".bss.slots")));

INLINE void push(struct queue *queue, struct subgraph *s)
{
    s->link = NULL;
    if (RARELY(queue->first))
        queue->last->link = s;
    else
        queue->first = s;
    queue->last = s;
}

INLINE struct subgraph *pop(struct queue *queue)
{
    struct subgraph *s = queue->first;
    queue->first = s->link;
    return s;
}

INLINE void wake(struct engine *engine, struct subgraph *s)
{
    s->state.held = HOLD_NONE;
    push(&engine->ready, s);
}

INLINE void free_slot(struct engine *engine, struct subgraph *s)
{
    s->link = engine->free;
    engine->free = s;
}

/* Once for each slot after a restart: a subgraph that ends leaves its marks clear. */
INLINE void prepare_slot(struct engine *engine)
{
    uint32_t slot = engine->slots_prepared++;
    struct subgraph *s = &slots[slot];
#pragma clang loop unroll(full)
    for (uint32_t word = 0; word < MAX_WINDOW / 4; word++)
        s->mark_words[word] = 0;
    s->receives = 0;
    s->has_nmc_room = false;
    s->port = port_of_slot(slot);
    s->headers = headers_of_slot(slot);
    free_slot(engine, s);
}

/* A subgraph has one fetch under way at most, which its place in the completion queue covers. */
INLINE void prefetch(struct subgraph *s)
{
    uint32_t first = s->requested;
    if (first - s->state.next > RING_WQES - FETCH_WQES || first != s->fetched || first == s->count)
        return;
    uint32_t count = FETCH_WQES - (uint32_t)s->address / WQE_BYTES % FETCH_WQES;
    if (count > s->count - first)
        count = s->count - first;
    command(s->port, SLOT_COMMANDS_ARGUMENT, (uint32_t)s->address);
    command(s->port, SLOT_COMMANDS_ARGUMENT + 4, s->address >> 32);
    command(s->port, SLOT_COMMANDS_FETCH, first % RING_WQES | count << FETCH_COUNT_SHIFT);
    s->requested = first + count;
    s->address += count * WQE_BYTES;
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

/* Whether the NMC is full. If so, the subgraph joins the queue for it. */
INLINE bool await_nmc(struct engine *engine, struct subgraph *s)
{
    if (s->has_nmc_room) {
        s->has_nmc_room = false;
    } else if (engine->nmc_room) {
        engine->nmc_room--;
    } else {
        push(&engine->nmc_waiters, s);
        return true;
    }
    return false;
}

INLINE enum hold check_flow(struct subgraph *s, uint32_t next, uint32_t header)
{
    uint32_t distance = FIELD(header, WQE_WQE_SYNC);
    if (distance && distance < s->window && await(s, next - distance))
        return HOLD_WQE_SYNC;
    if (RARELY(header & (FLOW_SYNC | FLOW_RX_SYNC) << WQE_FLOW_SHIFT)) {
        if (FIELD(header, WQE_FLOW) & FLOW_SYNC && await_all(s, next))
            return HOLD_SYNC;
        if (s->receives)
            return HOLD_RX_SYNC;
    }
    return HOLD_NONE;
}

/* Posts WQEs until something holds the subgraph, and says what. */
INLINE enum hold issue(struct engine *engine, struct subgraph *s)
{
    const uint32_t fetched = s->fetched, window = s->window;
    const volatile uint32_t *headers = s->headers;
    const uintptr_t port = s->port;

    for (uint32_t next = s->state.next; next != fetched; next++) {
        uint32_t header = headers[next % RING_WQES];
        if (RARELY(await(s, next - window)))
            return HOLD_WINDOW;
        uint32_t opcode = FIELD(header, WQE_OPCODE);
        if (header != opcode) {
            enum hold hold = check_flow(s, next, header);
            if (hold != HOLD_NONE)
                return hold;
        }
        if (opcode == OPCODE_REDUCE && await_nmc(engine, s))
            return HOLD_NMC_ROOM;

        command(port, SLOT_COMMANDS_POST, next);
        s->marks[next % MAX_WINDOW] = opcode;
        s->state.next = next + 1;
        s->receives += opcode == OPCODE_RECV;
        if (RARELY(opcode == OPCODE_WAIT || header & FLOW_FENCE << WQE_FLOW_SHIFT)) {
            s->marks[next % MAX_WINDOW] = opcode | AWAITED;
            return opcode == OPCODE_WAIT ? HOLD_WAIT : HOLD_FENCE;
        }
    }
    return fetched == s->count ? HOLD_FINISHING : HOLD_FETCH;
}

INLINE void advance(struct engine *engine, struct subgraph *s)
{
    enum hold hold = issue(engine, s);
    s->state.held = hold;
    if (hold != HOLD_FINISHING) {
        prefetch(s);
    } else if (!await_all(s, s->count)) {
        command(s->port, SLOT_COMMANDS_FINISH, s->window);
        free_slot(engine, s);
    }
}

INLINE void on_offered(struct engine *engine)
{
    if (RARELY(!engine->free))
        prepare_slot(engine);
    struct subgraph *s = engine->free;
    engine->free = s->link;
    s->address = read_register(CORE_REGISTERS_OFFER_ADDRESS) |
                 (uint64_t)read_register(CORE_REGISTERS_OFFER_ADDRESS + 4) << 32;
    s->count = read_register(CORE_REGISTERS_OFFER_COUNT);
    s->window = read_register(CORE_REGISTERS_OFFER_WINDOW);
    s->state.number = read_register(CORE_REGISTERS_OFFER_NUMBER);
    s->state.next = s->completed = s->wake_at = s->fetched = s->requested = 0;
    s->state.held = HOLD_FETCH;
    command(s->port, SLOT_COMMANDS_ACCEPT, 1);
    if (s->count)
        prefetch(s);
    else
        wake(engine, s);
}

INLINE void on_fetched(struct engine *engine, struct subgraph *s)
{
    s->fetched = s->requested;
    if (s->state.held == HOLD_FETCH)
        wake(engine, s);
    prefetch(s);
}

INLINE void on_completed(struct engine *engine, struct subgraph *s, uint8_t *mark)
{
    uint32_t opcode = *mark;
    *mark = 0;
    if (RARELY(++s->completed == s->wake_at))
        wake(engine, s);
    if (RARELY(opcode & AWAITED)) {
        opcode -= AWAITED;
        wake(engine, s);
    }
    if (opcode == OPCODE_RECV) {
        if (--s->receives == 0 && s->state.held == HOLD_RX_SYNC)
            wake(engine, s);
    } else if (opcode == OPCODE_REDUCE) {
        if (engine->nmc_waiters.first) {
            struct subgraph *waiter = pop(&engine->nmc_waiters);
            waiter->has_nmc_room = true;
            wake(engine, waiter);
        } else {
            engine->nmc_room++;
        }
    }
}

/* Reports the failure, and then changes nothing more, so that the host finds the scene intact. */
static _Noreturn void on_failed(struct subgraph *s, uint32_t event)
{
    bool posted = FIELD(event, EVENT_KIND) == EVENT_KIND_COMPLETED;
    uint32_t newest = s->state.next - 1;
    uint32_t index = posted ? newest - (newest - FIELD(event, ENTRY_INDEX)) % MAX_WINDOW : s->fetched;
    s->state.held = HOLD_FAILED;
    command(s->port, SLOT_COMMANDS_ARGUMENT,
            FIELD(event, EVENT_STATUS) << FAILURE_STATUS_SHIFT | posted << FAILURE_POSTED_SHIFT);
    command(s->port, SLOT_COMMANDS_FAIL, index);
    for (;;)
        read_register(CORE_REGISTERS_NEXT_EVENT);
}

INLINE void handle(struct engine *engine, uint32_t event)
{
    /* For a completion with no error this leaves just the entry, which locates its mark. */
    uint32_t entry = event - (EVENT_KIND_COMPLETED << EVENT_KIND_SHIFT);
    if (!RARELY(entry >= 1u << EVENT_ENTRY_WIDTH)) {
        uint8_t *mark = (uint8_t *)slots + entry;
        on_completed(engine, (struct subgraph *)((uintptr_t)mark & -SLOT_BYTES), mark);
    } else if (FIELD(event, EVENT_STATUS) != STATUS_SUCCESS) {
        on_failed(&slots[FIELD(event, ENTRY_SLOT)], event);
    } else if (FIELD(event, EVENT_KIND) == EVENT_KIND_FETCHED) {
        on_fetched(engine, &slots[FIELD(event, ENTRY_SLOT)]);
    } else {
        on_offered(engine);
    }
}

/* Events come before issuing, so that a busy engine wakes a subgraph once for many completions. */
_Noreturn void run(void)
{
    struct engine engine = {.nmc_room = NMC_QUEUE_DEPTH};
    for (;;) {
        uint32_t event;
        if (!RARELY(engine.slots_prepared < SLOTS)) {
            event = read_register(CORE_REGISTERS_NEXT_EVENT);
        } else if (!(event = read_register(CORE_REGISTERS_POLL_EVENT))) {
            prepare_slot(&engine);
            continue;
        }
        do
            handle(&engine, event);
        while ((event = read_register(CORE_REGISTERS_POLL_EVENT)));
        while (engine.ready.first)
            advance(&engine, pop(&engine.ready));
    }
}
