"""The compiled loop over events."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

import rtl.spec
from sim.model import _control as control
from sim.model import _firmware as firmware
from sim.model import _network as network
from sim.model import _nmc as nmc
from sim.model import _sender as sender
from sim.model import _tasks as tasks
from sim.model import _units as units
from sim.model._events import Kind, schedule, take
from sim.model._launches import start_launch
from sim.model._lookahead import look_ahead
from sim.model._records import NONE, compiled
from sim.model._tables import State

_OUTSIDE_THE_LOOP = (
    *("_compile", "_diagnosis", "_first_reads", "_limits", "_setup", "_sizing"),
    *("_stream_setup", "_task_setup", "_warnings", "_words"),
)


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
        tasks.on_load(m, now, subject)
    elif kind == Kind.REDUCE_GIVEN:
        nmc.start_reduce(m, now, subject)
    elif kind == Kind.TASK_GIVEN:
        tasks.on_given(m, now, subject)
    elif kind == Kind.TASK_ENDED:
        tasks.on_ended(m, now, subject)
        control.on_task_ended(m, now, m.packets[subject].stream)
    else:
        stream = control.on_finished(m, now, subject) if kind == Kind.FINISHED else subject
        if stream != NONE:
            control.on_offer(m, now, stream)


def _build() -> Callable[[State, int, int], None]:
    # Numba's cache watches only this file, but also keys on what a function closes over. So the
    # loop closes over `version`, a digest of every other file whose code or constants it holds.
    modules = sorted(Path(__file__).parent.glob("_*.py"))
    sources = [path for path in modules if path.stem not in _OUTSIDE_THE_LOOP]
    sources += sorted(Path(rtl.spec.__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    digest.update(repr((network.ACK_INTERVAL, nmc.TILE_BEATS, tasks.PES)).encode())
    version = int.from_bytes(digest.digest()[:7])

    def run_events(m: State, count: int, margin: int) -> None:
        """Handles up to `count` events, while there is room for `margin` more."""
        run = m.run[0]
        if not run.version:
            run.version = version
            for rank in range(len(m.ranks)):
                start_launch(m, 0.0, rank)
            for pe in range(len(m.pes) if tasks.has_endless_kernel(m) else 0):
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
