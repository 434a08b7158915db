"""The register writes that ready one chip for a program. Any host can replay them."""

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import System
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import BLOCK_BYTES, RegisterWrite, nic_base, relocate
from rtl.spec.wqe import FLAG_BYTES, Mode, Opcode, ReduceOp
from sim.fabric import link_bytes_per_cycle
from sim.fabric.addresses import ip_address, mac_address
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


def _timeout_code(system: System, ranks: int) -> int:
    """The ACK timeout must outlast a round trip through full switch buffers, with room to spare.

    All the retries together must outlast a wait behind a full buffer from every other rank.
    """
    network = system.network
    latency_ns = max(network.latency_ns(nic) for nic in range(network.nics))
    queue_ns = network.switch_buffer_bytes / _drain_gb_per_s(system)
    buffers = max(2, (ranks - 1) / (RETRIES + 1))
    memory_ns = max(system.memory.sram.latency_ns, system.memory.hbm.latency_ns)
    needed_ns = 4 * (latency_ns + memory_ns) + buffers * queue_ns
    for code in _TIMEOUT_CODES:
        if needed_ns <= _TIMEOUT_UNIT_NS << code:
            return code
    raise HcclError(
        f"system {system.name} is too slow for any ACK timeout: with its latencies, bandwidths "
        f"and switch buffers, a packet may take {needed_ns / 1e9:.3g} s"
    )


def _ack_timeout_ns(system: System, ranks: int) -> int:
    """The timeout that `connection_writes` gives every QP."""
    return _TIMEOUT_UNIT_NS << _timeout_code(system, ranks)


def patience_cycles(system: System, ranks: int) -> int:
    """Longer than a NIC goes on retrying, so that a dead link is reported as just that."""
    return system.cycles(_ack_timeout_ns(system, ranks) * (RETRIES + 1) * 1.5)


def watchdog_cycles(
    program: Program, patience: int, *, launches: int = 1, skew_cycles: int = 0
) -> int:
    """A rank may rightly wait while all the others' bytes cross one link. 0 is no limit.

    It may wait for every task of every rank, as a running task is no progress to the watchdog.
    It may also wait for ranks that are launches behind it, each of which they may start late. No
    rank gets two launches ahead of a peer, so a chain of peers spans fewer than two for each rank.
    """
    if any(operation.trigger is not None for operation in program.operations):
        return 0  # it waits for something outside the program
    launch = 4 * patience + int(_work_bytes(program) / link_bytes_per_cycle(program.system))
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
    writes: list[RegisterWrite] = []
    for nic in range(system.cabled_nics):
        try:
            port = nic_driver.configure_port(
                system.chip.nic,
                clock_hz=system.chip.clock_hz,
                mac=mac_address(rank, nic),
                ipv4=int(ip_address(rank, nic)),
                link_gbit_per_s=system.network.link_gbit_per_s,
                pause_round_trip_ns=system.network.latency_ns(nic),
            )
        except ValueError as error:
            raise HcclError(f"system {system.name}: {error}") from None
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


def connection_writes(program: Program, rank: int, generation: int = 0) -> list[RegisterWrite]:
    """All ranks use one `generation`, and a new one each time, so stale packets are refused."""
    psn = generation * _PSN_STRIDE % _GENERATIONS
    writes: list[RegisterWrite] = []
    for _, peer, nic, qp, peer_qp in connections_of(program, rank).tolist():
        connect = nic_driver.connect_qp(
            qp,
            peer_mac=mac_address(peer, nic),
            peer_ipv4=int(ip_address(peer, nic)),
            peer_qpn=nic_driver.DEFAULT_QPN_BASE + peer_qp,
            send_psn=psn,
            receive_psn=psn,
            timeout=_timeout_code(program.system, program.ranks),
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
