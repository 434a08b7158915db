"""The model's state: tables of records that the compiled loop changes in place.

`State`, at the end of this file, lists the tables, and the loop's functions take it as `m`. Each
class before it describes one row. Streams, packets, engines, NICs, QPs, subgraphs and WQEs are
numbered over all ranks together.

A queue is a linked list. Its owner has the fields `*_first` and `*_last`, and each member names
the one behind it, or NONE. A resource that does one thing at a time has a field `*_free_at`, the
time at which it will have done all that it has been given so far.
"""

import enum
from typing import Any, NamedTuple

from sim.model._records import Bool, Byte, Cycles, Int, Long, Real, Rough, Row, compiled

SRAM, HBM = 0, 1
"""The rows of `State.tiers`."""
READ, WRITE = 0, 1
"""The directions of a tier, in `State.channels`."""
NIC_READER, NIC_WRITER, NMC_READER, NMC_WRITER, NMC_TILE_READER = range(5)
"""The kinds of memory port that move payload, in `State.depths` and `State.batches`. The last is
the NMC's reader while it works on three or more operands, which it asks for a tile at a time."""
UP, DOWN = 0, 1
"""The directions of a cable, in `State.links`: towards the spines, and towards the NICs."""
ISSUE, COMPLETION = 0, 1
"""The rows of `State.timeline`."""
TRAINS_KEPT = 128
"""The length of each NIC's ring of trains: twice as many as it may start ahead of its wire."""
FLAG_TRAIN = -1
"""In place of an offset in a message: the packet with which a WRITE raises its launch flag."""
ACK_TRAIN = -2
"""Likewise, the ACK that completes the message."""


# ---- The run as a whole ----


class Config:
    """What the loop needs to know of the system. A run does not change it."""

    engines: Long  # of one chip
    nics: Long  # of one chip, that are cabled
    qps: Long  # one more than the highest QP number that the program connects
    streams: Long  # one more than the highest stream number that the program uses
    ring_wqes: Long  # WQEs that an engine can prefetch for each subgraph
    code_tier: Long  # the tier that holds the WQEs
    has_counter: Bool  # whether the program has a launch counter
    counter: Long  # its address
    nmc_operands: Long  # the most that one REDUCE may have
    nmc_width: Long  # bytes a cycle
    nic_width: Long  # bytes a cycle
    link_rate: Real  # bytes a cycle
    send_rate: Real  # the lesser of those two, at which a NIC's packets leave
    least_receive_pace: Real  # cycles for a byte of payload; zero if the link is the slower
    uplink_rate: Real  # bytes a cycle, of one link between a leaf and a spine
    sprays: Bool  # whether the leaves spray packets, or else hash flows
    bundles: Long  # of each leaf's uplinks; see `State.widths`
    credit_bytes: Long  # the most that spraying lets be on its way to one NIC
    mtu: Long
    mtu_bits: Long  # its logarithm, as a shift is quicker than a division
    packet_bytes: Long  # a full packet on the wire
    train_bytes: Long  # the payload of a full train
    round_packets: Long  # of a full round; zero unless the run takes the short cut of `_rounds`
    round_cycles: Cycles  # what those take on a link
    read_ahead: Cycles  # by which a round's reads start before the wire is free
    tick_bits: Long  # a bucket holds the events of one tick, which is 1 << tick_bits cycles
    looks_ahead: Bool  # whether the tables are so large that `look_ahead` pays
    time_slice: Cycles  # how much of its work a memory port books at once; see `book`
    packets_ahead: Long  # packets that a NIC may schedule before it has read them
    packets_buffered: Long  # packets that it may read before it has sent them
    bytes_ahead: Long  # and how much payload
    rx_buffer_cycles: Cycles  # how long a link takes to fill a NIC's buffer until it pauses
    rnr_wait: Cycles  # how long a sender backs off after its message found no RECV
    grid_until: Cycles  # a kernel that is no task's runs at least this long
    tracing: Bool  # whether to fill `State.timeline`


class Run:
    """How far the run has come."""

    version: Long  # zero until the loop has started; see `_loop._build`
    tick: Long  # the one whose events are being handled
    pending: Long  # events that are yet to happen
    handled: Long  # events that have happened
    rows_used: Long  # rows of `State.events` that have ever held an event
    free_first: Row  # the list of those that are free again
    in_buckets: Long  # pending events that are in a bucket
    distant: Long  # rows of `State.distant` in use
    distant_ever: Long  # events that have ever been put there
    is_too_long: Bool  # whether an event was due after `_events.MAX_CYCLES`
    fault: Long  # the `Status` of the first fault, or zero
    faulty_wqe: Long


class Event:
    """Something that will happen. `_events.Kind` says what `subject` is for each kind."""

    time: Cycles
    kind: Int
    subject: Int
    next: Int  # in its bucket, in the queue of a link or of a NIC's writes, or among the free rows
    wqe: Int  # the message, for events of the network
    offset: Int  # where the train starts in that message; for RELEASED, its bytes on the wire;
    # for FETCHED, the number of WQEs
    tail_at: Cycles  # when the train's last packet has come as far as its first has at `time`


class Bucket:
    """The queue of one tick's events."""

    first: Row
    last: Row


class Distant:
    """An event that is due beyond the last bucket."""

    tick: Long
    order: Long  # settles ties in favour of the one that was queued first
    event: Long


# ---- Memory ----


class Tier:
    """SRAM or HBM, which are the same on every rank."""

    base: Long
    end: Long
    latency: Cycles
    rate: Real  # bytes a cycle
    duplex: Bool  # if not, reads and writes share the READ channel
    slowest_forecast: Real  # the limit on `Port.write_cycles_per_byte`; see `_setup`


class Channel:
    """The bandwidth of one direction of one tier of one rank."""

    free_at: Cycles
    bytes: Long  # moved so far


class Depth:
    """How much one kind of memory port can have outstanding in one tier."""

    bytes: Long
    burst_bytes: Long  # a burst starts only when there is room for all of it
    round_trip: Cycles  # from asking for a burst until its room can be used again
    width: Long  # bytes a cycle
    may_stall: Bool  # whether `bytes` is too little for the round trip of either tier


class Batch:
    """What one memory port has asked for in its present round trip."""

    started_at: Cycles
    round_trip: Cycles  # of the slowest tier that it uses, as answers come in order
    bytes: Long


class Region:
    """Memory that peers may write."""

    rkey: Long
    address: Long
    end: Long


class Word:
    """A word of one rank's memory that a WAIT may depend on. The model keeps no other data."""

    value: Long
    changed_at: Rough  # only with rounds, which give a word its value ahead of time
    waiter: Row  # the first of a list of WAITs that cannot end until this value changes


# ---- Control blocks and engines ----


class Rank:
    """A chip's control block."""

    launches: Long  # that have ended
    number: Long  # of its present launch, as the launch counter gave it
    numbered_at: Cycles  # when that number is known, before which no WQE issues
    running: Int  # streams that have started and not ended
    ended_at: Cycles  # the latest end of a stream


class Stop(enum.IntEnum):
    """Why a stream does not go on."""

    IDLE = 0  # it has ended, or has yet to be started
    DUE = 1  # an OFFER event is on its way
    SEMAPHORE = 2  # its next AWAIT holds it
    ADMISSION = 3  # the engine of its next subgraph lacks a slot or credits
    BARRIER = 4  # its packet's subgraphs or task have yet to end


class Stream:
    """Takes the entries of its packets in order: STARTs, AWAITs, a TASK, and then subgraphs."""

    rank: Int
    first_packet: Int
    packet: Int  # the one that it is in; all before it have ended in this launch
    end_packet: Int  # one past its last
    first_read: Cycles  # as `_first_reads` gives it; zero if its rank has no other stream
    is_open: Bool  # whether it has taken that packet's header
    next_await: Int
    has_task_left: Bool  # whether it has yet to hand over that packet's task
    offers_task: Bool  # whether that is on its way to the grid
    offered_at: Cycles  # when it gets there
    next_subgraph: Int  # the next to be offered
    offers_subgraph: Bool  # whether it has taken that one's entry, and waits for the engine
    running: Int  # subgraphs and tasks that have started and not ended
    stop: Int  # a `Stop`
    free_at: Cycles


class Packet:
    """A work packet. Those of a stream are in consecutive rows. Times are of the latest launch."""

    stream: Int
    first_await: Int
    end_await: Int
    first_subgraph: Int
    end_subgraph: Int
    task: Row
    task_cycles: Cycles  # what its task takes on this rank, unless that has a kernel
    next: Int  # in its grid's queue
    started_at: Cycles  # when its last AWAIT had let it pass
    ended_at: Cycles
    task_started_at: Cycles
    task_ended_at: Cycles


class Engine:
    """A message engine: the core that runs the firmware, its dispatcher, and the NMC."""

    slots: Int  # free slots, of which a running subgraph takes one
    credits: Int  # free credits, of which a running subgraph takes its window
    offer_free_at: Cycles  # when it can take another subgraph
    core_free_at: Cycles
    core_busy: Cycles  # the core's work so far
    commands: Long  # that the core has given the dispatcher; see `_units.queue_command`
    dispatcher_free_at: Cycles
    read_free_at: Cycles  # of the memory port that both fetches WQEs and polls for WAITs
    poll_beats: Int  # what one poll for each of its present WAITs takes at that port
    ready_first: Row  # subgraphs that may be able to issue
    ready_last: Row
    advance_pending: Bool  # whether an ADVANCE event is on its way
    is_draining: Bool  # whether the core has taken an event since it last issued
    nmc_room: Int  # REDUCEs that the NMC can still accept
    nmc_waiter_first: Row  # subgraphs that wait for that room
    nmc_waiter_last: Row
    reduce_first: Row  # REDUCEs that the NMC has accepted
    reduce_last: Row
    reduced_bytes: Long  # how much of the first of them is done
    passes: Int  # that have been made over its next piece
    nmc_free_at: Cycles
    nmc_busy: Cycles  # the NMC's work so far


class Subgraph:
    """Much as `struct subgraph` in rtl/engine/firmware/main.c.

    The fields from `first` to `no_recv_before` are WQE numbers, and the firmware keeps
    `first <= next_wqe <= fetched <= requested <= end`.
    """

    rank: Int
    engine: Int
    stream: Int
    window: Int  # the most WQEs that it may have in flight
    first: Int
    end: Int  # one past its last WQE
    next_wqe: Int  # the next to issue
    fetched: Int  # WQEs before this one have arrived in context RAM
    requested: Int  # and those before this one have been asked for
    completed: Int  # `first`, plus the number of WQEs that have completed
    wake_on: Int  # the value of `completed` that ends a hold for SYNC, or for the finish
    no_recv_before: Int  # no RECV before this WQE is in flight
    fetch_address: Long  # where WQE `requested` lies in memory
    held: Row  # the `Hold` that stops it; NONE before it is offered, and once it has finished
    has_nmc_room: Bool  # handed over by the REDUCE that freed the room
    first_poll_at: Cycles  # when its present WAIT first read memory
    next: Int  # in its engine's queue of ready subgraphs, or of those that wait for the NMC


class Sizing:
    """What is left of a WQE's sizing once its count is known."""

    count_tier: Row  # where its count lies, if it is sized
    is_cut: Bool  # whether it takes only some slices of a range that is not empty
    is_empty: Bool  # whether it then has nothing to do, and completes at once


# ---- The network ----


class Plane:
    """A switch plane, which joins the NICs of one number."""

    cable_delay: Cycles  # one way, between a NIC and the switch
    pause_above: Long  # PFC's XOFF threshold, in bytes that the switch holds from one NIC
    resume_below: Long  # and its XON threshold
    peak_ingress_bytes: Long  # the most that the switch has held from one NIC


class Link:
    """One direction of a cable, with its queue in the switch that it leaves, and the account that
    is kept of it in the switch that it enters. `_links` says which row is which.

    Under spraying, a row stands for each of a bundle of uplinks, as they all carry the same.
    """

    free_at: Cycles
    bytes: Real  # so far, with headers and ACKs
    peak_queue_bytes: Real
    plane: Int

    # PFC, from the switch that it enters.
    paused: Bool
    held_bytes: Long  # that came by this link, and have not left that switch
    paused_at: Cycles
    paused_cycles: Cycles  # so far

    # Trains whose turn is not known yet. They wait for credit, or under ECMP for an uplink.
    queue_first: Row
    queue_last: Row
    queued_bytes: Long
    is_busy: Bool  # whether a CREDIT or SENT event is on its way, which will take the next

    admitted_bytes: Long  # of a link to a NIC: they have its credit, and are crossing the spines
    head_at: Cycles  # of a bundle: when the first packet of the latest train is through


class Nic:
    """Its fields follow a train: through the sending NIC, and into the receiving NIC's memory.

    The sender's trains are numbered in order. Those from `trains_sent` up to `trains_read` are in
    its transmit buffer, and those from there up to `trains_scheduled` wait for room in it.
    """

    rank: Int
    leaf: Row  # the switch that it is cabled to, if that has uplinks

    # The scheduler, which visits the QPs round-robin.
    ready_first: Row  # QPs that have something to send
    ready_last: Row
    requeued: Row  # the QP whose turn has just ended, if it has more to send
    scheduler_free_at: Cycles
    trains_scheduled: Long
    unread_packets: Int  # in the trains that are scheduled and not yet read

    # Reading from memory into the transmit buffer.
    read_pending: Bool  # whether a READ event is on its way
    next_read_at: Cycles  # the earliest time for the next READ
    read_free_at: Cycles  # of the memory port
    trains_read: Long
    sent_bytes: Long  # payload read so far

    trains_sent: Long
    last_sent_at: Cycles  # when the latest of those trains had left

    # With rounds, its QPs that have something to send are in a ring of `State.flows`.
    first_flow: Int
    qps: Int  # the rows of the ring
    turn: Int  # the place in it of the flow that is next
    flows: Int
    booked_until: Cycles  # how much of its link's time its bookings of writes stand for

    # Writing to memory.
    received_bytes: Long  # payload so far
    refused_bytes: Long  # of which so much found no RECV, or came behind a message that did
    unwritten_bytes: Long  # payload that has a WRITE event to come
    write_pending: Bool  # whether one of those events is in the event queue
    write_first: Row  # the others, which enter it one at a time
    write_last: Row
    write_free_at: Cycles  # of the memory port
    write_cycles_per_byte: Real  # the pace at which `unwritten_bytes` are expected to go
    landed_at: Cycles  # when all that has been written is in memory


class Train:
    """Consecutive packets of one message, which cross the network one behind the other."""

    qp: Int
    wqe: Int
    offset: Int  # where its payload starts in the message, or FLAG_TRAIN
    length: Int
    bytes_before: Long  # the payload of all the NIC's earlier trains
    start_at: Cycles  # when its first bit goes on the wire
    end_at: Cycles  # and its last


class Flow:
    """A QP that has something to send, as a round sees it."""

    qp: Int
    receiver: Int  # the NIC
    wqe: Int  # the first of its messages, which the other fields describe
    left: Long  # bytes
    packets_sent: Int
    word: Int  # the place of the flag that it raises, or NONE
    crosses: Byte
    source_tier: Byte
    target_tier: Byte


class Qp:
    """One end of a connection. Its three queues are of WQEs."""

    nic: Int
    peer: Int  # the QP at the other end
    receiver: Int  # and its NIC
    crosses: Byte  # whether the way there leads through the spines
    next: Int  # in its NIC's queue of ready QPs
    send_first: Row  # messages that are not yet wholly scheduled
    send_last: Row
    send_offset: Long  # how much of the first of them is
    turn_packets: Int  # packets scheduled in its present turn
    landed_at: Cycles  # with rounds, when its latest message is in the peer's memory
    receive_first: Row  # RECVs that no message has taken yet
    receive_last: Row
    arrived_first: Row  # the peer's messages, from the first that found no RECV
    arrived_last: Row
    rnr_at: Cycles  # when that one was refused, with a NAK for "receiver not ready"
    retry_pending: Bool  # whether a RETRIED event is on its way


# ---- The compute grid ----


class Grid:
    """A chip's processing elements, which run one task at a time."""

    packet_first: Row  # the packets whose tasks it has been given; the first one's is running
    packet_last: Row
    turn: Int  # the stream that last gave it a task
    task: Int  # the row of `State.tasks` whose kernel it runs
    busy_pes: Int  # that have steps of that kernel left
    computed_at: Cycles  # when the others had all done theirs


class Task:
    """Its kernel's step is cut into pieces that each take a time slice at most."""

    steps: Long  # of each processing element; zero for a kernel that runs beside a whole program
    pieces: Long  # zero if it has no kernel
    port_cycles: Cycles  # this and the four sizes, in bytes, are for one piece
    hbm_read: Real
    hbm_write: Real
    sram_read: Real
    sram_write: Real
    compute: Cycles  # for the whole step
    first_result: Int
    end_result: Int


class Span:
    """Memory that a task writes."""

    address: Long
    bytes: Long


class Pe:
    """A processing element."""

    rank: Int
    piece: Int  # the next of its step
    steps: Long  # whose tiles have been moved
    computed_at: Cycles  # when it has computed on the latest of those tiles


class State(NamedTuple):
    """A table of one row stands for a record that the loop can change, as in `m.run[0]`."""

    costs: Any  # one row, with the fields of `Costs`
    config: Any  # one Config
    run: Any  # one Run
    delays: Any  # by launch and rank: the cycles for which the rank idles before that launch
    interrupts: Any  # by launch and rank: when it ended

    events: Any  # of Event
    buckets: Any  # of Bucket, by tick modulo their number
    occupancy: Any  # the number of events in each group of buckets
    distant: Any  # of Distant: a binary heap, with the earliest in row 0

    wqes: Any  # the program's own
    marks: Any  # by WQE, as in the firmware: its opcode while it is in flight, and AWAITED
    subgraph_of: Any  # by WQE
    behind: Any  # by WQE: the next in whichever queue it is in
    sizings: Any  # of Sizing, by WQE; empty unless some WQE is sized
    timeline: Any  # by ISSUE or COMPLETION, and WQE; empty unless the run is traced

    tiers: Any  # of Tier
    channels: Any  # of Channel, by rank, tier and direction
    depths: Any  # of Depth, by kind of memory port and tier
    batches: Any  # of Batch, by kind of memory port, and row of its NIC or engine
    regions: Any  # of Region
    addresses: Any  # of the words whose values are followed, in ascending order
    guesses: Any  # by the low bits of a word's address, a place in `addresses` that may hold it
    words: Any  # of Word, by rank and place in `addresses`

    ranks: Any  # of Rank
    streams: Any  # of Stream, at row `rank * config.streams + stream`
    packets: Any  # of Packet
    awaits: Any  # the row of the packet that each AWAIT waits for
    engines: Any  # of Engine
    taken_at: Any  # for each engine in turn, a ring of when its dispatcher took its latest commands
    subgraphs: Any  # of Subgraph

    planes: Any  # of Plane, by NIC number
    links: Any  # of Link
    widths: Any  # by leaf and bundle, its working uplinks. A bundle is one spine under ECMP, and
    # under spraying all the spines that reach the same leaves
    nics: Any  # of Nic, at row `rank * config.nics + nic`
    trains: Any  # of Train, at `train_row`; empty with rounds
    flows: Any  # of Flow; empty without rounds
    qps: Any  # of Qp
    qp_rows: Any  # the row in `qps`, or NONE, by NIC and QP number
    spines: Any  # by QP, the one that ECMP gives all that it sends; empty under spraying

    grids: Any  # of Grid, by rank
    tasks: Any  # of Task
    results: Any  # of Span
    pes: Any  # of Pe; empty unless a kernel runs


@compiled
def train_row(nic: int, number: int) -> int:
    """Where a NIC's train of this number is kept. Each NIC has a ring of the latest ones."""
    return nic * TRAINS_KEPT + (number & TRAINS_KEPT - 1)
