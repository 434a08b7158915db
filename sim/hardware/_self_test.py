"""Tests one board, with no cable, from the host's link inwards."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from hccl_compiler.builder import ProgramBuilder, QueuePair
from hccl_compiler.errors import HcclError
from hccl_compiler.program import CONNECTION_DTYPE, Buffer, Program
from hccl_compiler.system import ECPIX5, System
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import CONTROL_BASE, nic_base, relocate
from sim.errors import SimulationError
from sim.hardware._board import Board, BoardError
from sim.hardware._chip import Bitstream, Counters, stop
from sim.hardware._session import BoardSession

_MEMORY_TEST_BYTES = 4096
_SCRATCH_WORDS = (0xFFFF_FFFF, 0x5555_5555, 0xAAAA_AAAA, 0xC0DB_DCDD, 0)
_ELEMENTS = 601  # on a board, two full packets and a part of one
_SOURCE_BYTES = _ELEMENTS * np.dtype(np.float32).itemsize


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class SelfTest:
    """The checks end at the first that failed."""

    board: str
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "passed": self.passed}

    def summary(self) -> str:
        lines = [f"{self.board}: {'passed' if self.passed else 'FAILED'}"]
        for check in self.checks:
            lines.append(f"  {check.name:<10}{'ok' if check.passed else 'FAILED':<8}{check.detail}")
        return "\n".join(lines + [f"  warning: {warning}" for warning in self.warnings])


def self_test(board: Board, system: System = ECPIX5) -> SelfTest:
    """Ends any run on the board, starts its DRAM afresh, and overwrites some of its memory."""
    steps: dict[str, Callable[[Board, System], str]] = {
        "identity": _test_identity,
        "registers": _test_registers,
        "DRAM": lambda board, _: board.start_memory(afresh=True) or "needs no start from the host",
        "memory": _test_memory,
        "loopback": _test_loopback,
    }
    checks: list[Check] = []
    for name, step in steps.items():
        try:
            checks.append(Check(name, True, step(board, system)))
        except (HcclError, SimulationError) as error:
            return SelfTest(board.name, (*checks, Check(name, False, str(error))), ())
    return SelfTest(board.name, tuple(checks), tuple(filter(None, [board.ethernet_fault()])))


def _test_identity(board: Board, system: System) -> str:
    bitstream = Bitstream.of(board)
    bitstream.require(system, board)
    return str(bitstream)


def _test_registers(board: Board, _: System) -> str:
    for word in _SCRATCH_WORDS:
        board.post(relocate(CONTROL_BASE, ControlRegisters.SCRATCH.writes(word)))
        if (found := board.read(CONTROL_BASE, ControlRegisters.SCRATCH)[0]) != word:
            raise BoardError(f"SCRATCH gave {found:#010x}, where {word:#010x} was stored")
    return "SCRATCH keeps every bit"


def _test_memory(board: Board, system: System) -> str:
    stop(board, system)
    address, pattern = system.memory.hbm.base, random.Random(2).randbytes(_MEMORY_TEST_BYTES)
    board.store_aligned(address, pattern)
    _require_same("memory", address, board.load_aligned(address, len(pattern)), pattern)
    return f"{len(pattern):,} bytes came back from {address:#x}"


def _test_loopback(board: Board, system: System) -> str:
    source = np.random.default_rng(3).standard_normal(_ELEMENTS, np.float32)
    with BoardSession(system, [board]) as session:
        cluster, driver = session.cluster, session.driver
        for nic in range(system.network.nics):
            program, given, total = _loopback_program(system, nic)
            cluster.run(driver.load(program))
            board.write(relocate(nic_base(nic), NicRegisters.LOOPBACK.writes(1)))
            board.store(given.address, source.tobytes())
            counters = Counters(board, system)
            cluster.run(driver.launch())
            found = board.load(total.address, total.bytes)
            _require_same("the sum", total.address, found, (source + source).tobytes())
            if again := counters.gained()["nic.retransmits"]:
                raise BoardError(f"NIC {nic} had to send {again} packets to itself again")
    return f"a WRITE and a SEND of {_SOURCE_BYTES:,} bytes came back, and their sum is right"


def _loopback_program(system: System, nic: int) -> tuple[Program, Buffer, Buffer]:
    """A NIC sends a buffer to itself twice, and the NMC adds the copies. Also gives both ends."""
    builder = ProgramBuilder(system, 1)
    source = builder.buffer("source", _SOURCE_BYTES)
    written, received, total = (
        builder.buffer(name, _SOURCE_BYTES, initial=b"") for name in ("written", "received", "sum")
    )
    near, far = QueuePair(nic, 0), QueuePair(nic, 1)
    wqes = builder.subgraph(0)
    arrival = wqes.recv(far, received.address, _SOURCE_BYTES)
    wqes.write(near, source.address, written.address, _SOURCE_BYTES, builder.region(written))
    wqes.send(near, source.address, _SOURCE_BYTES)
    wqes.reduce(total.address, written.address, received.address, _SOURCE_BYTES, after=arrival)
    # The builder joins only different ranks.
    ends = np.array([(0, 0, nic, near.qp, far.qp), (0, 0, nic, far.qp, near.qp)], CONNECTION_DTYPE)
    return replace(builder.build(), connections=ends), source, total


def _require_same(what: str, address: int, found: bytes, right: bytes) -> None:
    if wrong := [at for at, byte in enumerate(right) if found[at] != byte]:
        raise BoardError(
            f"{what} is wrong in {len(wrong):,} of {len(right):,} bytes, "
            f"first at {address + wrong[0]:#x}"
        )
