"""The host's end of a board's link. `rtl.spec._board` has the format of its packets."""

from binascii import crc_hqx
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from rtl.spec import _board as spec
from rtl.spec._board import CHIP_BASE, CRC_INITIAL, WINDOW_BYTES, LinkStatus, Operation, Request
from rtl.spec.layout import pack, size_in_bytes
from rtl.spec.registers import WORD_BYTES
from sim.hardware._board import BoardError, Clock
from sim.host.bus import BusError

MAX_WORDS = 256
"""Of one request, so that several fit in the board's window and the line never idles."""

_TRIES = 3
_TAGS = 256
_MOST_UNDER_WAY = _TAGS // 4  # so that a late reply to a request given up matches no newer one
_HEADER_BYTES, _CRC_BYTES = size_in_bytes(Request), 2
_END, _ESCAPE = bytes([spec.SLIP_END]), bytes([spec.SLIP_ESCAPE])
_ESCAPED_END = _ESCAPE + bytes([spec.SLIP_ESCAPED_END])
_ESCAPED_ESCAPE = _ESCAPE + bytes([spec.SLIP_ESCAPED_ESCAPE])


class Port(Protocol):
    """The part of pyserial's `Serial` that a link uses."""

    @property
    def timeout(self) -> float | None: ...

    @timeout.setter
    def timeout(self, seconds: float, /) -> None: ...

    @property
    def in_waiting(self) -> int: ...

    def read(self, size: int, /) -> bytes: ...

    def write(self, data: bytes, /) -> object: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class Transfer:
    """One request. `data` is the words that it stores, or becomes those that it has read."""

    operation: Operation
    address: int
    count: int
    data: bytes = b""
    tag: int = 0
    tries: int = 0

    @property
    def reply_bytes(self) -> int:
        return self.count * WORD_BYTES if self.operation is Operation.READ else 0

    @property
    def window_bytes(self) -> int:
        """Replies count too, because the host's own buffer for them is no larger."""
        return _HEADER_BYTES + max(len(self.data), self.reply_bytes)

    @property
    def is_repeatable(self) -> bool:
        """A write to a register may be a command, or have been overtaken by the next one."""
        return self.operation is Operation.READ or self.address < CHIP_BASE


class Link:
    """Keeps as many requests under way as the board has room for, and repeats those that are lost.

    A repeated request loses its place in the order, so `finish` before posting what depends on it.
    """

    def __init__(self, port: Port, *, name: str, clock: Clock, timeout_s: float) -> None:
        port.timeout = timeout_s
        self._port, self._name, self._clock, self._timeout_s = port, name, clock, timeout_s
        self._unsent, self._under_way = deque[Transfer](), deque[Transfer]()
        self._refused: list[Transfer] = []
        self._received = b""
        self._tag = 0

    def post(self, transfers: Iterable[Transfer]) -> None:
        with self._forgetting_on_failure():
            self._unsent += transfers
            self._send()

    def finish(self) -> None:
        """Waits for every reply. Raises `BusError` if a request was refused."""
        with self._forgetting_on_failure():
            while self._under_way:
                self._receive()
                self._send()
            if self._refused:
                raise BusError(f"{self._name} refused {_describe(self._refused[0])}")

    @contextmanager
    def _forgetting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for transfers in (self._unsent, self._under_way, self._refused):
                transfers.clear()
            if isinstance(error, OSError):
                raise BoardError(f"{self._name} has gone: {error}") from None
            raise

    def _send(self) -> None:
        unsent, under_way, packets = self._unsent, self._under_way, list[bytes]()
        room = WINDOW_BYTES - sum(transfer.window_bytes for transfer in under_way)
        while unsent and unsent[0].window_bytes <= room and len(under_way) < _MOST_UNDER_WAY:
            transfer = unsent.popleft()
            transfer.tag = self._tag = (self._tag + 1) % _TAGS
            transfer.tries += 1
            room -= transfer.window_bytes
            under_way.append(transfer)
            packets.append(_encode(transfer))
        if packets:  # the first END parts them from any noise
            self._port.write(_END + _END.join(packets) + _END)

    def _receive(self) -> None:
        """Returns once a request has been answered, or is known to be lost."""
        port, waiting = self._port, len(self._under_way)
        deadline = self._clock.monotonic() + self._timeout_s
        while len(self._under_way) == waiting:
            # A device that is no board may talk for ever. One more read follows the deadline, as
            # the host itself may have been held up.
            is_late = self._clock.monotonic() > deadline
            data = port.read(max(port.in_waiting, 1))
            *packets, self._received = (self._received + data).split(_END)
            for reply in filter(None, map(_decode, packets)):
                self._take(reply)
            if len(self._under_way) == waiting and (is_late or not data):
                self._lose(waiting)

    def _take(self, reply: bytes) -> None:
        tag, words, status = reply[0], reply[1:-1], reply[-1]
        for place, transfer in enumerate(self._under_way):
            if transfer.tag == tag and (status or len(words) == transfer.reply_bytes):
                self._lose(place)  # the board answers in order
                self._under_way.popleft()
                if status != LinkStatus.OKAY:
                    self._refused.append(transfer)
                elif transfer.operation is Operation.READ:
                    transfer.data = words
                return

    def _lose(self, count: int) -> None:
        """The oldest `count` requests will get no reply."""
        lost = [self._under_way.popleft() for _ in range(count)]
        for transfer in lost:
            if not transfer.is_repeatable:
                raise BoardError(
                    f"{self._name} did not answer {_describe(transfer)}, which cannot safely be "
                    "repeated; was the board reset, or is its cable loose?"
                )
            if transfer.tries == _TRIES:
                raise BoardError(
                    f"{self._name} does not answer; is the board on, and its bitstream loaded?"
                )
        self._unsent.extendleft(reversed(lost))


def _encode(transfer: Transfer) -> bytes:
    fields = {name: getattr(transfer, name) for name in ("tag", "operation", "count", "address")}
    packet = pack(Request, **fields).to_bytes(_HEADER_BYTES, "little") + transfer.data
    packet += crc_hqx(packet, CRC_INITIAL).to_bytes(_CRC_BYTES, "big")
    return packet.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_END, _ESCAPED_END)


def _decode(packet: bytes) -> bytes | None:
    """A reply without its CRC, unless it is damaged."""
    packet = packet.replace(_ESCAPED_END, _END).replace(_ESCAPED_ESCAPE, _ESCAPE)
    is_whole = len(packet) >= 2 + _CRC_BYTES and crc_hqx(packet, CRC_INITIAL) == 0
    return packet[:-_CRC_BYTES] if is_whole else None


def _describe(transfer: Transfer) -> str:
    verb = "read of" if transfer.operation is Operation.READ else "write to"
    if transfer.address < CHIP_BASE:
        return f"a {verb} memory at {transfer.address:#x}"
    return f"a {verb} register {transfer.address - CHIP_BASE:#x}"
