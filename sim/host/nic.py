"""The driver of one NIC. Set-up is a list of writes at the block's offsets, and needs no polling.

A MAC address is a number or text such as "02:00:00:00:00:01"; an IPv4 address likewise.
"""

import math
import re
from dataclasses import dataclass
from ipaddress import IPv4Address

from rtl.spec.config import NicConfig
from rtl.spec.layout import unpack
from rtl.spec.nic_registers import (
    COUNTERS,
    ENDLESS_RNR_RETRIES,
    MIN_MTU,
    QUANTUM_FRACTION_BITS,
    NicRegisters,
    QpCommand,
    QpState,
    QpStatus,
)
from rtl.spec.registers import Register, RegisterWrite
from rtl.spec.wire import ACK_BYTES, FRAMING_BYTES, MAX_PACKET_OVERHEAD_BYTES, PAYLOAD_ALIGNMENT
from rtl.spec.work import Status
from sim.host.bus import Block

DEFAULT_QPN_BASE = 0x100
"""The wire's number for QP 0. InfiniBand keeps numbers 0 and 1 for management."""

_MTU_CODES = {None: 0} | {MIN_MTU << shift: shift + 1 for shift in range(5)}
_QUANTUM_BITS = 512
_PFC_REACTION_CYCLES = 32  # from the buffer's level to the port, and from the port to the buffer


def configure_port(
    config: NicConfig,
    *,
    clock_hz: int,
    mac: int | str,
    ipv4: int | str,
    qpn_base: int = DEFAULT_QPN_BASE,
    link_gbit_per_s: float = 800,
    pause_round_trip_ns: float | None = 1000,
    priority: int = 3,
    dscp: int = 26,
    fifo_bytes: int = 0,
) -> list[RegisterWrite]:
    """Gives the port its addresses, and sets up PFC.

    `pause_round_trip_ns` is the way to the device that obeys our pauses and back. With a switch
    halfway between two NICs, that is their one-way latency. None turns PFC off. The switch must
    map `dscp` to `priority`. `fifo_bytes` is what FIFOs on the way still deliver after a pause.
    Raises ValueError if the receive buffer cannot be lossless.
    """
    if not 2 <= qpn_base <= (1 << 24) - config.qps:
        raise ValueError(f"qpn_base must be from 2 to {(1 << 24) - config.qps}, not {qpn_base}")
    if not 0 <= dscp < 64:
        raise ValueError(f"dscp must be from 0 to 63, not {dscp}")
    writes = [
        *NicRegisters.MAC.writes(_mac_number(mac)),
        *NicRegisters.IPV4.writes(int(IPv4Address(ipv4))),
        *NicRegisters.QPN_BASE.writes(qpn_base),
        *NicRegisters.TRAFFIC_CLASS.writes(dscp << 2),
    ]
    if pause_round_trip_ns is None:
        return writes + NicRegisters.PFC_CONTROL.writes(0)
    if link_gbit_per_s <= 0 or pause_round_trip_ns < 0:
        raise ValueError("link_gbit_per_s must be positive, and pause_round_trip_ns not negative")

    # Whatever the link's rate, the port moves at most a beat a cycle.
    bytes_per_cycle = min(link_gbit_per_s * 1e9 / 8 / clock_hz, config.width)
    round_trip_cycles = pause_round_trip_ns * clock_hz / 1e9 + fifo_bytes / bytes_per_cycle
    xoff = _pause_threshold(config, bytes_per_cycle, round_trip_cycles)
    quantum_cycles = max(_QUANTUM_BITS * clock_hz / (link_gbit_per_s * 1e9), 1)
    return [
        *writes,
        *NicRegisters.PFC_XOFF.writes(xoff),
        *NicRegisters.PFC_XON.writes(xoff - config.mtu // 2),
        *NicRegisters.PFC_QUANTUM.writes(math.ceil(quantum_cycles * (1 << QUANTUM_FRACTION_BITS))),
        *NicRegisters.PFC_CONTROL.writes(priority=priority, obey=1, send=1),
    ]


def _pause_threshold(config: NicConfig, bytes_per_cycle: float, round_trip_cycles: float) -> int:
    """The fullest that the buffer may get, and still hold all that arrives before a pause acts."""
    frame = config.mtu + MAX_PACKET_OVERHEAD_BYTES
    # Each end first finishes the frame that it has begun.
    arriving = (round_trip_cycles + _PFC_REACTION_CYCLES) * bytes_per_cycle + 2 * frame
    # A frame takes whole beats of the buffer, so one that just spills into another costs most.
    expansion = max(
        math.ceil(size / config.width) * config.width / (size + FRAMING_BYTES)
        for size in range(ACK_BYTES - FRAMING_BYTES, 256, PAYLOAD_ALIGNMENT)
    )
    headroom = math.ceil(arriving * max(expansion, 1))
    least = 2 * frame  # a packet leaves the buffer only once all of it has arrived
    if config.rx_buffer_bytes < headroom + least:
        raise ValueError(
            f"PFC on this link needs nic.rx_buffer_bytes of at least {headroom + least}, "
            f"not {config.rx_buffer_bytes}"
        )
    return config.rx_buffer_bytes - headroom


def register_region(rkey: int, address: int, length: int) -> list[RegisterWrite]:
    """Lets peers that know `rkey` write these bytes. A length of 0 withdraws the key.

    The region replaces the one in slot `rkey % config.regions`.
    """
    if address < 0 or length < 0 or address + length >= 1 << 64:
        raise ValueError(f"a region of {length} bytes at {address:#x} is outside memory")
    return [
        *NicRegisters.REGION_START.writes(address),
        *NicRegisters.REGION_END.writes(address + length),
        *NicRegisters.REGION_KEY.writes(rkey),
    ]


def connect_qp(
    qp: int,
    *,
    peer_mac: int | str,
    peer_ipv4: int | str,
    peer_qpn: int,
    send_psn: int = 0,
    receive_psn: int = 0,
    mtu: int | None = None,
    timeout: int = 3,
    retries: int = 7,
    rnr_retries: int = ENDLESS_RNR_RETRIES,
    rnr_timer: int = 1,
    report_write_imm: bool = False,
) -> list[RegisterWrite]:
    """Takes a QP from any state to READY, and flushes what it held.

    `peer_qpn` is the wire's number: the peer's `qpn_base` plus its QP. `mtu` is in bytes, and
    defaults to the NIC's largest. The rest are verbs codes: the ACK timeout is
    4.096 us << `timeout` (0 for none), and `rnr_timer` 1 asks the peer to wait 10 us. While
    packets of an earlier connection may still be in the network, choose PSNs far from theirs.

    With `report_write_imm`, a RECV that a WRITE with immediate takes completes with the verb
    RECV_WRITE_IMM, which tells it from one whose buffer a SEND with immediate has filled.
    """
    if mtu not in _MTU_CODES:
        raise ValueError(f"mtu must be a power of two from 256 to 4096, not {mtu}")
    return [
        *NicRegisters.QP_PEER_MAC.writes(_mac_number(peer_mac)),
        *NicRegisters.QP_PEER_IPV4.writes(int(IPv4Address(peer_ipv4))),
        *NicRegisters.QP_PEER_QPN.writes(peer_qpn),
        *NicRegisters.QP_SEND_PSN.writes(send_psn),
        *NicRegisters.QP_RECEIVE_PSN.writes(receive_psn),
        *NicRegisters.QP_POLICY.writes(
            mtu=_MTU_CODES[mtu],
            timeout=timeout,
            retries=retries,
            rnr_retries=rnr_retries,
            rnr_timer=rnr_timer,
            report_write_imm=report_write_imm,
        ),
        *_command(qp, QpCommand.CONNECT),
    ]


def fail_qp(qp: int) -> list[RegisterWrite]:
    """Puts a QP in ERROR. By the last write's response, all its requests have been flushed."""
    return _command(qp, QpCommand.FAIL)


def reset_qp(qp: int) -> list[RegisterWrite]:
    """Flushes a QP's requests, and leaves it as it was at power-on."""
    return _command(qp, QpCommand.RESET)


def _command(qp: int, command: QpCommand) -> list[RegisterWrite]:
    return NicRegisters.QP_INDEX.writes(qp) + NicRegisters.QP_COMMAND.writes(command)


def _mac_number(mac: int | str) -> int:
    if isinstance(mac, int):
        return mac
    if not re.fullmatch(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}", mac, re.IGNORECASE):
        raise ValueError(f"{mac!r} is not a MAC address such as 02:00:00:00:00:01")
    return int(re.sub("[:-]", "", mac), 16)


async def read_counters(block: Block) -> dict[str, int]:
    """Every counter, by its register's name in lower case. The NIC may be running."""
    return {counter.name.lower(): await _read_running(block, counter) for counter in COUNTERS}


async def _read_running(block: Block, counter: Register) -> int:
    value = await block.read(counter)
    # The low word is read first, so a carry can tear the value only if that was about to wrap.
    if counter.width > 32 and value >> 31 & 1:
        again = await block.read(counter)
        return value if again >> 31 & 1 else again
    return value


@dataclass(frozen=True, kw_only=True)
class QpReport:
    state: QpState
    cause: Status
    """Why the QP is in ERROR; FLUSHED if the host put it there."""
    unacked_psn: int
    next_psn: int
    expected_psn: int
    sends: int
    """Outstanding SENDs and WRITEs."""
    receives: int


async def read_qp(block: Block, qp: int) -> QpReport:
    """What a QP is doing. This answers even while memory, link or completions are stalled."""
    qps = await block.read(NicRegisters.QPS)
    if not 0 <= qp < qps:
        raise ValueError(f"qp must be from 0 to {qps - 1}, not {qp}")
    await block.apply(NicRegisters.QP_INDEX.writes(qp))
    status = unpack(QpStatus, await block.read(NicRegisters.QP_STATUS))
    return QpReport(
        state=QpState(status["state"]),
        cause=Status(status["cause"]),
        unacked_psn=await block.read(NicRegisters.QP_UNACKED_PSN),
        next_psn=await block.read(NicRegisters.QP_NEXT_PSN),
        expected_psn=await block.read(NicRegisters.QP_EXPECTED_PSN),
        sends=await block.read(NicRegisters.QP_SENDS),
        receives=await block.read(NicRegisters.QP_RECEIVES),
    )
