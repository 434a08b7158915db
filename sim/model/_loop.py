"""The compiled loop over events."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

import rtl.spec
from sim.model import _firmware as firmware
from sim.model import _network as network
from sim.model import _nmc as nmc
from sim.model import _sender as sender
from sim.model import _units as units
from sim.model._events import Kind, schedule, take
from sim.model._launches import start_launch
from sim.model._lookahead import look_ahead
from sim.model._memory import book
from sim.model._records import NONE, compiled
from sim.model._tables import HBM, READ, SRAM, WRITE, State

_OUTSIDE_THE_LOOP = ("_compile", "_diagnosis", "_limits", "_setup", "_warnings", "_words")


@compiled
def _on_load(m: State, now: float, index: int) -> None:
    """Moves a piece of a processing element's tile. They all stop once nothing else is left."""
    pe, load = m.pes[index], m.load[0]
    if m.run[0].pending < len(m.pes) and now >= load.until:
        return
    slowed = 1.0
    for tier, direction, size in (
        (HBM, READ, load.hbm_read),
        (HBM, WRITE, load.hbm_write),
        (SRAM, READ, load.sram_read),
        (SRAM, WRITE, load.sram_write),
    ):
        if size:
            slowed = max(slowed, book(m, now, pe.rank, tier, direction, round(size)))
    free_at = now + load.port_cycles * slowed
    pe.piece += 1
    if pe.piece == load.pieces:
        loaded = free_at + m.tiers[HBM if load.hbm_read else SRAM].latency
        # The next tile goes where the one before this lies, so that must have been used.
        free_at = max(free_at, pe.computed_at)
        pe.computed_at = max(loaded, pe.computed_at) + load.compute
        pe.piece = 0
        pe.steps += 1
    schedule(m, free_at, Kind.LOAD, index)


@compiled
def _handle_next(m: State) -> None:
    event = take(m)
    look_ahead(m)
    now, kind, subject, wqe, offset = event.time, event.kind, event.subject, event.wqe, event.offset
    if kind == Kind.READ:
        sender.on_read(m, now, subject)
    elif kind == Kind.SWITCHED:
        network.on_switched(m, now, subject, wqe, offset)
    elif kind == Kind.WRITE:
        network.on_write(m, now, subject, wqe, offset, event.tail_at)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        if kind == Kind.STORED:
            units.on_stored(m, now, subject)
        firmware.on_completed(m, now, subject)
    elif kind == Kind.ADVANCE:
        firmware.on_advance(m, now, subject)
    elif kind == Kind.DOORBELL:
        sender.on_doorbell(m, now, subject, wqe)
    elif kind == Kind.LANDED or kind == Kind.RETRIED:
        network.on_landed(m, now, subject, wqe if kind == Kind.LANDED else NONE)
    elif kind == Kind.ACK_SWITCHED:
        network.on_ack_switched(m, now, subject, wqe)
    elif kind == Kind.REDUCE:
        nmc.on_reduce(m, now, subject)
    elif kind == Kind.FETCHED:
        firmware.on_fetched(m, now, subject, offset)
    elif kind == Kind.RELEASED:
        network.on_released(m, now, subject, offset)
    elif kind == Kind.LOAD:
        _on_load(m, now, subject)
    else:
        rank = firmware.on_finished(m, subject) if kind == Kind.FINISHED else subject
        firmware.on_offer(m, now, rank)


def _build() -> Callable[[State, int, int], None]:
    # Numba's cache watches only this file, but also keys on what a function closes over. So the
    # loop closes over `version`, a digest of every other file whose code or constants it holds.
    modules = sorted(Path(__file__).parent.glob("_*.py"))
    sources = [path for path in modules if path.stem not in _OUTSIDE_THE_LOOP]
    sources += sorted(Path(rtl.spec.__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    digest.update(repr((network.ACK_INTERVAL, nmc.TILE_BEATS)).encode())
    version = int.from_bytes(digest.digest()[:7])

    def run_events(m: State, count: int, margin: int) -> None:
        """Handles up to `count` events, while there is room for `margin` more."""
        run = m.run[0]
        if not run.version:
            run.version = version
            for rank in range(len(m.ranks)):
                start_launch(m, 0.0, rank)
            for pe in range(len(m.pes)):
                schedule(m, 0.0, Kind.LOAD, pe)
        while count and 0 < run.pending < len(m.events) - margin:
            if run.fault or run.is_too_long:
                break
            _handle_next(m)
            run.handled += 1
            count -= 1

    options: dict[str, Any] = {"cache": True, "nogil": True, "_nrt": False}
    return numba.njit(**options)(run_events)


run_events = _build()
