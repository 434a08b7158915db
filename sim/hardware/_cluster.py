"""Boards as a `sim.host.cluster.Cluster`, so that the simulators' driver can run them."""

import time
from collections.abc import Collection, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.system import System
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.registers import CONTROL_BASE, RegisterWrite, relocate
from sim.errors import SimulationError
from sim.hardware import _chip
from sim.hardware._board import Board, BoardError
from sim.host.bus import Bus
from sim.host.cluster import Bytes

T = TypeVar("T")

_POLL_SHARE, _LONGEST_POLL_S = 1 / 16, 0.01
"""Between two polls, the host sleeps for this share of what it has waited so far."""
_SIGNS_OF_PROGRESS = (
    "engine.wqes",
    "engine.nmc_busy_cycles",
    "nic.tx_payload_bytes",
    "nic.rx_payload_bytes",
)
_LAUNCH, _ACKNOWLEDGE, _ABORT = (
    CONTROL_BASE + register.offset
    for register in (ControlRegisters.LAUNCH, ControlRegisters.ACKNOWLEDGE, ControlRegisters.ABORT)
)


class BoardCluster:
    """`boards` has, by rank, those of the `ranks` that this host drives.

    Its cycles are the host's time, at the chip's rate.
    """

    def __init__(self, system: System, ranks: int, boards: Mapping[int, Board]) -> None:
        self.system, self.ranks, self.boards = system, ranks, boards
        self.run_cycles: dict[int, int] = {}
        """By rank, how long its last run took on its own clock."""
        self._buses = {rank: _PostedBus(self, board) for rank, board in boards.items()}
        self._clock = next(iter(boards.values())).clock
        self._origin = self._clock.monotonic()
        self._mark: int | None = None

    @property
    def engine(self) -> str:
        """For a result, in which a simulation's figures must not pass for those of hardware."""
        return "board" if self._clock is time else "simulated board"

    def claim(self, mark: int) -> None:
        """Brings every board, from any state, to that of an idle chip with working memory.

        `mark` is left in each chip's SCRATCH, where a reset clears it.
        """
        self._mark = None
        self._buses = {rank: _PostedBus(self, board) for rank, board in self.boards.items()}
        for board in self.boards.values():
            board.start_memory()
            board.post(relocate(CONTROL_BASE, ControlRegisters.SCRATCH.writes(mark)))
            _chip.stop(board, self.system)
        self._mark = mark

    def release(self) -> None:
        """Stops every chip that still answers, so that none goes on sending or taking packets."""
        if self._mark is not None:
            self._mark = None
            for board in self.boards.values():
                try:
                    _chip.stop(board, self.system)
                except SimulationError:
                    continue  # the next claim stops it, and an error here would hide the first

    @contextmanager
    def unless_reset(self) -> Iterator[None]:
        """A reset during the block spoils its result, and is the true cause of any error in it."""
        try:
            yield
        except BoardError:
            raise
        except SimulationError:
            self._require_marks()
            raise
        self._require_marks()

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """Runs one of the driver's coroutines to its end. None has to wait for another."""
        try:
            job.send(None)
        except StopIteration as finished:
            self._flush()
            return finished.value
        raise RuntimeError("a job on boards may await only the cluster")

    @property
    def cycle(self) -> int:
        return int((self._clock.monotonic() - self._origin) * self.system.chip.clock_hz)

    def bus(self, rank: int) -> Bus:
        return self._buses[rank]

    def store(self, rank: int, address: int, data: Bytes) -> None:
        self._buses[rank].post()
        self.boards[rank].store(address, bytes(data))

    def load(self, rank: int, address: int, length: int) -> NDArray[np.uint8]:
        self._buses[rank].post()
        return np.frombuffer(bytearray(self.boards[rank].load(address, length)), np.uint8)

    async def together(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        results = [await job for job in jobs]
        self._flush()
        return results

    async def idle(self, cycles: int) -> None:
        self._flush()
        self._clock.sleep(max(cycles, 0) / self.system.chip.clock_hz)

    async def interrupts(self, ranks: Collection[int], quiet_cycles: int) -> dict[int, int]:
        """A link has no interrupt line, so this polls. It may wait twice `quiet_cycles`."""
        self._flush()
        began, since = self._clock.monotonic(), self.cycle
        watched: list[_chip.Counters] = []
        while not (raised := self._poll(ranks)):
            if self.cycle - since >= quiet_cycles:
                if not quiet_cycles or (watched and not any(map(_has_progressed, watched))):
                    break
                watched = [_chip.Counters(board, self.system) for board in self.boards.values()]
                since = self.cycle
            waited_s = self._clock.monotonic() - began
            self._clock.sleep(min(waited_s * _POLL_SHARE, _LONGEST_POLL_S))
        return raised

    def _poll(self, ranks: Collection[int]) -> dict[int, int]:
        raised: dict[int, int] = {}
        for rank, board in self.boards.items():
            state, mark = board.read(CONTROL_BASE, ControlRegisters.STATE, ControlRegisters.SCRATCH)
            self._require_mark(rank, mark)
            launched = self._buses[rank].launched
            if rank in ranks and launched is not None and state != RunState.RUNNING:
                [self.run_cycles[rank]] = board.read(CONTROL_BASE, ControlRegisters.CYCLES)
                if state == RunState.IDLE:
                    raise BoardError(f"{board.name}, which is rank {rank}, did not take its launch")
                raised[rank] = launched + self.run_cycles[rank]
        return raised

    def _require_marks(self) -> None:
        for rank, board in self.boards.items():
            self._require_mark(rank, *board.read(CONTROL_BASE, ControlRegisters.SCRATCH))

    def _require_mark(self, rank: int, mark: int) -> None:
        if mark != self._mark:
            raise BoardError(
                f"{self.boards[rank].name}, which is rank {rank}, was reset after it was set up"
            )

    def _flush(self) -> None:
        """Posts to all before it waits for any, so that launches are as close as they can be."""
        posted = [bus.board for bus in self._buses.values() if bus.post()]
        errors: list[SimulationError] = []
        for board in posted:
            try:
                board.flush()
            except SimulationError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _has_progressed(counters: _chip.Counters) -> bool:
    gained = counters.gained()
    return any(gained[name] for name in _SIGNS_OF_PROGRESS)


@dataclass
class _PostedBus:
    cluster: BoardCluster
    board: Board
    launched: int | None = None
    """The cycle of a launch that has not been acknowledged. STATE alone may be of an older run."""
    _writes: list[RegisterWrite] = field(default_factory=list[RegisterWrite])

    async def read(self, address: int) -> int:
        self.post()
        return self.board.read_words([address])[0]

    async def write(self, address: int, word: int) -> None:
        self._writes.append((address, word))
        if address in (_LAUNCH, _ACKNOWLEDGE, _ABORT):
            self.launched = self.cluster.cycle if address == _LAUNCH else None

    def post(self) -> bool:
        """Says whether there was anything to post."""
        writes, self._writes = self._writes, []
        if writes:
            self.board.post(writes)
        return bool(writes)
