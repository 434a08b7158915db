"""A board as one end of perftest's `ib_write_bw`. Its host does the talking over TCP."""

import math
from dataclasses import asdict, dataclass
from ipaddress import IPv4Address
from typing import Any, Self

from hccl_compiler._addresses import parse_mac
from hccl_compiler._printable import quoted
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import ECPIX5, System
from rtl.spec.nic_registers import NicRegisters, QpState
from rtl.spec.registers import RegisterWrite, nic_base, relocate
from rtl.spec.work import Status
from rtl.spec.wqe import Opcode
from sim.fabric.addresses import _AddressBook, _mac_number
from sim.hardware._board import Board
from sim.hardware._chip import Counters
from sim.hardware._cluster import BoardCluster
from sim.hardware._driver import BoardDriver
from sim.hardware._exchange import VERSION, Connection, Endpoint, Exchange, PerftestError, Report
from sim.host import nic, setup
from sim.host.bus import Block
from sim.host.diagnosis import DeviceFault

MAX_SIZE = 8 << 20
"""The largest that `ib_write_bw -a` sends."""
MAX_ITERATIONS = 100_000

_LINUX_TIMEOUT_CODE = 14  # 67 ms, which is perftest's own default: Linux answers from software
_DEPTH = 128  # WRITEs in flight, as in perftest
_BOARD, _PEER, _NIC, _QP = 0, 1, 0, 0
_MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class PerftestResult:
    engine: str
    sender: str
    """Either "board" or "peer". The time is the sender's own."""
    peer: str
    mtu: int
    size: int
    iterations: int
    gbit_per_s: float | None
    counters: dict[str, int]
    warnings: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        ends = [f"the {self.engine}", self.peer][:: 1 if self.sender == "board" else -1]
        rows = [
            ("direction", f"from {ends[0]} to {ends[1]}, with an MTU of {self.mtu:,}"),
            ("messages", f"{self.iterations:,} WRITEs of {self.size:,} bytes"),
        ]
        if self.gbit_per_s is not None:
            rates = f"{self.gbit_per_s:.3f} Gb/s, or {self.gbit_per_s * 1e9 / 8 / _MIB:.2f} MiB/s"
            rows.append(("bandwidth", f"{rates}, as the {self.sender} timed it"))
        if again := self.counters["nic.retransmits"] + self.counters["nic.rx_duplicates"]:
            rows.append(("retransmits", f"{again:,} packets"))
        rows += [("warning", warning) for warning in self.warnings]
        return "\n".join(f"{name:<15}{text}" for name, text in rows)


class _PeerDriver(BoardDriver):
    """Connects the board's one QP as the exchange has settled it, once it has."""

    settings: dict[str, Any] | None = None

    def _connection_writes(self, program: Program, rank: int) -> list[RegisterWrite]:
        writes = nic.connect_qp(_QP, **self.settings) if self.settings else []
        return relocate(nic_base(_NIC), writes)

    def _require_cabling(self) -> None:
        """Rank 1 only stands for the peer, so the board may have the addresses of that rank."""

    def poison(self, program: Program) -> None:
        """perftest checks no data."""


class Perftest:
    """Use it in a `with` block, within which the board answers ARP. Call `send` or `receive` once.

    The board has the addresses of the system's rank 0. The peer's MAC address is `peer_mac`, or
    that of the board's gateway or of rank 1, or else the one in the peer's ARP request.
    """

    def __init__(
        self,
        board: Board,
        system: System = ECPIX5,
        *,
        peer_mac: str | None = None,
        generation: int | None = None,
    ) -> None:
        try:
            self._mac = None if peer_mac is None else parse_mac("the peer's MAC address", peer_mac)
        except ValueError as error:
            raise HcclError(str(error)) from None
        self._board, self._system, self._book = board, system, _AddressBook(system)
        self._cluster = BoardCluster(system, 2, {_BOARD: board})
        self._driver = _PeerDriver(self._cluster, generation=generation)
        self._warnings: list[str] = []
        self._idle = self._program()
        [region] = self._idle.regions
        self._ours = Endpoint(
            ipv4=self._book.ipv4(_BOARD, _NIC),
            qpn=nic.DEFAULT_QPN_BASE + _QP,
            psn=setup._first_psn(self._driver._chips.generation),
            rkey=region.rkey,
            address=region.address,
        )

    def __enter__(self) -> Self:
        self._cluster.run(self._driver.load(self._idle))
        if fault := self._board.ethernet_fault():
            self._warnings.append(f"At the start, {fault}.")
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.run(self._driver.close())

    def send(self, connection: Connection, size: int, iterations: int) -> PerftestResult:
        """As the client, whose server must have been given a `size` at least as large."""
        require_limits(size, iterations)
        exchange = Exchange(connection, is_client=True)
        peer, mtu = self._introduce(exchange)
        counters = self._connect(exchange, self._program(peer, size, iterations))
        try:
            self._cluster.run(self._driver.launch())
        except DeviceFault as fault:
            if fault.faults and fault.faults[_BOARD].status is Status.REMOTE_ACCESS_ERROR:
                fault.add_note(f"was ib_write_bw given -s {size}, or more?")
            raise
        seconds = self._cluster.run_cycles[_BOARD] / self._system.chip.clock_hz
        rate = size * iterations / seconds / _MIB
        # The board times no single message, and perftest too gives 0 for a peak that it lacks.
        report = Report(size, iterations, 0, rate, iterations / seconds / 1e6)
        self._part(exchange, report)
        return self._result("board", peer, mtu, report, counters.gained())

    def receive(self, connection: Connection) -> PerftestResult:
        """As the server. The client chooses the size and the number of messages."""
        exchange = Exchange(connection, is_client=False)
        peer, mtu = self._introduce(exchange)
        counters = self._connect(exchange, self._idle)
        try:
            report = self._part(exchange, Report())
        except PerftestError as error:
            qp = self._cluster.run(
                nic.read_qp(Block(self._cluster.bus(_BOARD), nic_base(_NIC)), _QP)
            )
            if qp.state is QpState.ERROR:
                error.add_note(f"the board's QP failed with {qp.cause.name}")
            raise
        with self._cluster.unless_reset():
            gained = counters.gained()
        stored, claimed = gained["nic.rx_payload_bytes"], report.size * report.iterations
        if stored < claimed:
            raise PerftestError(
                f"the peer reports {claimed:,} bytes, but the board has stored only {stored:,}"
            )
        if stored > claimed:
            self._warnings.append(
                f"The board stored {stored:,} bytes, and the peer reports {claimed:,} of them. "
                "It leaves out any warm-up, and all sizes but the last."
            )
        return self._result("peer", peer, mtu, report, gained)

    def _introduce(self, exchange: Exchange) -> tuple[Endpoint, int]:
        version, mtu = exchange.greet(self._system.mtu)
        if version != VERSION:
            self._warnings.append(f"The peer is perftest {version}; only {VERSION} was tested.")
        peer = exchange.meet(self._ours)
        if peer.ipv4 == self._ours.ipv4:
            raise PerftestError(f"the board and its peer both have the address {peer.ipv4}")
        # Between these two, Linux connects its QP, for which it asks for the board's MAC address.
        if exchange.meet(self._ours).qpn != peer.qpn:
            raise PerftestError("the peer has several QPs; run ib_write_bw without -q")
        timer_is_set = self._system.network.ack_timeout_us is not None
        self._driver.settings = {
            "peer_mac": self._mac_of(peer.ipv4),
            "peer_ipv4": int(peer.ipv4),
            "peer_qpn": peer.qpn,
            "send_psn": self._ours.psn,
            "receive_psn": peer.psn,
            "mtu": mtu,
            "timeout": setup._timeout_code(self._system, 2)
            if timer_is_set
            else _LINUX_TIMEOUT_CODE,
            "retries": setup.RETRIES,
        }
        return peer, mtu

    def _connect(self, exchange: Exchange, program: Program) -> Counters:
        self._cluster.run(self._driver.load(program))
        counters = Counters(self._board, self._system)
        exchange.meet(self._ours)
        return counters

    def _part(self, exchange: Exchange, ours: Report) -> Report:
        """perftest's last word, "done", is read by neither of its ends."""
        exchange.meet(self._ours, patient=True)
        theirs = exchange.report(ours)
        exchange.meet(self._ours)
        return theirs

    def _mac_of(self, peer: IPv4Address) -> int:
        if self._mac is not None:
            return _mac_number(self._mac)
        if gateway := self._book.gateway_to(_BOARD, _NIC, peer):
            return gateway
        if self._book._row(_PEER, _NIC).mac and self._book.ipv4(_PEER, _NIC) == peer:
            return self._book.mac(_PEER, _NIC)
        mac, asker = self._board.read(
            nic_base(_NIC), NicRegisters.ARP_SENDER_MAC, NicRegisters.ARP_SENDER_IPV4
        )
        if asker != int(peer):
            raise PerftestError(
                f"the board cannot ask for the MAC address of {peer}, and its last ARP request "
                "was not from there; give that address with --peer-mac"
            )
        return mac

    def _program(self, peer: Endpoint | None = None, size: int = 0, iterations: int = 0) -> Program:
        """Its rank 1 stands for the peer. Without one, the board only offers a buffer."""
        builder = ProgramBuilder(self._system, 2)
        builder.region(builder.buffer("target", MAX_SIZE))
        builder.connect(_BOARD, _PEER, nic=_NIC)
        if peer is not None:
            source = builder.buffer("source", size, initial=b"")
            wqes = builder.subgraph(_BOARD, window=min(_DEPTH, self._system.chip.engine_credits))
            remote = {"nic": _NIC, "qp": _QP, "target": peer.address, "rkey": peer.rkey}
            for _ in range(iterations):
                wqes.add(Opcode.WRITE, source=source.address, length=size, **remote)
        return builder.build()

    def _result(
        self, sender: str, peer: Endpoint, mtu: int, report: Report, counters: dict[str, int]
    ) -> PerftestResult:
        # The rate of messages has one unit, whatever the peer's options.
        rate = report.million_messages_per_s * report.size * 8 / 1000
        if not (is_timed := math.isfinite(rate) and rate > 0):
            self._warnings.append("The peer could not time its messages.")
        return PerftestResult(
            engine=self._cluster.engine,
            sender=sender,
            peer=str(peer.ipv4),
            mtu=mtu,
            size=report.size,
            iterations=report.iterations,
            gbit_per_s=rate if is_timed else None,
            counters=dict(sorted(counters.items())),
            warnings=tuple(self._warnings),
        )


def require_limits(size: int, iterations: int) -> None:
    for name, value, most in (("size", size, MAX_SIZE), ("iterations", iterations, MAX_ITERATIONS)):
        if not 1 <= value <= most:
            raise HcclError(f"perftest's {name} must be from 1 to {most:,}, not {quoted(value)}")
