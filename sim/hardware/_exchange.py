"""What two ends of perftest's `ib_write_bw` tell each other over TCP, in version 6.06.

Each message has a fixed length. The client sends its own first, and the server then answers it.
"""

import re
import struct
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Protocol

from hccl_compiler._printable import quoted
from rtl.spec.nic_registers import MIN_MTU
from sim.errors import SimulationError

VERSION = "6.06"
"""That of Debian 12's perftest 4.5+0.17."""

_OLDEST_VERSION = 5.70
_VERSION_BYTES = 16
_PAGE_BYTES, _CACHE_LINE_BYTES = 4096, 64
_RECORD = re.compile(
    rb"\w{4}:\w{4}:(\w{6}):(\w{6}):(\w{8}):(\w{16}):((?:\w\w:){16})\w{8}:\0".replace(
        rb"\w", b"[0-9a-f]"
    )
)
_REPORT_FORMATS = (">Q", ">Q", ">d", ">d", ">d")
_PATIENCE_S = 60


class PerftestError(SimulationError):
    """The other end broke off, or is not one that the board can work with."""


class Connection(Protocol):
    """The part of a socket that the exchange uses."""

    def settimeout(self, seconds: float | None, /) -> None: ...

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...


class Endpoint(NamedTuple):
    """A QP, and the buffer that its peer may write."""

    ipv4: IPv4Address
    qpn: int
    psn: int
    """The first that it sends."""
    rkey: int
    address: int


class Report(NamedTuple):
    """The client's figures. Its bandwidths are in MiB/s, or in Gb/s under --report_gbits."""

    size: int = 0
    iterations: int = 0
    peak: float = 0
    average: float = 0
    million_messages_per_s: float = 0


class Exchange:
    def __init__(self, connection: Connection, *, is_client: bool) -> None:
        self._connection, self._is_client = connection, is_client

    def greet(self, mtu: int) -> tuple[str, int]:
        """Gives the other end's version, and the MTU that both can carry."""
        theirs = self._swap(VERSION.encode().ljust(_VERSION_BYTES, b"\0"))
        version = re.match(rb"[0-9]+\.[0-9]+(?=\0)", theirs)
        if version is None or float(version[0]) < _OLDEST_VERSION:
            greeting = theirs.partition(b"\0")[0].decode("latin-1")
            raise PerftestError(
                f"the other end greets with {quoted(greeting)}, "
                f"which is not perftest {_OLDEST_VERSION:.2f} or later"
            )
        self._swap(struct.pack(">i", _PAGE_BYTES))
        self._swap(struct.pack(">i", _CACHE_LINE_BYTES))
        code = self._swap(b"%d\0" % (mtu // MIN_MTU).bit_length())
        if not re.fullmatch(rb"[1-5]\0", code):
            raise PerftestError(f"the other end gave {code!r} for its MTU, which is not a code")
        return version[0].decode(), min(mtu, MIN_MTU << int(code[:1]) - 1)

    def meet(self, ours: Endpoint, *, patient: bool = False) -> Endpoint:
        """Both ends repeat this to keep in step. If `patient`, it waits for as long as it takes."""
        gid = IPv6Address(f"::ffff:{ours.ipv4}").packed.hex(":")
        fields = f"{ours.qpn:06x}:{ours.psn:06x}:{ours.rkey:08x}:{ours.address:016x}"
        record = f"0000:0000:{fields}:{gid}:00000000:\0"  # no LID, reads or shared receive queue
        return _parse_record(self._swap(record.encode(), patient=patient))

    def report(self, ours: Report) -> Report:
        fields = zip(_REPORT_FORMATS, ours, strict=True)
        return Report(*(struct.unpack(f, self._swap(struct.pack(f, n)))[0] for f, n in fields))

    def _swap(self, ours: bytes, *, patient: bool = False) -> bytes:
        connection, theirs = self._connection, b""
        try:
            connection.settimeout(None if patient else _PATIENCE_S)
            if self._is_client:
                connection.sendall(ours)
            while len(theirs) < len(ours):
                if not (data := connection.recv(len(ours) - len(theirs))):
                    raise PerftestError("the other end broke off; its own output should say why")
                theirs += data
            if not self._is_client:
                connection.sendall(ours)
        except OSError as error:
            raise PerftestError(f"the exchange with the other end failed: {error}") from None
        return theirs


def _parse_record(record: bytes) -> Endpoint:
    if not (fields := _RECORD.fullmatch(record)):
        raise PerftestError(
            "the other end sent no record of a RoCE QP; is it ib_write_bw, and without -R or -z?"
        )
    gid = IPv6Address(bytes.fromhex(fields[5].decode().replace(":", "")))
    if gid.ipv4_mapped is None:
        raise PerftestError(
            f"the other end uses the GID {gid}, but the board has only IPv4; "
            "give ib_write_bw the index of a RoCEv2 GID of an IPv4 address, with -x"
        )
    return Endpoint(gid.ipv4_mapped, *(int(field, 16) for field in fields.groups()[:4]))
