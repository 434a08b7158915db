"""The assertions and cover points of a `Walker`."""

from typing import Any

from amaranth import Mux, Signal, Value

from rtl.common._checks import Checks
from rtl.spec.config import MAX_WINDOW
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    PACKET_ENTRY_BYTES,
    PACKET_MAGIC,
    STREAM_PACKET_MAGIC,
    EntryKind,
)
from rtl.spec.work import Status
from rtl.spec.wqe import WQE_BYTES


def check_walker(checks: Checks, walker: Any, entries_left: Signal) -> None:
    entries, offered, subgraph = walker.entries, walker.offered, walker.subgraph
    checks.expect("a stream is started only when at rest", ~walker.walking, when=walker.start)
    checks.expect("an engine takes only what it is offered", walker.taken & ~offered == 0)
    checks.guarantee(
        "a stream takes only entries that have come, and lie within its run",
        entries.valid & (entries_left != 0),
        when=entries.ready,
    )
    checks.guarantee("a subgraph is offered to one engine", offered & (offered - 1) == 0)
    checks.guarantee(
        "a subgraph on offer is aligned, and its window fits an engine",
        (subgraph.address % WQE_BYTES == 0)
        & (subgraph.window != 0)
        & (subgraph.window <= _widest_window(walker)),
        when=offered,
    )

    checks.guarantee(
        "a packet ends only when its subgraphs and its task have, and the counter has been read",
        checks.past((_held(checks, walker) == 0) & (offered == 0))
        & checks.past(~walker.computing & ~walker.pending),
        when=checks.past(~walker.start & ~walker.clear)
        & (walker.packet != checks.past(walker.packet)),
    )
    checks.guarantee(
        "a stream that has stopped completes no packet",
        walker.packet == checks.past(walker.packet),
        when=checks.past(walker.stop & ~walker.start & ~walker.clear),
    )
    if walker._grid:
        checks.expect(
            "a task ends only once it has been handed out",
            walker.computing & ~walker.task.valid,
            when=walker.task_ended,
        )


def _widest_window(walker: Any) -> int:
    return min(MAX_WINDOW, walker._config.engine_credits)


def _held(checks: Checks, walker: Any) -> Signal:
    """The subgraphs that the engines have taken and not finished."""
    most = walker._config.engines * (walker._config.engine.subgraph_slots + 2)
    held = Signal(range(most + 2), name="held")
    finished = Signal(range(len(walker.finished) + 1), name="finished")
    checks.m.d.comb += finished.eq(sum(walker.finished))
    checks.m.d.sync += held.eq(Mux(walker.forget, 0, held + walker.taken.any() - finished))
    checks.expect(
        "the engines finish only subgraphs that they have taken",
        finished <= held,
        when=~walker.forget,
    )
    checks.expect("the engines take only subgraphs that they have room for", held <= most)
    return held


def cover_walker(checks: Checks, walker: Any, fsm: Any) -> None:
    entries, status = walker.entries, walker.fault.status
    header, entry = entries.p.contents.header, entries.p.contents.descriptor
    at_header, at_entry = fsm.ongoing("header"), fsm.ongoing("descriptor")
    is_bad = status == Status.BAD_PACKET

    magics = {"plain": PACKET_MAGIC}
    if walker._extended:
        magics["mixed"] = STREAM_PACKET_MAGIC
    for name, magic in magics.items():
        checks.cover(f"a {name} packet runs", at_header & entries.ready & (header.magic == magic))
    checks.cover("a packet is empty", at_header & entries.ready & (header.subgraphs == 0))
    checks.cover("a header is unreadable", at_header & (status == Status.MEMORY_ERROR))
    checks.cover("an entry is unreadable", at_entry & (status == Status.MEMORY_ERROR))
    is_known = header.magic.matches(PACKET_MAGIC, COUNTED_PACKET_MAGIC, STREAM_PACKET_MAGIC)
    checks.cover("a packet has a wrong magic number", at_header & is_bad & ~is_known)
    checks.cover(
        "a packet reaches past its run", at_header & is_bad & (header.magic == PACKET_MAGIC)
    )

    bad_subgraph = is_bad & walker.fault.has_subgraph
    for text, condition in {
        "is misaligned": entry.address % WQE_BYTES != 0,
        "names no engine": entry.engine >= len(walker.offered),
        "has no window": entry.window == 0,
        "has too wide a window": entry.window > _widest_window(walker),
    }.items():
        checks.cover(f"a subgraph {text}", bad_subgraph & condition)
    has_widest = walker.subgraph.window == _widest_window(walker)
    checks.cover("a subgraph has the widest window", walker.taken.any() & has_widest)
    checks.cover("an engine makes a subgraph wait", walker.offered & ~walker.taken)
    if len(walker.finished) > 1:
        checks.cover("all engines finish a subgraph of one stream at once", walker.finished.all())

    for state in ("packet", "header", "entry", "descriptor", "barrier"):
        checks.cover(f"a stream is stopped in its state {state}", walker.stop & fsm.ongoing(state))
    if walker._extended:
        _cover_counter(checks, walker, bad_header=at_header & is_bad)
        _cover_kinds(checks, walker, at_entry & walker._has_kinds)
        checks.cover("a stream is stopped in an AWAIT", walker.stop & fsm.ongoing("await"))


def _cover_counter(checks: Checks, walker: Any, bad_header: Value) -> None:
    header = walker.entries.p.contents.header
    refused = bad_header & (header.magic == COUNTED_PACKET_MAGIC)
    if walker._number:
        checks.cover("a side stream names a launch counter", refused)
        return
    checks.cover("a counted packet runs", walker.counted & (header.magic == COUNTED_PACKET_MAGIC))
    checks.cover("a later packet names a launch counter", refused & (walker.packet != 0))
    checks.cover("the launch counter is misaligned", refused & (walker.packet == 0))
    checks.cover("the launch counter is at zero", walker.counted & (walker.counter_address == 0))


def _cover_kinds(checks: Checks, walker: Any, at_entry: Value) -> None:
    entry, status = walker.entries.p.contents.descriptor, walker.fault.status
    is_bad = at_entry & (status == Status.BAD_PACKET)
    awaits, is_task, starts = (
        entry.spare == kind for kind in (EntryKind.AWAIT, EntryKind.TASK, EntryKind.START)
    )
    no_such_stream = entry.engine >= walker._streams
    runs = {"an AWAIT": awaits}
    refused = {
        "an entry has an unknown kind": entry.spare > max(EntryKind),
        "an entry sets a field that its kind does not use": awaits & (entry.window != 0),
        "an AWAIT names no stream": awaits & no_such_stream,
    }
    if walker._grid:
        runs["a TASK"] = is_task
        refused["a packet has a second TASK"] = is_task & walker._has_task
    else:
        checks.cover("a TASK finds no grid", status == Status.NO_GRID)
    if walker._number:
        refused["a side stream has a START"] = starts
    elif walker._starts_others:
        runs["a START"] = starts
        refused |= {
            "a START names no stream": starts & no_such_stream,
            "a START names a stream that has started": starts
            & walker.started.bit_select(entry.engine, 1),
            "a START has a misaligned address": starts & (entry.address % PACKET_ENTRY_BYTES != 0),
            "a START has a misaligned length": starts & (entry.count % PACKET_ENTRY_BYTES != 0),
        }
    for name, condition in runs.items():
        checks.cover(f"{name} is carried out", at_entry & walker.entries.ready & condition)
    for text, condition in refused.items():
        checks.cover(text, is_bad & condition)
