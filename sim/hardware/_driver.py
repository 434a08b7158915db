"""The simulators' driver, with what only real boards need."""

import secrets
from collections.abc import Sequence

from hccl_compiler.errors import HcclError
from hccl_compiler.image import image
from hccl_compiler.program import GUARD_BYTES, Program
from rtl.spec.registers import RegisterWrite
from sim.hardware._board import Board
from sim.hardware._chip import Bitstream
from sim.hardware._cluster import BoardCluster
from sim.host import setup
from sim.host._tasks import most_task_cycles
from sim.host.diagnosis import DeviceFault
from sim.host.driver import Driver, _Chips
from sim.reference.dtypes import Tensors
from sim.reference.memory import POISON

_HOST_DELAY_S = 30
"""How late a host may start a board, beyond any skew that it means to give it."""
_MARK = 0x4D << 24  # makes a mark neither 0 nor all ones, which a dead bus reads as
_FOR_EVER = 1 << 62


class BoardDriver(Driver):
    """Each `load` assumes nothing of the boards, so it is also the recovery from any failure.

    Each takes the next generation of PSNs, from a random one unless `generation` is given.
    """

    def __init__(self, cluster: BoardCluster, *, generation: int | None = None) -> None:
        super().__init__(cluster)
        if generation is None:
            generation = secrets.randbelow(setup._GENERATIONS)
        setup._require_generation(generation)
        self._boards = cluster
        self._ranks = sorted(cluster.boards)
        self._chips = _Chips(generation=generation)
        self._retrying_cycles = self.patience_cycles

    async def load(self, program: Program, *, launches: int = 1, skew_cycles: int = 0) -> None:
        """Raises `HcclError`, before it changes any board, if the program does not suit one."""
        cluster = self._boards
        program = self._fitted(program)
        for rank, board in cluster.boards.items():
            _require_suitable(program, rank, board)
        await self._linger()
        generation = self._chips.generation % setup._GENERATIONS
        self._chips = _Chips(generation=generation)
        cluster.claim(_MARK | generation)
        if self._needs_ethernet(program):  # a board that has just been reset is still negotiating
            for board in cluster.boards.values():
                board.ethernet_fault(patient=True)
        with cluster.unless_reset():
            self.poison(program)
            await super().load(program, launches=launches, skew_cycles=skew_cycles)
        self.patience_cycles = self._patience_for(program, launches, skew_cycles)

    async def start(self, ranks: Sequence[int]) -> None:
        if strangers := set(ranks) - set(self._ranks):
            raise HcclError(f"this host has no board for rank {min(strangers)}")
        await super().start(ranks)

    async def wait(self) -> dict[int, int]:
        """Raises `BoardError` if a board has been reset, or no longer answers."""
        if unstarted := set(self._ranks) - self._chips.running:
            raise HcclError(f"start rank {min(unstarted)} before you wait for it")
        try:
            with self._boards.unless_reset():
                return await super().wait()
        except DeviceFault as fault:
            if self._needs_ethernet(self._loaded):
                boards = self._boards.boards.values()
                for note in filter(None, (board.ethernet_fault() for board in boards)):
                    fault.add_note(note)
            raise

    def read_outputs(self) -> Tensors:
        with self._boards.unless_reset():
            return super().read_outputs()

    def check_memory(self, inputs: Tensors) -> None:
        with self._boards.unless_reset():
            super().check_memory(inputs)

    def poison(self, program: Program) -> None:
        """Memory outlasts a run, and an earlier one's results must not pass for this one's."""
        for buffer in program.buffers:
            if buffer.initial is None:
                for board in self._boards.boards.values():
                    board.store(buffer.address, bytes([POISON]) * buffer.bytes)

    async def close(self) -> None:
        await self._linger()
        self._chips = _Chips(generation=self._chips.generation)
        self._boards.release()

    @property
    def _has_all_ranks(self) -> bool:
        return len(self._ranks) == self.cluster.ranks

    def _needs_ethernet(self, program: Program) -> bool:
        return bool((program.connections["rank"] != program.connections["peer"]).any())

    def _watchdog_cycles(self, program: Program, launches: int, skew_cycles: int) -> int:
        late = skew_cycles + _HOST_DELAY_S * program.system.chip.clock_hz
        return setup.watchdog_cycles(
            program, self._retrying_cycles, launches=launches, skew_cycles=late
        )

    def _patience_for(self, program: Program, launches: int, skew_cycles: int) -> int:
        """It outlasts the chip's own time-out, which tells more, or stands in if there is none."""
        if watchdog := self._watchdog_cycles(program, launches, skew_cycles):
            return watchdog + self._retrying_cycles
        if program.system.network.watchdog_ms == 0:
            return _FOR_EVER
        late = skew_cycles + _HOST_DELAY_S * program.system.chip.clock_hz
        return late + most_task_cycles(program) + self._retrying_cycles

    def _connection_writes(self, program: Program, rank: int) -> list[RegisterWrite]:
        return setup.connection_writes(program, rank, self._chips.generation)

    async def _linger(self) -> None:
        """Another host's board may have missed our last ACK, and be about to ask again."""
        if self._chips.connected and not self._has_all_ranks:
            second = self.cluster.system.chip.clock_hz
            await self.cluster.idle(min(self._retrying_cycles, second))


def _require_suitable(program: Program, rank: int, board: Board) -> None:
    bitstream = Bitstream.of(board)
    bitstream.require(program.system, board)
    if program.tasks and not bitstream.has_grid:
        raise HcclError(f"the program has compute tasks, but the chip of {board.name} has no grid")
    code = image(program, rank)
    ends = [buffer.address + buffer.bytes + GUARD_BYTES for buffer in program.buffers]
    end, size = max([code.address + len(code.data), *ends]), board.memory_bytes()
    if size is not None and end > size:
        raise HcclError(
            f"the program needs memory up to {end:#x}, but that of {board.name} ends at {size:#x}; "
            f"system {program.system.name} must describe the board's memory"
        )
