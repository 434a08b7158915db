"""A cluster of Verilated chips, for the host driver."""

import ctypes
import errno
import os
import types
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._topology import Topology
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import System
from sim.fabric import Impairments, link_bytes_per_cycle
from sim.host._tasks import TaskLog, load_of
from sim.host.bus import Bus, BusError
from sim.host.cluster import Bytes
from sim.native import library as c
from sim.native._fabric import fabric_spec, port_specs, uplink_specs
from sim.results._network_use import LINK_DTYPE, NetworkUse
from sim.tools import _fst
from sim.tools.process import usable_cores

T = TypeVar("T")

PROBE_EVENT_DTYPE = np.dtype([("cycle", "<u8"), ("probe", "<u8"), ("payload", "V16")])

_ACCESS_CYCLES = 8  # fewer than any register access takes
_ACCESS_TIMEOUT_CYCLES = 1_000_000
_POLL_CYCLES = 950  # how often Python looks up, for interrupts and progress


@dataclass(frozen=True, kw_only=True)
class Waves:
    """An FST file of every signal of one rank, over a window of cycles since reset."""

    path: Path
    rank: int = 0
    cycles: range = range(1 << 62)


class NativeCluster:
    """A `sim.host.cluster.Cluster`. Use it in a `with` block, and drive it with `run`.

    Results depend on `seed`, but not on `threads`. `memory_jitter` adds up to that many cycles to
    each AXI burst, which reorders the ports among each other. With `open_gates` every unit is
    evaluated in every cycle, which is slower and gives the same results.
    """

    def __init__(
        self,
        system: System,
        ranks: int,
        *,
        seed: int = 1,
        threads: int | None = None,
        memory_jitter: int = 0,
        pcap: Path | None = None,
        waves: Waves | None = None,
        open_gates: bool = False,
    ) -> None:
        if waves and not 0 <= waves.rank < ranks:
            raise HcclError(f"cannot record waves of rank {waves.rank}: there are {ranks} ranks")
        self.system = system
        self.ranks = ranks
        self.on_progress: Callable[[], object] = lambda: None
        self._topology = Topology(system, ranks)
        self._cycle = ctypes.c_uint64()
        self._pcap, self._waves = pcap, waves
        self._library = c.library_for(system.chip, waves=waves is not None)
        self._status = (c.NodeStatus * ranks)()
        self._handle = ctypes.c_void_p()
        self._task_logs = [
            TaskLog(rank, partial(self.load, rank), partial(self.store, rank))
            for rank in range(ranks)
        ]

        spec = _cluster_spec(system, ranks, threads or usable_cores(), seed, memory_jitter)
        spec.open_gates = open_gates or waves is not None  # waves show the chip as exported
        ports, uplinks = port_specs(self._topology), uplink_specs(self._topology)
        self._library.call(
            "create", ctypes.byref(spec), ports, len(ports), ctypes.byref(self._handle)
        )
        self._call("add_uplinks", uplinks, len(uplinks))
        if pcap:
            self._call("record_frames", os.fsencode(pcap))
        if waves:
            window = waves.cycles.start, waves.cycles.stop
            self._call("record_waves", waves.rank, os.fsencode(waves.path), *window)
        self._call("status", self._status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the chips, and completes the pcap and wave files.

        If one of those could not be written, it is removed, and an `OSError` names it.
        """
        handle, self._handle = self._handle, ctypes.c_void_p()
        if not handle:
            return
        pcap_errno = ctypes.c_int64()
        self._library.call("destroy", handle, ctypes.byref(pcap_errno))
        failures: list[OSError] = []
        if self._pcap and (number := pcap_errno.value):
            failures.append(OSError(number, os.strerror(number), str(self._pcap)))
        if self._waves and not _fst.is_whole(path := Path(self._waves.path)):
            failures.append(OSError(errno.EIO, _fst.CUT_SHORT, str(path)))
        for failure in failures:
            if Path(failure.filename).is_file():
                Path(failure.filename).unlink()
        if failures:
            raise failures[0]

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """Runs one of the driver's coroutines to its end."""
        return self._interleave([job])[0]

    def impair(self, impairments: Impairments) -> None:
        self._call("impair", ctypes.byref(c.Impairments(**asdict(impairments))))

    def set_link(self, rank: int, nic: int, *, up: bool) -> None:
        """A link that is down loses every frame, both ways."""
        self._call("set_link", self._port(rank, nic), up)

    def link_counters(self, rank: int, nic: int) -> dict[str, int]:
        """What the switch port has seen of the frames from this NIC, and the bytes sent to it."""
        counters = c.PortCounters()
        self._call("port_counters", self._port(rank, nic), ctypes.byref(counters))
        return {field[0]: getattr(counters, field[0]) for field in counters._fields_}

    def _take_network_use(self, cycles: int) -> NetworkUse:
        """What the links have carried since the last call, in a run of so many cycles."""
        topology = self._topology
        cables = np.empty((topology.nic_works.size + topology.uplink_works.size, 2), LINK_DTYPE)
        self._call("take_link_use", cables.ctypes.data)
        at_nics, uplinks = np.split(cables.T, [topology.nic_works.size], axis=1)
        return NetworkUse(
            topology=topology,
            cycles=cycles,
            nic_links=at_nics.reshape(2, *topology.nic_works.shape),
            uplinks=uplinks.reshape(2, *topology.uplink_works.shape),
        )

    def memory_traffic(self, rank: int) -> dict[str, tuple[int, int]]:
        """The bytes that the chip has read from and written to each tier."""
        status = self._status[rank]
        moved = zip(status.bytes_read, status.bytes_written, strict=True)
        return dict(zip(("sram", "hbm"), moved, strict=True))

    def record_probes(self) -> None:
        self._call("record_probes")

    def take_probe_events(self, rank: int) -> NDArray[np.void]:
        """What the ports of `sim.native.pins.PROBES` have shown since the last call."""
        self._call("status", self._status)
        events = np.empty(self._status[rank].probe_events, PROBE_EVENT_DTYPE)
        self._call("take_probe_events", rank, events.ctypes.data)
        return events

    @property
    def cycle(self) -> int:
        return self._cycle.value

    def bus(self, rank: int) -> Bus:
        return _QueuedBus(self, rank)

    def store(self, rank: int, address: int, data: Bytes) -> None:
        array = (
            np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.ascontiguousarray(data)
        )
        self._call("copy", rank, address, array.ctypes.data, array.nbytes, False)

    def load(self, rank: int, address: int, length: int) -> NDArray[np.uint8]:
        array = np.empty(length, np.uint8)
        self._call("copy", rank, address, array.ctypes.data, length, True)
        return array

    def _discard(self, address: int, length: int) -> None:
        """Frees these bytes of every rank, whose contents are then undefined."""
        self._call("discard", address, length)

    def _load_tasks(self, program: Program) -> None:
        specs = [c.TaskSpec(*load_of(task, self.system)) for task in program.tasks]
        self._call("load_tasks", (c.TaskSpec * len(specs))(*specs), len(specs))
        for log in self._task_logs:
            log.program = program

    async def together(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        return self._interleave(list(jobs))

    async def idle(self, cycles: int) -> None:
        for done in range(0, cycles, _POLL_CYCLES):
            self._advance(min(_POLL_CYCLES, cycles - done))

    async def interrupts(self, ranks: Collection[int], quiet_cycles: int) -> dict[int, int]:
        start = self.cycle
        while True:
            raised = {r: at for r in ranks if (at := self._status[r].interrupted_at) >= 0}
            if raised or self._quiet_cycles(since=start) > quiet_cycles:
                return raised
            self._advance(_POLL_CYCLES)

    def _quiet_cycles(self, since: int) -> int:
        return self.cycle - max(since, *(status.last_write for status in self._status))

    def _interleave(self, jobs: list[Coroutine[Any, Any, T]]) -> list[T]:
        """Steps each job up to its next read, then runs the chips until all accesses are done."""
        results: dict[int, T] = {}
        while len(results) < len(jobs):
            for index, job in enumerate(jobs):
                if index not in results:
                    try:
                        job.send(None)
                    except StopIteration as finished:
                        results[index] = finished.value
            self._finish_accesses()
        return [results[index] for index in range(len(jobs))]

    def _finish_accesses(self) -> None:
        self._call("status", self._status)
        last, deadline = 0, 0
        while pending := max(status.pending_accesses for status in self._status):
            if pending != last:
                last, deadline = pending, self.cycle + _ACCESS_TIMEOUT_CYCLES
            elif self.cycle > deadline:
                raise BusError("a chip does not answer a register access")
            self._advance(min(pending * _ACCESS_CYCLES, _POLL_CYCLES))

    def _advance(self, cycles: int) -> None:
        end = self.cycle + cycles
        while self.cycle < end:
            self._step_towards(end)
        self._read_status()
        self.on_progress()

    def _advance_to_hosts(self) -> dict[int, int]:
        """Runs for a while. Gives the cycle of each chip that has stopped to wake its host."""
        end, woken = self.cycle + _POLL_CYCLES, dict[int, int]()
        while self.cycle < end and not woken:
            self._step_towards(end)
            self._read_status()
            woken = {r: at for r, status in enumerate(self._status) if (at := status.woken_at) >= 0}
        self.on_progress()
        return woken

    def _step_towards(self, end: int) -> None:
        """A chip stands still at the end of a task, until its function has been applied here."""
        self._call("advance", end, ctypes.byref(self._cycle))
        task = c.EndedTask()
        while True:
            self._call("find_ended_task", ctypes.byref(task))
            if task.rank < 0:
                return
            succeeded = self._task_logs[task.rank].end(task.number, task.start, task.end)
            self._call("end_task", task.rank, not succeeded)

    def _read_status(self) -> None:
        self._call("status", self._status)
        for rank, status in enumerate(self._status):
            if status.refused >= 0:
                raise BusError(f"rank {rank} refused the access to register {status.refused:#x}")

    def _port(self, rank: int, nic: int) -> int:
        if not (0 <= rank < self.ranks and 0 <= nic < self._topology.nics):
            raise ValueError(f"the cluster has no link at NIC {nic} of rank {rank}")
        return rank * self._topology.nics + nic

    def _call(self, name: str, *arguments: object) -> None:
        if not self._handle:
            raise ValueError("the cluster is closed")
        self._library.call(name, self._handle, *arguments)


@dataclass(frozen=True)
class _QueuedBus:
    """Writes are posted, as on PCIe: one that is refused raises its error a little later."""

    cluster: NativeCluster
    rank: int

    async def read(self, address: int) -> int:
        self.cluster._call("access", self.rank, address, 0, False)
        await _accesses_done()
        return self.cluster._status[self.rank].last_read

    async def write(self, address: int, word: int) -> None:
        self.cluster._call("access", self.rank, address, word, True)


@types.coroutine
def _accesses_done() -> Generator[None, None, None]:
    yield


def _cluster_spec(
    system: System, ranks: int, threads: int, seed: int, jitter: int
) -> c.ClusterSpec:
    tiers = [
        c.TierSpec(
            base=tier.base,
            bytes=tier.bytes,
            latency=system.cycles(tier.latency_ns),
            duplex=tier.duplex,
            bytes_per_cycle=tier.gb_per_s * 1e9 / system.chip.clock_hz,
        )
        for tier in (system.memory.sram, system.memory.hbm)
    ]
    return c.ClusterSpec(
        ranks=ranks,
        threads=threads,
        seed=seed,
        memory_jitter=jitter,
        clock_hz=system.chip.clock_hz,
        link_bytes_per_cycle=link_bytes_per_cycle(system),
        tiers=(c.TierSpec * 2)(*tiers),
        fabric=fabric_spec(system),
    )
