"""The compiled loop over events."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

import rtl.spec
from sim.model import _control as control
from sim.model import _ecmp as ecmp
from sim.model import _fabric as fabric
from sim.model import _firmware as firmware
from sim.model import _nmc as nmc
from sim.model import _receiver as receiver
from sim.model import _rounds as rounds
from sim.model import _sender as sender
from sim.model import _spray as spray
from sim.model import _switch as switch
from sim.model import _tasks as tasks
from sim.model import _units as units
from sim.model._events import Kind, schedule, take
from sim.model._launches import start_launch
from sim.model._lookahead import glance_ahead, look_ahead
from sim.model._pointers import through
from sim.model._records import NONE, compiled
from sim.model._tables import State

_OUTSIDE_THE_LOOP = (
    *("_census", "_compile", "_diagnosis", "_doubts", "_first_reads", "_folding", "_limits"),
    *("_network_setup", "_pace", "_setup", "_sizing", "_stream_setup", "_task_setup"),
    *("_warnings", "_words"),
)


@compiled
def _handle_next(m: State) -> None:
    event = take(m)
    if m.config[0].looks_ahead:
        look_ahead(m)
    else:
        glance_ahead(m)
    now, kind, subject, wqe, offset = event.time, event.kind, event.subject, event.wqe, event.offset
    if kind == Kind.READ:
        sender.on_read(m, now, subject)
    elif kind == Kind.SWITCHED:
        fabric.on_switched(m, now, event.tail_at, subject, wqe, offset)
    elif kind == Kind.WRITE:
        receiver.on_write(m, now, subject, wqe, offset, event.tail_at)
    elif kind == Kind.COMPLETED or kind == Kind.STORED or kind == Kind.ACKED:
        if kind == Kind.STORED:
            units.on_stored(m, now, subject)
        delay = rounds.ack_delay(m, now, wqe, offset) if kind == Kind.ACKED else 0.0
        if delay > 0:
            schedule(m, now + delay, Kind.COMPLETED, subject)
        else:
            firmware.on_completed(m, now, subject)
    elif kind == Kind.ADVANCE:
        firmware.on_advance(m, now, subject)
    elif kind == Kind.ROUND:
        rounds.on_round(m, now, subject)
    elif kind == Kind.DOORBELL and m.config[0].round_packets:
        rounds.on_doorbell(m, now, subject, wqe)
    elif kind == Kind.DOORBELL:
        sender.on_doorbell(m, now, subject, wqe)
    elif kind == Kind.LANDED or kind == Kind.RETRIED:
        receiver.on_landed(m, now, subject, wqe if kind == Kind.LANDED else NONE)
    elif kind == Kind.AT_SPINE:
        fabric.on_at_spine(m, now, event.tail_at, subject, wqe, offset)
    elif kind == Kind.AT_LEAF:
        fabric.on_at_leaf(m, now, event.tail_at, subject, wqe, offset)
    elif kind == Kind.CREDIT:
        spray.on_credit(m, now, subject)
    elif kind == Kind.SENT:
        ecmp.on_sent(m, now, subject, wqe, offset)
    elif kind == Kind.REDUCE:
        nmc.on_reduce(m, now, subject)
    elif kind == Kind.FETCHED:
        firmware.on_fetched(m, now, subject, offset)
    elif kind == Kind.RELEASED:
        ecmp.on_released(m, now, subject, offset)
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


def _build() -> Callable[[State, Any, int, int], None]:
    # Numba's cache watches only this file, but also keys on what a function closes over. So the
    # loop closes over `version`, a digest of every other file whose code or constants it holds.
    modules = sorted(Path(__file__).parent.glob("_*.py"))
    sources = [path for path in modules if path.stem not in _OUTSIDE_THE_LOOP]
    sources += sorted(Path(rtl.spec.__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    constants = switch.ACK_INTERVAL, nmc.TILE_BEATS, tasks.PES, units._QUEUED_COMMANDS
    digest.update(repr(constants).encode())
    version = int.from_bytes(digest.digest()[:7])

    def run_events(state: State, directory: Any, count: int, margin: int) -> None:
        """Handles up to `count` events, while there is room for `margin` more."""
        m: State = through(state, directory)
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
