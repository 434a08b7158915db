"""Extends the proof of one launch to all, with any skew. docs/verifier.md has the argument."""

import numpy as np

from hccl_compiler.verifier._accesses import Accesses, Role
from hccl_compiler.verifier._arrays import NONE, Array, Int, first, kernel, run_starts
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Edges, Events, joined
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._waits import Waits
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES, Opcode

_RANKS_A_PASS = 64


def check_launches_alike(
    wqes: Wqes, accesses: Accesses, counter: int, waits: Array, words: Array
) -> None:
    """Every launch, taken alone, does what the first does. Each of `waits` reads one of `words`.

    The WQEs are not bound, so that this holds among launches with different splits.
    """
    ranks = np.arange(wqes.program.ranks)
    counters = accesses.memory.places(ranks, np.full(len(ranks), counter), LAUNCH_FLAG_BYTES)
    signals = np.flatnonzero(accesses.role == Role.SIGNAL)
    plain = ~wqes.signals[waits]
    _check_plain_waits(wqes, accesses, waits[plain], words[plain])
    _check_launch_flags(wqes, accesses, signals, np.concatenate([counters, words[~plain]]))
    _check_counters(wqes, accesses, signals, counters)
    _check_halves(wqes, accesses)


def check_launches_apart(
    wqes: Wqes, messages: Messages, events: Events, accesses: Accesses, waits: Waits, time: Array
) -> None:
    """Nothing that a rank writes to a peer can meet another of the peer's launches."""
    arrivals = np.flatnonzero(events.are_on_qps(accesses.begin))
    if not len(arrivals):
        return
    at, peer = accesses.begin[arrivals], accesses.memory.ranks(accesses.start[arrivals])
    sender = wqes.rank[accesses.wqe[arrivals]]  # but a SEND's landing belongs to its RECV
    stores, seen_at = waits.sightings(events)
    seen = accesses.begin[stores], seen_at
    paths = _Paths(joined(events.edges, events.retry_edges, events.along_chains(), seen), time)

    if (row := first(~paths.join(events.finish, peer, at, backwards=True))) is not None:
        problem = f"can arrive after rank {peer[row]} has ended its launch"
        raise _error(wqes, accesses, arrivals[row], problem)
    granted, paced = paths.join(events.launch, peer, np.stack([at, events.finish[sender]]))
    alternates = accesses.alternates[arrivals] | (accesses.role[arrivals] == Role.SIGNAL)
    if (row := first(~granted & ~alternates)) is not None:
        problem = (
            f"can arrive while rank {peer[row]} is still in the launch before. It must alternate, "
            "or wait for a grant from that rank"
        )
        raise _error(wqes, accesses, arrivals[row], problem)
    if len(wqes.sized):  # it is the launch before that must be paced, whatever its counts were
        plain = ~np.append(wqes.is_sized, False)[accesses.wqe[stores]]
        edges = events.edges_for_all_counts(wqes, messages), (seen[0][plain], seen_at[plain])
        paths = _Paths(joined(*edges, events.retry_edges, events.along_chains()), time)
        paced = paths.join(events.launch, peer, events.finish[sender])
    if (row := first(~granted & ~paced)) is not None:
        problem = (
            f"can arrive two launches early, because rank {sender[row]} can end a launch "
            f"that rank {peer[row]} has not begun"
        ) + (", unless a sized WQE prevents it" if len(wqes.sized) else "")
        raise _error(wqes, accesses, arrivals[row], problem)


def _error(wqes: Wqes, accesses: Accesses, access: Int, problem: str) -> VerificationError:
    place, wqe = accesses.start[access], int(accesses.wqe[access])
    message = f"relaunch: {accesses.name(access)}, at {accesses.memory.name(place)}, {problem}"
    if wqe == NONE:
        return VerificationError(message, accesses.memory.rank(place))
    return VerificationError(message, int(wqes.rank[wqe]), wqe)


def _check_plain_waits(wqes: Wqes, accesses: Accesses, waits: Array, words: Array) -> None:
    triggers = accesses.start[accesses.role == Role.TRIGGER]
    if (row := first(~np.isin(words, triggers))) is not None:
        problem = (
            f"waits on {accesses.memory.name(words[row])}, which is neither a launch flag nor a "
            "trigger, and so may hold its value from the launch before"
        )
        raise wqes.error(waits[row], "relaunch", problem)


def _check_launch_flags(wqes: Wqes, accesses: Accesses, signals: Array, read: Array) -> None:
    memory = accesses.memory
    plain = signals[~wqes.is_sized[accesses.wqe[signals]]]  # `_counts` deals with the others
    plain = plain[np.argsort(accesses.start[plain], kind="stable")]
    if (row := first(~run_starts(accesses.start[plain]))) is not None:
        problem = f"raises the same launch flag as {accesses.name(plain[row - 1])}"
        raise _error(wqes, accesses, plain[row], problem)
    flags = np.sort(np.concatenate([accesses.start[signals], read]))
    flags = flags[run_starts(flags)]
    for word in (flags, flags + FLAG_BYTES):
        if (row := first(memory.initial_words(word) != 0)) is not None:
            raise VerificationError(
                f"relaunch: the launch flag at {memory.name(flags[row])} must start as zero",
                memory.rank(flags[row]),
            )
    following = np.searchsorted(flags + LAUNCH_FLAG_BYTES, accesses.start, side="right")
    touches = np.append(flags, np.iinfo(np.int64).max)[following] < accesses.stop
    if (access := first(touches & (accesses.role != Role.SIGNAL))) is not None:
        raise _error(wqes, accesses, access, "touches a launch flag, but is not a signal")


def _check_counters(wqes: Wqes, accesses: Accesses, signals: Array, counters: Array) -> None:
    rank = accesses.memory.ranks(accesses.start[signals])
    counts = accesses.start[signals] == counters[rank]
    if (row := first(counts & ~wqes.are(Opcode.SET)[accesses.wqe[signals]])) is not None:
        raise _error(wqes, accesses, signals[row], "raises the launch counter of another rank")
    if (row := first(counts & wqes.is_sized[accesses.wqe[signals]])) is not None:
        raise _error(wqes, accesses, signals[row], "raises the launch counter for some counts only")
    counted = np.bincount(rank[counts], minlength=len(counters)) > 0
    if (wqe := first((wqes.mode != 0) & ~counted[wqes.rank])) is not None:
        problem = "has a mode, but no SET of its rank raises the launch counter"
        raise wqes.error(wqe, "relaunch", problem)


def _check_halves(wqes: Wqes, accesses: Accesses) -> None:
    """A buffer that alternates has two halves, which odd and even launches use in the same way."""
    moved = np.flatnonzero(accesses.alternates)
    if not len(moved):
        return
    buffer, offset, size = accesses.memory.buffers(accesses.start)
    half = wqes.few("alternate", accesses.wqe[moved])
    end = offset[moved] + accesses.stop[moved] - accesses.start[moved]
    if (row := first((end > half) | (end + half > size[moved]))) is not None:
        problem = (
            f"alternates by {half[row]} bytes, so it must lie within that many of its buffer's "
            "start, and stay within the buffer when it is moved"
        )
        raise _error(wqes, accesses, moved[row], problem)
    shift = np.zeros(len(buffer), np.int64)
    shift[moved] = half
    model = np.full(len(wqes.program.buffers), NONE)
    model[buffer[moved]] = moved
    other = model[buffer]
    if (access := first((other != NONE) & (shift != shift[other]))) is not None:
        problem = (
            f"must alternate by {shift[other[access]]} bytes, "
            f"as {accesses.name(other[access])} does in the same buffer"
        )
        raise _error(wqes, accesses, access, problem)


class _Paths:
    """Finds paths between one event of each rank and any others, by a bit for each rank."""

    def __init__(self, edges: Edges, time: Array) -> None:
        before, after = time[edges[0]], time[edges[1]]
        order = np.argsort(before, kind="stable")
        self._before, self._after, self._time = before[order], after[order], time

    def join(self, marks: Array, rank: Array, events: Array, *, backwards: bool = False) -> Array:
        """Whether a path leads from `marks[rank]` to each event, or `backwards` from the event."""
        time, found = self._time, np.zeros(events.shape, np.bool_)
        for low in range(0, len(marks), _RANKS_A_PASS):
            asked = np.flatnonzero((rank >= low) & (rank < low + _RANKS_A_PASS))
            if len(asked):
                bits, starts = np.zeros(len(time), np.int64), marks[low : low + _RANKS_A_PASS]
                bits[time[starts]] = 1 << np.arange(len(starts))
                _spread(self._before, self._after, bits, backwards)
                found[..., asked] = bits[time[events[..., asked]]] >> rank[asked] - low & 1
        return found


@kernel
def _spread(before: Array, after: Array, bits: Array, backwards: bool) -> None:
    """The edges are in the run's order, so an event has all its bits before it passes them on."""
    if backwards:
        for edge in range(len(before) - 1, -1, -1):
            bits[before[edge]] |= bits[after[edge]]
    else:
        for edge in range(len(before)):
            bits[after[edge]] |= bits[before[edge]]
