"""Fills the model's tables from a program and its system."""

import math
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from rtl.nic.records import Records
from rtl.spec.config import MAX_WINDOW
from rtl.spec.packet import PACKET_ENTRY_BYTES
from rtl.spec.wqe import FLAG_BYTES, SENDING_OPCODES, WQE_BYTES, WQE_DTYPE, Opcode
from sim.fabric import link_bytes_per_cycle, switch_ports
from sim.model import _tables as t
from sim.model._events import BUCKETS, GROUP
from sim.model._tables import NONE, State
from sim.model.costs import Costs
from sim.model.grid import PES, Kernel

_UNWRITTEN = 0xA5A5_A5A5  # as in the RTL's harness
_RNR_WAIT_NS = 10_000
_TRAINS_WORTH_HAVING = 2 << 20
_LONGEST_TRAIN = 32
# Mixing signed and unsigned 64-bit numbers would give floats.
_SIGNED_WQE = np.dtype([(name, kind.replace("u8", "i8")) for name, kind, *_ in WQE_DTYPE.descr])


def _table(dtype: np.dtype[np.void], shape: Any, /, empty: str = "", **columns: Any) -> Any:
    """`empty` names the columns that start as NONE."""
    table = np.zeros(shape, dtype)
    for name, value in (dict.fromkeys(empty.split(), NONE) | columns).items():
        table[name] = value
    return table


def packets_in_train(program: Program) -> int:
    """One if the run can afford it. A train stays a small part of a switch's buffer."""
    wqes, system = program.wqes, program.system
    sends = np.isin(wqes["opcode"], SENDING_OPCODES)
    packets = int(wqes["length"].sum(where=sends, dtype=np.int64)) / system.chip.nic.mtu
    longest = min(_LONGEST_TRAIN, system.network.switch_buffer_bytes // system.chip.nic.mtu // 7)
    return max(1, min(longest, math.ceil(packets / _TRAINS_WORTH_HAVING)))


def build_state(
    program: Program, costs: Costs, *, train: int, trace: bool, kernel: Kernel | None, until: float
) -> State:
    system, ranks, count = program.system, program.ranks, len(program.wqes)
    chip, nics = system.chip, system.network.nics
    tiers = (system.memory.sram, system.memory.hbm)
    code_tier = t.SRAM if tiers[0].base <= program.code_address < tiers[0].end else t.HBM
    quantum = train * chip.nic.mtu // chip.nic.width
    buffered = chip.nic.tx_buffer_bytes // chip.nic.mtu + 2  # packets
    qps, qp_rows = _connect(program)
    addresses, words = _followed_words(program)
    planes = switch_ports(system, 1)
    bounds = np.searchsorted(program.subgraphs["rank"], np.arange(ranks + 1))
    return State(
        costs=np.array([astuple(costs)], t.COSTS),
        shape=_table(
            t.SHAPE,
            1,
            link_rate=link_bytes_per_cycle(system),
            quantum=quantum,
            rnr_wait=system.cycles(_RNR_WAIT_NS),
            receive_slack=chip.nic.rx_buffer_bytes / 2 / link_bytes_per_cycle(system),
            engines=chip.engines,
            nics=nics,
            qps=qp_rows.shape[1],
            mtu=chip.nic.mtu,
            mtu_bits=chip.nic.mtu.bit_length() - 1,
            train_bytes=train * chip.nic.mtu,
            nic_width=chip.nic.width,
            nmc_width=chip.nmc.width,
            ring_wqes=chip.engine.prefetch_wqes,
            packets_ahead=max(min(Records(chip.nic).in_flight, t.TRAINS_KEPT // 2) - buffered, 4),
            bytes_ahead=buffered * chip.nic.mtu,
            code_tier=code_tier,
            tracing=trace,
        ),
        run=_table(t.RUN, 1, "spare"),
        events=_table(t.EVENT, ranks * (PES + 1)),
        buckets=_table(t.BUCKET, BUCKETS, "first last"),
        occupancy=np.zeros(BUCKETS // GROUP, np.int32),
        wqes=np.require(program.wqes, requirements=("C", "W")).view(_SIGNED_WQE),
        marks=np.zeros(count, np.uint8),
        owners=np.repeat(
            np.arange(len(program.subgraphs), dtype=np.int32), program.subgraphs["count"]
        ),
        links=np.zeros(count, np.int32),
        timeline=np.zeros((2, count if trace else 0), np.int64),
        tiers=_table(
            t.TIER,
            len(tiers),
            latency=[system.cycles(tier.latency_ns) for tier in tiers],
            rate=[tier.gb_per_s * 1e9 / chip.clock_hz for tier in tiers],
            base=[tier.base for tier in tiers],
            end=[min(tier.end, np.iinfo(np.int64).max) for tier in tiers],
            duplex=[tier.duplex for tier in tiers],
        ),
        channels=_table(t.CHANNEL, (ranks, len(tiers), 2)),
        regions=np.array(
            [(r.rkey, r.address, r.address + r.bytes) for r in program.regions], t.REGION
        ),
        addresses=addresses,
        words=words,
        ranks=_table(
            t.RANK,
            ranks,
            "packet",
            free_at=costs.launch + system.cycles(tiers[code_tier].latency_ns),
            next=bounds[:-1],
            end=bounds[1:],
        ),
        engines=_table(
            t.ENGINE,
            ranks * chip.engines,
            "ready waiter nmc",
            slots=chip.engine.subgraph_slots,
            credits=chip.engine_credits,
            nmc_room=chip.nmc.queue_depth,
        ),
        subgraphs=_subgraphs(program, bounds),
        planes=_table(
            t.PLANE,
            nics,
            cable=[port.cable_cycles for port in planes],
            pause_above=[port.pause_above for port in planes],
            resume_below=[port.resume_below for port in planes],
        ),
        ports=_table(
            t.PORT, ranks * nics, "ready again writes", rank=np.arange(ranks * nics) // nics
        ),
        trains=_table(t.TRAIN, (ranks * nics, t.TRAINS_KEPT)),
        qps=qps,
        qp_rows=qp_rows,
        kernel=_kernel(kernel, quantum, until),
        pes=_table(t.PE, ranks * PES, rank=np.arange(ranks * PES) // PES)[: None if kernel else 0],
    )


def _subgraphs(program: Program, bounds: NDArray[np.intp]) -> Any:
    given, chip = program.subgraphs, program.system.chip
    rank, first = given["rank"].astype(np.int64), given["first"].astype(np.int64)
    count, window = given["count"].astype(np.int64), given["window"]
    tiled = np.array_equal(first, np.cumsum(count) - count) and count.sum() == len(program.wqes)
    if not tiled or (np.diff(rank) < 0).any() or (rank >= program.ranks).any():
        raise HcclError("the program's subgraphs must be in order of rank, and tile its WQEs")
    widest = min(MAX_WINDOW, chip.engine_credits)
    for row in np.flatnonzero((window < 1) | (window > widest) | (given["engine"] >= chip.engines)):
        raise HcclError(
            f"rank {rank[row]} has a subgraph with window {window[row]} on engine "
            f"{given['engine'][row]}; windows are 1 to {widest}, engines 0 to {chip.engines - 1}"
        )
    opens_packet = np.diff(rank << 32 | given["packet"], prepend=-1) != 0
    entries = np.bincount(rank, 1 + opens_packet, program.ranks).astype(np.int64)
    skipped = -(-entries * PACKET_ENTRY_BYTES // WQE_BYTES)
    return _table(
        t.SUBGRAPH,
        len(given),
        "held",
        address=program.code_address + (skipped[rank] + first - first[bounds[rank]]) * WQE_BYTES,
        rank=rank,
        engine=rank * chip.engines + given["engine"],
        packet=given["packet"],
        window=window,
        end=first + count,
        **dict.fromkeys(
            ("first", "next", "completed", "wake_at", "received", "fetched", "requested"), first
        ),
    )


def _connect(program: Program) -> tuple[Any, Any]:
    """The QPs, and the row of each by port and number."""
    ends, network = program.connections, program.system.network
    rank, peer, nic = (ends[name].astype(np.int64) for name in ("rank", "peer", "nic"))
    apart = (nic < network.scale_up_nics) & (rank // network.rack_size != peer // network.rack_size)
    absent = (np.maximum(rank, peer) >= program.ranks) | (nic >= network.nics)
    for row in np.flatnonzero(apart | absent):
        raise HcclError(f"NIC {nic[row]} does not join rank {rank[row]} to rank {peer[row]}")
    numbers = int(max(ends["qp"].max(initial=0), ends["peer_qp"].max(initial=0))) + 1
    rows = np.full((program.ranks * network.nics, numbers), NONE, np.int32)
    port = rank * network.nics + nic
    rows[port, ends["qp"]] = np.arange(len(ends))
    others = rows[peer * network.nics + nic, ends["peer_qp"]]
    for row in np.flatnonzero((others == NONE) | (others[others] != np.arange(len(ends)))):
        raise HcclError(
            f"QP {ends['qp'][row]} of NIC {nic[row]} of rank {rank[row]} has no other end"
        )
    return _table(t.QP, len(ends), "send receive inbox", port=port, peer=others), rows


def _followed_words(program: Program) -> tuple[NDArray[np.int64], Any]:
    """Every word that is waited on, set, or moved alone, with its value at the launch."""
    wqes = program.wqes
    opcode, alone = wqes["opcode"].copy(), wqes["length"] == FLAG_BYTES
    sources = np.unique(wqes["source"][alone | (opcode == Opcode.WAIT)])
    targets = np.unique(wqes["target"][alone | (opcode == Opcode.SET)])
    addresses = np.unique(np.concatenate([sources, targets]).astype(np.int64))
    values = np.full(len(addresses), _UNWRITTEN, np.int64)
    for buffer in program.buffers:
        low, high = np.searchsorted(addresses, [buffer.address, buffer.address + buffer.bytes])
        values[low:high] = _UNWRITTEN if buffer.initial is None else 0
        for index in range(low, high if buffer.initial else low):
            offset = int(addresses[index]) - buffer.address
            values[index] = int.from_bytes((buffer.initial or b"")[offset:][:FLAG_BYTES], "little")
    triggers = [each.trigger for each in program.operations if each.trigger is not None]
    values[np.isin(addresses, triggers)] = 1
    return addresses, _table(t.WORD, (program.ranks, len(addresses)), "waiter", value=values)


def _kernel(kernel: Kernel | None, quantum: int, until: float) -> Any:
    if kernel is None:
        return _table(t.KERNEL, 1)
    pieces = math.ceil(kernel.port_cycles / quantum)
    divided = ("port_cycles", "hbm_read", "hbm_write", "sram_read", "sram_write")
    each = {name: getattr(kernel, name) / pieces for name in divided}
    return _table(t.KERNEL, 1, compute=kernel.compute_cycles, until=until, pieces=pieces, **each)
