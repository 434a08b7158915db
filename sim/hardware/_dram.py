"""Starts a board's DDR3, which LiteDRAM leaves to software, and finds when to sample its reads.

The start-up is that of JESD79-3, "RESET and Initialization Procedure". A request takes the link
longer than any delay between two of the DRAM's commands, so only the long waits are explicit.
"""

import random
from itertools import groupby
from typing import NamedTuple

from rtl.spec._board import (
    BITSLIPS,
    BOARD_BASE,
    CHIP_BASE,
    DRAM_BASE,
    DRAM_LANES,
    READ_DELAYS,
    BoardRegisters,
    DramPhases,
)
from rtl.spec._board import DramRegisters as Dram
from rtl.spec.layout import unpack
from rtl.spec.registers import WORD_BYTES, Register, RegisterWrite, relocate
from sim.hardware._board import Board, BoardError

BOARD_BLOCK, DRAM_BLOCK = BOARD_BASE - CHIP_BASE, DRAM_BASE - CHIP_BASE
"""As seen from the chip's registers, which they follow."""

_RESET_S, _WAKE_S, _CALIBRATION_S = 200e-6, 500e-6, 10e-6
_MODE_ORDER = (2, 3, 1, 0)
_A10 = 1 << 10  # makes a PRECHARGE close all banks, and a ZQ calibration long
_ALL_LANES = (1 << DRAM_LANES) - 1
_BURST_BYTES = 8 * DRAM_LANES
_CONFIRMATIONS = 3

# The pins that each command drives, beside the chip select.
_ACTIVATE = {"ras": 1}
_PRECHARGE = {"ras": 1, "we": 1}
_SET_MODE = {"ras": 1, "cas": 1, "we": 1}
_CALIBRATE = {"we": 1}
_WRITE = {"cas": 1, "we": 1, "write_data": 1}
_READ = {"cas": 1, "read_data": 1}


class _Eye(NamedTuple):
    """A run of read delays at which a lane reads right."""

    bitslip: int
    delays: list[int]

    @property
    def centre(self) -> int:
        return self.delays[(len(self.delays) - 1) // 2]


def start_dram(board: Board) -> str:
    """Also resets the chip. Says how each lane was set. Raises `BoardError` if the DRAM fails."""
    stop = BoardRegisters.RESET_CHIP.writes(1) + BoardRegisters.DRAM_READY.writes(0)
    board.write(relocate(BOARD_BLOCK, stop))
    _initialise(board)
    eyes = _Leveller(board).level()
    _write(board, Dram.CONTROL.writes(hardware=1))
    _test_wiring(board)
    board.write(relocate(BOARD_BLOCK, BoardRegisters.DRAM_READY.writes(1)))
    return "; ".join(
        f"lane {lane} reads at bit slip {eye.bitslip} and delay {eye.centre}, "
        f"of {eye.delays[0]} to {eye.delays[-1]}"
        for lane, eye in enumerate(eyes)
    )


def _write(board: Board, writes: list[RegisterWrite], *, wait_s: float = 0) -> None:
    board.write(relocate(DRAM_BLOCK, writes))
    if wait_s:
        board.clock.sleep(wait_s)


def _of_phase(phase: int, name: str) -> Register:
    return getattr(Dram, f"P{phase}_{name}")


def _aim(address: int, bank: int = 0, *, phase: int = 0) -> list[RegisterWrite]:
    return _of_phase(phase, "ADDRESS").writes(address) + _of_phase(phase, "BANK").writes(bank)


def _issue(pins: dict[str, int], *, phase: int = 0) -> list[RegisterWrite]:
    return _of_phase(phase, "COMMAND").writes(cs=1, **pins) + _of_phase(phase, "ISSUE").writes(1)


def _initialise(board: Board) -> None:
    modes = board.read(BOARD_BLOCK, *(getattr(BoardRegisters, f"DRAM_MR{n}") for n in range(4)))
    _write(board, Dram.CONTROL.writes(0), wait_s=_RESET_S)
    _write(board, Dram.CONTROL.writes(reset_n=1, odt=1), wait_s=_WAKE_S)
    writes = Dram.CONTROL.writes(reset_n=1, odt=1, cke=1)
    # A board may not wire the DRAM's reset, and a mode cannot be set while a bank is open.
    writes += _aim(_A10) + _issue(_PRECHARGE)
    for number in _MODE_ORDER:
        writes += _aim(modes[number], number) + _issue(_SET_MODE)
    _write(board, writes + _aim(_A10) + _issue(_CALIBRATE), wait_s=_CALIBRATION_S)


class _Leveller:
    """Tries every bit slip and read delay, on all lanes at once, with the DRAM's first burst."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._phases = unpack(DramPhases, *board.read(BOARD_BLOCK, BoardRegisters.DRAM_PHASES))
        self._patterns = random.Random(0)

    def level(self) -> list[_Eye]:
        """Leaves each lane in the middle of its widest eye."""
        _write(self._board, _aim(0, phase=0) + _aim(0, phase=1))
        scans = [self._scan(bitslip) for bitslip in range(BITSLIPS)]
        eyes = [self._widest_eye(lane, scans) for lane in range(DRAM_LANES)]
        for lane, eye in enumerate(eyes):
            _write(self._board, _on_lanes(1 << lane, _setting(eye.bitslip, eye.centre)))
        for _ in range(_CONFIRMATIONS):
            if not all(right := self._try([])):
                raise BoardError(
                    f"lane {right.index(False)} of the DRAM of {self._board.name} reads right at "
                    "times, but not reliably"
                )
        return eyes

    def _scan(self, bitslip: int) -> list[list[bool]]:
        """By delay and lane, whether it reads right."""
        changes = [_setting(bitslip, 0), *[Dram.DELAY_STEP.writes(1)] * (READ_DELAYS - 1)]
        return [self._try(_on_lanes(_ALL_LANES, change)) for change in changes]

    def _widest_eye(self, lane: int, scans: list[list[list[bool]]]) -> _Eye:
        eyes: list[_Eye] = []
        for bitslip, scan in enumerate(scans):
            runs = groupby(enumerate(scan), key=lambda trial: trial[1][lane])
            eyes += [_Eye(bitslip, [delay for delay, _ in run]) for right, run in runs if right]
        if not eyes:
            raise BoardError(
                f"lane {lane} of the DRAM of {self._board.name} reads right at no bit slip or delay"
            )
        return max(eyes, key=lambda eye: len(eye.delays))

    def _try(self, change: list[RegisterWrite]) -> list[bool]:
        """The pattern is new each time, so that what an earlier read left behind cannot pass."""
        pattern, half = self._patterns.randbytes(_BURST_BYTES), _BURST_BYTES // 2
        writes = [
            *change,
            *Dram.P0_WRITE_DATA.writes(int.from_bytes(pattern[:half], "little")),
            *Dram.P1_WRITE_DATA.writes(int.from_bytes(pattern[half:], "little")),
            *_issue(_ACTIVATE),
            *_issue(_WRITE, phase=self._phases["write"]),
            *Dram.BURSTS_CLEAR.writes(1),
            *_issue(_READ, phase=self._phases["read"]),
            *_issue(_PRECHARGE),
        ]
        self._board.post(relocate(DRAM_BLOCK, writes))
        *halves, seen = self._board.read(
            DRAM_BLOCK, Dram.P0_READ_DATA, Dram.P1_READ_DATA, Dram.BURSTS_SEEN
        )
        burst = b"".join(each.to_bytes(half, "little") for each in halves)
        return [
            bool(seen >> lane & 1) and burst[lane::DRAM_LANES] == pattern[lane::DRAM_LANES]
            for lane in range(DRAM_LANES)
        ]


def _setting(bitslip: int, delay: int) -> list[RegisterWrite]:
    return [
        *Dram.DELAY_RESET.writes(1),
        *Dram.DELAY_STEP.writes(1) * delay,
        *Dram.BITSLIP_RESET.writes(1),
        *Dram.BITSLIP_STEP.writes(1) * bitslip,
    ]


def _on_lanes(lanes: int, writes: list[RegisterWrite]) -> list[RegisterWrite]:
    """Choosing a lane pauses its strobe buffer, and all must leave a pause together."""
    together = [] if lanes == _ALL_LANES else Dram.LANES.writes(_ALL_LANES)
    return Dram.LANES.writes(lanes) + writes + together + Dram.LANES.writes(0)


def _test_wiring(board: Board) -> None:
    """Through the controller. A stuck or shorted address line makes two of these words one."""
    bits = range((WORD_BYTES - 1).bit_length(), ((board.memory_bytes() or 1) - 1).bit_length())
    patterns = random.Random(1)
    words = {address: patterns.randbytes(WORD_BYTES) for address in (0, *(1 << n for n in bits))}
    for address, word in words.items():
        board.store_aligned(address, word)
    for address, word in words.items():
        if (found := board.load_aligned(address, WORD_BYTES)) != word:
            raise BoardError(
                f"the DRAM of {board.name} gave {found.hex()} at {address:#x}, "
                f"where {word.hex()} was stored"
            )
