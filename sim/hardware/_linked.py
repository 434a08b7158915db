"""A board that the host reaches over its serial link, as `make board` builds it."""

import errno
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

import serial
from serial.tools import list_ports

from hccl_compiler._printable import printable
from hccl_compiler.errors import HcclError
from rtl.spec._board import (
    BAUD,
    BOARD_IDENTITY,
    CHIP_BASE,
    BoardRegisters,
    EthernetStatus,
    Operation,
)
from rtl.spec.layout import unpack
from rtl.spec.registers import WORD_BYTES, RegisterWrite
from sim.hardware._board import Board, BoardError, Clock
from sim.hardware._dram import BOARD_BLOCK, start_dram
from sim.hardware._link import MAX_WORDS, Link, Port, Transfer

_USB_BRIDGES = {(0x0403, 0x6010), (0x0403, 0x6011)}
"""By vendor and product: FTDI's FT2232H and FT4232H, of which an ECPIX-5 has one."""
_OBSTACLES = {
    errno.EAGAIN: "another program has it open",
    errno.EACCES: "permission denied; on Debian, join the group dialout",
}
_CHUNK_BYTES = MAX_WORDS * WORD_BYTES
_SPEEDS = ("10 Mb/s", "100 Mb/s", "1 Gb/s", "an unknown speed")
_NEGOTIATION_TIMEOUTS = 10  # a gigabit PHY takes a few seconds
_COUNTERS = (BoardRegisters.BAD_FRAMES, BoardRegisters.OVERFLOWS, BoardRegisters.LOST_REQUESTS)


class LinkedBoard(Board):
    """`port` is open already. A request that has had no reply for `timeout_s` is lost."""

    def __init__(
        self, port: Port, *, name: str = "the board", clock: Clock = time, timeout_s: float = 0.5
    ) -> None:
        super().__init__(name, clock)
        self._port, self._timeout_s = port, timeout_s
        self._link = Link(port, name=name, clock=clock, timeout_s=timeout_s)

    @classmethod
    def open(cls, device: str) -> Self:
        """The board on a serial device, which no other process can then open."""
        name = printable(device)
        try:
            port = serial.Serial(device, BAUD, write_timeout=5, exclusive=True)
        except (OSError, ValueError) as error:
            code = getattr(error, "errno", None)
            reason = _OBSTACLES.get(code, os.strerror(code)) if code else error
            raise HcclError(f"cannot use {name} as a board's link: {reason}") from None
        board = cls(port, name=name)
        try:
            board._require_identity()
        except BaseException:
            board.close()
            raise
        return board

    def close(self) -> None:
        self._port.close()

    def read_words(self, addresses: Sequence[int]) -> list[int]:
        reads = [
            Transfer(Operation.READ, CHIP_BASE + addresses[run.start], len(run))
            for run in _runs(addresses)
        ]
        return list(struct.unpack(f"<{len(addresses)}I", self._exchange(reads)))

    def post(self, writes: Sequence[RegisterWrite]) -> None:
        addresses, words = [address for address, _ in writes], [word for _, word in writes]
        self._link.post(
            Transfer(
                Operation.WRITE,
                CHIP_BASE + addresses[run.start],
                len(run),
                struct.pack(f"<{len(run)}I", *words[run.start : run.stop]),
            )
            for run in _runs(addresses)
        )

    def flush(self) -> None:
        self._link.finish()

    def store_aligned(self, address: int, data: bytes) -> None:
        self._require_memory(address, len(data))
        self._link.post(
            _store(address + at, data[at : at + _CHUNK_BYTES])
            for at in range(0, len(data), _CHUNK_BYTES)
        )
        self._link.finish()

    def load_aligned(self, address: int, length: int) -> bytes:
        self._require_memory(address, length)
        return self._exchange(
            [
                Transfer(Operation.READ, address + at, min(length - at, _CHUNK_BYTES) // WORD_BYTES)
                for at in range(0, length, _CHUNK_BYTES)
            ]
        )

    def start_memory(self, *, afresh: bool = False) -> str | None:
        self._require_identity()
        [is_ready] = self.read(BOARD_BLOCK, BoardRegisters.DRAM_READY)
        return start_dram(self) if afresh or not is_ready else None

    def memory_bytes(self) -> int:
        return self.read(BOARD_BLOCK, BoardRegisters.MEMORY_BYTES)[0]

    def ethernet_fault(self, *, patient: bool = False) -> str | None:
        deadline = self.clock.monotonic() + patient * _NEGOTIATION_TIMEOUTS * self._timeout_s
        while not (link := self._ethernet())["up"]:
            if self.clock.monotonic() >= deadline:
                return f"the Ethernet link of {self.name} is down"
            self.clock.sleep(self._timeout_s / 10)
        speed, duplex = _SPEEDS[link["speed"]], "full" if link["full_duplex"] else "half"
        if (speed, duplex) == ("1 Gb/s", "full"):
            return None
        return (
            f"the Ethernet link of {self.name} runs at {speed} and {duplex} duplex, "
            "but only 1 Gb/s at full duplex works"
        )

    def read_counters(self) -> dict[str, int]:
        names = (counter.name.lower() for counter in _COUNTERS)
        return dict(zip(names, self.read(BOARD_BLOCK, *_COUNTERS), strict=True))

    def _ethernet(self) -> dict[str, int]:
        return unpack(EthernetStatus, *self.read(BOARD_BLOCK, BoardRegisters.ETHERNET))

    def _exchange(self, reads: list[Transfer]) -> bytes:
        self._link.post(reads)
        self._link.finish()
        return b"".join(read.data for read in reads)

    def _require_identity(self) -> None:
        [identity] = self.read(BOARD_BLOCK, BoardRegisters.IDENTITY)
        if identity != BOARD_IDENTITY:
            raise BoardError(
                f"{self.name} has the identity {identity:#x}, not {BOARD_IDENTITY:#x}; "
                "build its bitstream again with `make board`"
            )

    def _require_memory(self, address: int, length: int) -> None:
        """The link has registers at higher addresses, which a stray write must not reach."""
        if not 0 <= address <= CHIP_BASE - length:
            raise HcclError(f"{self.name} has no memory for {length:,} bytes at {address:#x}")


def _runs(addresses: Sequence[int]) -> Iterator[range]:
    """The indices of each run of consecutive words, which one request can cover."""
    start = 0
    for stop in range(1, len(addresses) + 1):
        is_over = stop == len(addresses) or addresses[stop] != addresses[stop - 1] + WORD_BYTES
        if is_over or stop - start == MAX_WORDS:
            yield range(start, stop)
            start = stop


def _store(address: int, data: bytes) -> Transfer:
    count, first = len(data) // WORD_BYTES, data[:WORD_BYTES]
    if data == first * count:
        return Transfer(Operation.FILL, address, count, first)
    return Transfer(Operation.WRITE, address, count, data)


def find_boards() -> tuple[list[str], list[str]]:
    """The serial devices on which a board answers, and why each other likely one was passed over.

    Only devices with the USB bridge of a known board are asked, so no other gets stray bytes.
    """
    found, reasons = list[str](), list[str]()
    for channels in _bridges():
        silences: list[str] = []
        for device in channels:
            try:
                LinkedBoard.open(device).close()
            except (HcclError, BoardError) as error:
                silences.append(str(error))
            else:
                found.append(device)
                break
        else:
            reasons += silences
    return found, reasons


def _bridges() -> list[list[str]]:
    """The devices of each USB bridge. A board's link is one of them, and its JTAG another."""
    channels = defaultdict[str, list[str]](list)
    for port in sorted(list_ports.comports()):
        if (port.vid, port.pid) in _USB_BRIDGES:
            # A location such as 1-2.3:1.0 names the channel after its colon.
            bridge = port.location.partition(":")[0] if port.location else port.device
            channels[bridge].append(port.device)
    return list(channels.values())
