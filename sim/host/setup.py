"""The register writes that ready one chip for a program. Any host can replay them."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import System
from rtl.spec._board import fifo_pause_bytes
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import BLOCK_BYTES, RegisterWrite, nic_base, relocate
from rtl.spec.wqe import FLAG_BYTES, Mode, Opcode, ReduceOp
from sim.fabric import _buffers_at_uplinks, _narrowest_gbit_per_s, link_bytes_per_cycle
from sim.fabric.addresses import _AddressBook
from sim.host import nic as nic_driver
from sim.host._tasks import most_task_cycles

RETRIES = 7
_TIMEOUT_UNIT_NS = 4096
_TIMEOUT_CODES = range(3, 32)  # from 33 us
_WATCHDOG_LIMIT = (1 << 32) - 1
_GENERATIONS = 1 << 24
"""As many as there are PSNs: each generation starts at a PSN of its own."""
# _GENERATIONS over the golden ratio, which puts nearby generations far apart. Being odd, it repeats
# no PSN.
_PSN_STRIDE = 0x9E_3779


def _drain_gb_per_s(system: System) -> float:
    """How fast a NIC can count on taking data, while all others and the NMCs use memory too."""
    tiers = (system.memory.sram, system.memory.hbm)
    memory = min(tier.gb_per_s / (2 if tier.duplex else 4) for tier in tiers)
    return min(system.network.link_gbit_per_s / 8, memory / system.network.nics)


def _fifo_bytes(system: System) -> int:
    return fifo_pause_bytes(system.chip.nic) if system.network.frame_fifos else 0


def _timeout_code(system: System, ranks: int) -> int:
    """The code that every QP gets. A timeout that the system sets is rounded up to the next."""
    wanted_us = system.network.ack_timeout_us
    if wanted_us is None:
        return _needed_timeout_code(system, ranks)
    codes = range(1, _TIMEOUT_CODES.stop)
    return next(code for code in codes if wanted_us <= _code_ns(code) / 1000) if wanted_us else 0


def _code_ns(code: int) -> int:
    return _TIMEOUT_UNIT_NS << code


@functools.lru_cache  # every rank asks, and the topology is slow to build
def _needed_timeout_code(system: System, ranks: int) -> int:
    """The ACK timeout must outlast a round trip through full switch buffers, with room to spare.

    All the retries together must outlast a wait behind a full buffer from every other rank.
    On a direct cable, a packet can wait only in the NICs' own buffers.
    """
    network = system.network
    latency_ns = max(network.latency_ns(nic) for nic in range(network.nics))
    nic = system.chip.nic
    own_bytes = nic.rx_buffer_bytes + nic.tx_buffer_bytes
    queue_bytes = own_bytes if network.direct_cable else network.switch_buffer_bytes
    queue_ns = (queue_bytes + _fifo_bytes(system)) / _drain_gb_per_s(system)
    buffers = max(2, (ranks - 1) / (RETRIES + 1))
    memory_ns = max(system.memory.sram.latency_ns, system.memory.hbm.latency_ns)
    needed_ns = 4 * (latency_ns + memory_ns) + buffers * queue_ns
    uplink_queue_ns = 8 * network.switch_buffer_bytes / _narrowest_gbit_per_s(system, ranks)
    needed_ns += max(2 * _buffers_at_uplinks(system, ranks), buffers) * uplink_queue_ns
    for code in _TIMEOUT_CODES:
        if needed_ns <= _code_ns(code):
            return code
    raise HcclError(
        f"system {system.name} is too slow for any ACK timeout: with its latencies, bandwidths "
        f"and switch buffers, a packet may take {needed_ns / 1e9:.3g} s"
    )


def _ack_timeout_ns(system: System, ranks: int) -> int:
    """The timeout that `connection_writes` gives every QP; with the timer off, the longest."""
    return _code_ns(_timeout_code(system, ranks) or _TIMEOUT_CODES[-1])


def patience_cycles(system: System, ranks: int) -> int:
    """Longer than a NIC goes on retrying, so that a dead link is reported as just that."""
    code = max(_timeout_code(system, ranks), _needed_timeout_code(system, ranks))
    return system.cycles(_code_ns(code) * (RETRIES + 1) * 1.5)


def watchdog_cycles(
    program: Program, patience: int, *, launches: int = 1, skew_cycles: int = 0
) -> int:
    """A rank may rightly wait while all the others' bytes cross one link. 0 is no limit.

    It may wait for every task of every rank, as a running task is no progress to the watchdog.
    It may also wait for ranks that are launches behind it, each of which they may start late. No
    rank gets two launches ahead of a peer, so a chain of peers spans fewer than two for each rank.
    A limit that the system sets takes the place of all this.
    """
    if any(operation.trigger is not None for operation in program.operations):
        return 0  # it waits for something outside the program
    system = program.system
    if system.network.watchdog_ms is not None:
        return math.ceil(system.network.watchdog_ms * system.chip.clock_hz / 1000)
    thinning = max(1, system.network.link_gbit_per_s / _narrowest_gbit_per_s(system, program.ranks))
    launch = 4 * patience + int(_work_bytes(program) * thinning / link_bytes_per_cycle(system))
    tasks = most_task_cycles(program)
    if launches == 1 and not skew_cycles and not tasks:
        return min(launch, _WATCHDOG_LIMIT)
    cycles = min(launches, 2 * program.ranks) * (launch + tasks + skew_cycles)
    return cycles if cycles <= _WATCHDOG_LIMIT else 0


def _drain_cycles(program: Program, patience: int) -> int:
    """After an abort, what has issued still runs to its end: at worst every byte, on one NMC."""
    system = program.system
    memory = _drain_gb_per_s(system) * 1e9 / system.chip.clock_hz
    reducing = int(_work_bytes(program) / min(memory, system.chip.nmc.width / 2))
    return 4 * max(patience, patience_cycles(system, program.ranks)) + reducing


def _work_bytes(program: Program) -> int:
    """The length of every WQE, with a REDUCE's once for each operand that it adds to the first."""
    wqes = program.wqes
    many = np.flatnonzero(wqes["count"] > 2)
    many = many[(wqes["opcode"][many] == Opcode.REDUCE) & (wqes["op"][many] != ReduceOp.COPY)]
    further = wqes["length"][many].astype(np.uint64) * (wqes["count"][many] - 2)
    signals = (wqes["opcode"] == Opcode.WRITE) & (wqes["mode"] & Mode.SIGNAL.value != 0)
    flags = FLAG_BYTES * int(np.count_nonzero(signals))
    return int(wqes["length"].sum(dtype=np.uint64)) + int(further.sum()) + flags


def connections_of(program: Program, rank: int) -> NDArray[np.void]:
    return program.connections[program.connections["rank"] == rank]


def port_writes(system: System, rank: int) -> list[RegisterWrite]:
    network, book = system.network, _AddressBook(system)
    writes: list[RegisterWrite] = []
    for nic in range(system.cabled_nics):
        # A switch obeys a pause halfway along; on a direct cable, only the peer can.
        round_trip_ns = network.latency_ns(nic) * (2 if network.direct_cable else 1)
        try:
            port = nic_driver.configure_port(
                system.chip.nic,
                clock_hz=system.chip.clock_hz,
                mac=book.mac(rank, nic),
                ipv4=int(book.ipv4(rank, nic)),
                link_gbit_per_s=network.link_gbit_per_s,
                pause_round_trip_ns=round_trip_ns if network.pfc else None,
                fifo_bytes=_fifo_bytes(system),
            )
        except ValueError as error:
            raise HcclError(f"system {system.name}: {error}") from None
        port += NicRegisters.RETRY_FOREVER.writes(1) if network.retry_forever else []
        writes += relocate(nic_base(nic), port)
    return writes


def region_writes(program: Program, *, withdraw: bool = False) -> list[RegisterWrite]:
    return [
        write
        for nic in range(program.system.cabled_nics)
        for region in program.regions
        for write in relocate(
            nic_base(nic),
            nic_driver.register_region(
                region.rkey, region.address, 0 if withdraw else region.bytes
            ),
        )
    ]


def _require_cabling(system: System, ranks: int) -> None:
    if system.network.direct_cable and ranks > 2:
        raise HcclError(
            f"system {system.name} has a direct cable, which joins 2 ranks, not {ranks}; for more, "
            "use a system file that sets network.direct_cable = false"
        )
    _AddressBook(system).require_distinct(ranks, system.cabled_nics)


def _require_generation(generation: int) -> None:
    if not 0 <= generation < _GENERATIONS:
        raise HcclError(f"a generation is from 0 to {_GENERATIONS - 1}, not {generation}")


def _first_psn(generation: int) -> int:
    return generation * _PSN_STRIDE % _GENERATIONS


def connection_writes(
    program: Program, rank: int, generation: int = 0, *, gateways: bool = True
) -> list[RegisterWrite]:
    """All ranks use one `generation`, and a new one each time, so stale packets are refused.

    Without `gateways`, every packet is addressed to its peer, as a simulated switch needs.
    """
    system, psn = program.system, _first_psn(generation)
    book, timeout = _AddressBook(system), _timeout_code(system, program.ranks)
    writes: list[RegisterWrite] = []
    for _, peer, nic, qp, peer_qp in connections_of(program, rank).tolist():
        peer_ipv4 = book.ipv4(peer, nic)
        is_routed = gateways and peer != rank and not system.network.direct_cable
        gateway = book.gateway_to(rank, nic, peer_ipv4) if is_routed else None
        connect = nic_driver.connect_qp(
            qp,
            peer_mac=gateway or book.mac(peer, nic),
            peer_ipv4=int(peer_ipv4),
            peer_qpn=nic_driver.DEFAULT_QPN_BASE + peer_qp,
            send_psn=psn,
            receive_psn=psn,
            mtu=system.network.mtu,
            timeout=timeout,
            retries=RETRIES,
        )
        writes += relocate(nic_base(nic), connect)
    return _without_repeats(writes)


def _without_repeats(writes: list[RegisterWrite]) -> list[RegisterWrite]:
    """Most of a QP's settings are those of the one before, and so are in the registers already."""
    held: dict[int, int] = {}
    needed: list[RegisterWrite] = []
    for address, word in writes:
        if held.get(address) != word or address % BLOCK_BYTES == NicRegisters.QP_COMMAND.offset:
            needed.append((address, word))
        held[address] = word
    return needed


def disconnection_writes(program: Program, rank: int) -> list[RegisterWrite]:
    """Flushes whatever the program's QPs still hold."""
    return [
        write
        for _, _, nic, qp, _ in connections_of(program, rank).tolist()
        for write in relocate(nic_base(nic), nic_driver.reset_qp(qp))
    ]
