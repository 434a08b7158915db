"""Boards under Verilator, which a host reaches as it would real ones: by their serial ports."""

import ctypes
import math
import zlib
from collections.abc import Iterator
from typing import Self

from hccl_compiler.system import PRESETS
from rtl.board._top import RGMII_HZ
from sim.board._library import CYCLES_PER_BIT, library_for
from sim.board._sources import find_board
from sim.errors import SimulationError

_MAX_BOARDS = 2
_START_SECONDS = 0.5e-3  # until the PLL has locked and the resets have ended
_CYCLES_PER_CALL = 20_000  # so that Ctrl-C is noticed
_PPM_APART = 50  # as two oscillators may be
_PREAMBLE = b"\x55" * 7 + b"\xd5"
_SHORTEST_FRAME, _LONGEST_FRAME, _FCS_BYTES = 60, 16384, 4


class SimulatedBoards:
    """Two boards on one cable, or one whose cable leads to a peer outside the simulation.

    Time is simulated. It passes for all boards at once, in `sleep` and while a port is read.
    """

    def __init__(self, count: int = 1, *, board: str = "ecpix5", seed: int = 1) -> None:
        if not 1 <= count <= _MAX_BOARDS:
            raise SimulationError(f"1 or {_MAX_BOARDS} boards can be simulated, not {count}")
        self._description = find_board(board)
        self.system = PRESETS[self._description.name]
        self._library = library_for(self._description.name)
        self._handle = self._library.bench_create(count > 1)
        self._cycles = 0
        self._boards = []
        for index in range(count):
            clock_hz = self.system.chip.clock_hz * (1 - index * _PPM_APART / 1e6)
            own_seed = seed * _MAX_BOARDS + index
            handle = self._library.bench_add(self._handle, clock_hz, CYCLES_PER_BIT, own_seed)
            self._boards.append(SimulatedBoard(self, handle))
        self.sleep(_START_SECONDS)

    def __len__(self) -> int:
        return len(self._boards)

    def __getitem__(self, index: int) -> "SimulatedBoard":
        return self._boards[index]

    def __iter__(self) -> Iterator["SimulatedBoard"]:
        return iter(self._boards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._library.bench_destroy(self._handle)
        self._handle = None

    def monotonic(self) -> float:
        return self._cycles / RGMII_HZ

    def sleep(self, seconds: float) -> None:
        self._run(seconds, None, 0)

    def spoil_frames(self, probability: float) -> None:
        """From now on, a frame on a cable has this chance that one of its bits is flipped."""
        for board in self._boards:
            board._call("spoil", probability)

    def _open_library(self) -> ctypes.CDLL:
        if self._handle is None:
            raise SimulationError("the simulated boards have been closed")
        return self._library

    def _run(self, seconds: float, watched: int | None, wanted: int) -> None:
        library, end = self._open_library(), self._cycles + math.ceil(seconds * RGMII_HZ)
        while (cycles := min(end - self._cycles, _CYCLES_PER_CALL)) > 0:
            done = library.bench_run(self._handle, cycles, watched, wanted)
            if done < 0:
                raise SimulationError(library.bench_error(self._handle).decode())
            self._cycles += done
            if done < cycles:
                return


class SimulatedBoard:
    def __init__(self, bench: SimulatedBoards, handle: int) -> None:
        self._bench, self._handle = bench, handle
        self.serial = _Serial(self)

    def reset(self) -> None:
        """Loads the bitstream again, and waits for it to start. The DRAM's contents are lost."""
        self._call("load")
        self._bench.sleep(_START_SECONDS)

    @property
    def lit_leds(self) -> set[str]:
        lit = self._call("leds")
        return {name for name, pin in self._bench._description.leds.items() if lit >> pin & 1}

    @property
    def spoilt_frames(self) -> int:
        """How many of the frames that it sent were spoilt on the cable."""
        return self._call("spoilt")

    def write_dram(self, address: int, data: bytes) -> None:
        """Goes straight to the model of the DRAM chip, in no time."""
        self._copy(address, bytes(data), stores=True)

    def read_dram(self, address: int, length: int) -> bytes:
        buffer = ctypes.create_string_buffer(length)
        self._copy(address, buffer, stores=False)
        return buffer.raw

    def send_frame(self, frame: bytes) -> None:
        """The outside peer sends a frame, which gets its padding and FCS here."""
        if len(self._bench) > 1:
            raise SimulationError("two boards are cabled to each other, and have no outside peer")
        frame = frame.ljust(_SHORTEST_FRAME, b"\0")
        wire = _PREAMBLE + frame + _fcs(frame)
        self._call("send", wire, len(wire))

    def take_frames(self) -> list[bytes]:
        """What the outside peer has received. As a NIC does, it checks and removes the FCS."""
        frames, buffer = [], ctypes.create_string_buffer(_LONGEST_FRAME)
        while length := self._call("take", buffer, len(buffer)):
            wire = buffer.raw[:length]
            frame = wire[len(_PREAMBLE) : -_FCS_BYTES]
            if wire == _PREAMBLE + frame + _fcs(frame):
                frames.append(frame)
        return frames

    def _copy(self, address: int, buffer: bytes | ctypes.Array, *, stores: bool) -> None:
        if not self._call("copy", address, buffer, len(buffer), stores):
            raise SimulationError(f"the DRAM has no {len(buffer):,} bytes at {address:#x}")

    def _call(self, function: str, *arguments: object) -> int:
        return getattr(self._bench._open_library(), f"board_{function}")(self._handle, *arguments)


class _Serial:
    """As much of pySerial's port as a driver needs. `timeout` is in simulated seconds."""

    def __init__(self, board: SimulatedBoard) -> None:
        self._board = board
        self.timeout = 0.01

    @property
    def in_waiting(self) -> int:
        return self._board._call("waiting")

    def write(self, data: bytes) -> int:
        self._board._call("write", bytes(data), len(data))
        return len(data)

    def read(self, size: int = 1) -> bytes:
        board = self._board
        board._bench._run(self.timeout, board._handle, size)
        buffer = ctypes.create_string_buffer(min(size, self.in_waiting))
        board._call("read", buffer, len(buffer))
        return buffer.raw

    def close(self) -> None:
        """The board runs on, as a real one does."""


def _fcs(frame: bytes) -> bytes:
    return zlib.crc32(frame).to_bytes(_FCS_BYTES, "little")
