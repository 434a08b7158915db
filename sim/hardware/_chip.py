"""What a host does with a chip whose past it does not know: it identifies it, and stops it."""

from dataclasses import dataclass
from typing import Self

from hccl_compiler.errors import HcclError
from hccl_compiler.system import PRESETS, System
from rtl.spec import engine_registers, nic_registers
from rtl.spec._identity import CHIP_MAGIC, Identity, config_hash
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.layout import unpack
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import CONTROL_BASE, RegisterWrite, engine_base, nic_base, relocate
from sim.hardware._board import Board, BoardError
from sim.host import control, nic
from sim.host.bus import BusError

_DRAIN_S = 2.0


@dataclass(frozen=True)
class Bitstream:
    """What a chip says of itself."""

    config_hash: int
    clock_hz: int
    engines: int
    nics: int
    has_grid: bool

    @classmethod
    def of(cls, board: Board) -> Self:
        identity = unpack(Identity, *board.read(CONTROL_BASE, ControlRegisters.IDENTITY))
        if identity["magic"] != CHIP_MAGIC:
            raise BoardError(
                f"{board.name} is not an open-mtia chip: its IDENTITY starts with "
                f"{identity['magic']:#010x}, not {CHIP_MAGIC:#010x}"
            )
        clock_hz, engines, nics, has_grid = board.read(
            CONTROL_BASE,
            ControlRegisters.CLOCK_HZ,
            ControlRegisters.ENGINES,
            ControlRegisters.NICS,
            ControlRegisters.HAS_GRID,
        )
        return cls(identity["config_hash"], clock_hz, engines, nics, bool(has_grid))

    @property
    def preset(self) -> str | None:
        """The name of a preset that has this chip."""
        hashes = {config_hash(system.chip): name for name, system in PRESETS.items()}
        return hashes.get(self.config_hash)

    def __str__(self) -> str:
        chip = f"the chip of {self.preset}" if self.preset else "a chip of no preset"
        return f"{chip} at {self.clock_hz / 1e6:g} MHz, with the hash {self.config_hash:#010x}"

    def require(self, system: System, board: Board) -> None:
        if self.config_hash != (wanted := config_hash(system.chip)):
            raise HcclError(
                f"{board.name} has {self}, but system {system.name} has one at "
                f"{system.chip.clock_hz / 1e6:g} MHz, with the hash {wanted:#010x}; "
                "use the system that the bitstream was built for"
            )


def stop(board: Board, system: System) -> None:
    """Ends any run, and undoes every setting that a set-up may leave alone.

    When it returns, neither the chip nor a peer can write to the board's memory.
    """
    chip, writes = system.chip, list[RegisterWrite]()
    for number in range(chip.nics):
        own = [write for qp in range(chip.nic.qps) for write in nic.reset_qp(qp)]
        for slot in range(chip.nic.regions):
            own += nic.register_region(slot, 0, 0)
        own += NicRegisters.LOOPBACK.writes(0) + NicRegisters.RETRY_FOREVER.writes(0)
        writes += relocate(nic_base(number), own)
    deadline = board.clock.monotonic() + _DRAIN_S
    while not _try_to_stop(board, writes):
        if board.clock.monotonic() > deadline:
            raise BoardError(f"{board.name} still has work of an earlier run outstanding; reset it")


def _try_to_stop(board: Board, writes: list[RegisterWrite]) -> bool:
    try:
        board.write(writes)
    except BusError:  # a QP command waits for memory
        return False
    # Only once no QP command was refused, as an abort releases the requests that it held.
    board.post(relocate(CONTROL_BASE, control.abort()))
    return board.read(CONTROL_BASE, ControlRegisters.DRAINING) == [0]


class Counters:
    """Counts from now on, whatever the board's counters hold and though they may wrap."""

    def __init__(self, board: Board, system: System) -> None:
        engines, nics = range(system.chip.engines), range(system.cabled_nics)
        self._board = board
        self._blocks = [("engine", engine_base(n), engine_registers.COUNTERS) for n in engines]
        self._blocks += [("nic", nic_base(n), nic_registers.COUNTERS) for n in nics]
        self._before = self._read()

    def gained(self) -> dict[str, int]:
        """Summed over the blocks of each kind, under names such as `nic.retransmits`."""
        totals: dict[str, int] = {}
        for (name, width, before), (_, _, after) in zip(self._before, self._read(), strict=True):
            totals[name] = totals.get(name, 0) + (after - before) % (1 << width)
        return totals

    def _read(self) -> list[tuple[str, int, int]]:
        """The name, width and value of each."""
        own = self._board.read_counters()
        found = [(f"board.{name}", 32, value) for name, value in own.items()]
        for kind, base, registers in self._blocks:
            values = zip(registers, self._board.read(base, *registers), strict=True)
            found += [(f"{kind}.{each.name.lower()}", each.width, value) for each, value in values]
        return found
