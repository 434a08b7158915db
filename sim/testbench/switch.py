"""A store-and-forward switch with finite buffers and PFC, like the native harness's.

It is a whole plane: only the native harness has leaves and spines.
"""

import heapq
import itertools
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rtl.spec.wire import MIN_FRAME_BYTES
from sim.fabric import SwitchPort
from sim.testbench.bench import Bench
from sim.testbench.ethernet import FrameSink, FrameSource, Impairment, wire_bytes

__all__ = ["Switch"]

_PFC = struct.Struct(">6s6s4sH8H")
_PFC_DESTINATION = bytes.fromhex("0180c2000001")
_PFC_TYPE_AND_OPCODE = bytes.fromhex("88080101")
_SWITCH_ADDRESS = bytes.fromhex("020000000000")
_QUANTUM_BYTES = 64
_LONGEST_PAUSE = 0xFFFF


@dataclass(eq=False)
class _Port:
    spec: SwitchPort
    to_nic: FrameSource
    queue: deque[tuple["_Port", bytes]] = field(default_factory=deque)
    held_bytes: int = 0  # of frames that came in here, and have not yet left
    sending: bool = False
    pausing: bool = False
    owes_pfc: bool = False
    paused_until: float = 0
    refresh_at: float = 0


class Switch:
    """Forwards by destination address, between ports with the same `switch_id`.

    `impair` sees every frame but PFC's. `dropped` counts those with no route or no room.
    """

    def __init__(self, bench: Bench, *, bytes_per_cycle: float) -> None:
        self.impair: Impairment = lambda frame: [frame]
        self.dropped = 0
        self.pauses_sent = 0
        self._bench = bench
        self._rate = bytes_per_cycle
        self._ports: dict[tuple[int, int], _Port] = {}
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        bench.each_cycle(self._step)

    def attach(self, spec: SwitchPort, from_nic: FrameSink, to_nic: FrameSource) -> None:
        """`from_nic` still records every frame."""
        port = self._ports[spec.switch_id, spec.mac_address] = _Port(spec, to_nic)

        def carry(frame: bytes, cycle: float) -> None:
            from_nic.record(frame, cycle)
            frame = frame.ljust(MIN_FRAME_BYTES, b"\0")
            arrival = cycle + spec.cable_cycles
            _, _, kind, enabled, *times = _PFC.unpack_from(frame)
            if kind == _PFC_TYPE_AND_OPCODE:
                quanta = max((t for n, t in enumerate(times) if enabled >> n & 1), default=0)
                self._at(arrival, partial(self._obey, port, quanta))
                return
            for arriving in self.impair(frame):
                self._at(arrival, partial(self._forward, port, arriving))

        from_nic.on_frame = carry

    def _at(self, cycle: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (cycle, next(self._order), action))

    def _step(self) -> None:
        while self._events and self._events[0][0] <= self._bench.cycle:
            cycle, _, action = heapq.heappop(self._events)
            action(cycle)

    def _obey(self, port: _Port, quanta: int, now: float) -> None:
        port.paused_until = now + quanta * _QUANTUM_BYTES / self._rate
        self._at(port.paused_until, partial(self._send_next, port))

    def _forward(self, source: _Port, frame: bytes, now: float) -> None:
        target = self._ports.get((source.spec.switch_id, int.from_bytes(frame[:6], "big")))
        if target is None or source.held_bytes + len(frame) > source.spec.buffer_bytes:
            self.dropped += 1
            return
        source.held_bytes += len(frame)
        if not source.pausing and source.held_bytes > source.spec.pause_above:
            self._set_pausing(source, True, now)
        target.queue.append((source, frame))
        self._send_next(target, now)

    def _set_pausing(self, port: _Port, pausing: bool, now: float) -> None:
        port.pausing, port.owes_pfc = pausing, True
        if pausing:
            self.pauses_sent += 1
            port.refresh_at = now + _LONGEST_PAUSE // 2 * _QUANTUM_BYTES / self._rate
            self._at(port.refresh_at, partial(self._refresh, port))
        self._send_next(port, now)

    def _refresh(self, port: _Port, now: float) -> None:
        if port.pausing and now == port.refresh_at:
            self._set_pausing(port, True, now)

    def _send_next(self, port: _Port, now: float) -> None:
        if port.sending:
            return
        if port.owes_pfc:
            port.owes_pfc = False
            times = [_LONGEST_PAUSE * port.pausing] * 8
            header = _PFC.pack(
                _PFC_DESTINATION, _SWITCH_ADDRESS, _PFC_TYPE_AND_OPCODE, 0xFF, *times
            )
            source, frame, held = port, header.ljust(MIN_FRAME_BYTES, b"\0"), 0
        elif port.queue and now >= port.paused_until:
            source, frame = port.queue.popleft()
            held = len(frame)
        else:
            return
        done = now + wire_bytes(frame) / self._rate
        port.sending = True
        port.to_nic.send(frame, done + port.spec.cable_cycles)
        self._at(done, partial(self._sent, port, source, held))

    def _sent(self, port: _Port, source: _Port, held: int, now: float) -> None:
        port.sending = False
        source.held_bytes -= held
        if source.pausing and source.held_bytes <= source.spec.resume_below:
            self._set_pausing(source, False, now)
        self._send_next(port, now)
