"""When each stream's first packet, and the launch counter, reach a control block.

They come through one port, cycle for cycle as in rtl/control. Their order often decides which task
the grid runs first, and so can change a run's time by far more than these few cycles.
"""

import functools

from rtl.control.run_reader import _BURST_BEATS, RunReader, _SideReader
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.packet import PACKET_ENTRY_BYTES

_ENTRY_BEATS = PACKET_ENTRY_BYTES // CONTROL_WIDTH
_ENTRY_CYCLES = 4  # for a stream to take an entry; and from an entry's first beat until it can
_START_CYCLES = 3  # from the header to a side stream's read, beyond the STARTs up to its own
_COUNTER_CYCLES = 4  # from the header to the read of the counter, at least
_REQUEST_CYCLES = 2  # between two requests of one reader


@functools.lru_cache(maxsize=1024)
def first_reads(
    address: int,
    entries: tuple[int, ...],
    opening: tuple[int, ...],
    latency: int,
    counter: int | None,
) -> tuple[int, ...]:
    """The cycles from stream 0's first header to the counter's value, and to each other header.

    The streams lie at `address` and have so many `entries`, of which `opening` are those of their
    first packets. `latency` is that of their memory, and `counter` that of the launch counter's.
    """
    beats = [count * _ENTRY_BEATS for count in entries]
    port_free_at = min(beats[0], RunReader._buffer_beats) - _ENTRY_CYCLES
    # The counter is read in stream 0's turn, once all that this has asked for has come.
    asks_at = {} if counter is None else {0: max(_COUNTER_CYCLES, port_free_at + 1)}
    bursts, asked, found = {0: [1]}, [0] * len(beats), [0] * len(beats)
    for order, stream in enumerate(each for each in range(1, len(beats)) if beats[each]):
        asks_at[stream] = _START_CYCLES + (order + 1) * _ENTRY_CYCLES
        bursts[stream] = _bursts(address // CONTROL_WIDTH + sum(beats[:stream]), beats[stream])
    cycle = turn = 0
    while asks_at:
        waiting = [stream for stream, since in asks_at.items() if since <= cycle]
        if turn in waiting:
            size = bursts[turn].pop(0)
            arrives_at = max(cycle + (latency if turn else counter or 0), port_free_at)
            # A stream is held up by any entry of its first packet that is late.
            if (entry := asked[turn] // _ENTRY_BEATS) < opening[turn]:
                found[turn] = max(found[turn], arrives_at + (1 - entry) * _ENTRY_CYCLES)
            port_free_at, asks_at[turn] = arrives_at + size, cycle + _REQUEST_CYCLES
            asked[turn] += size
            if not bursts[turn]:
                del asks_at[turn]
        turn = min((stream for stream in waiting if stream > turn), default=0)
        cycle += 1
    return tuple(found)


def _bursts(first: int, beats: int) -> list[int]:
    """The lengths of those that a side stream asks for before it has used any."""
    sizes: list[int] = []
    while beats and sum(sizes) <= _SideReader._buffer_beats - _BURST_BEATS:
        sizes.append(min(beats, _BURST_BEATS - (first + sum(sizes)) % _BURST_BEATS))
        beats -= sizes[-1]
    return sizes
