"""Fills the model's tables from a program and its system."""

import math
from dataclasses import astuple, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Program
from hccl_compiler.system import MemoryTier, System
from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES
from rtl.engine.devices import _QUEUED_COMMANDS
from rtl.nic.records import Records
from rtl.nmc._tiler import TILE_BEATS
from rtl.spec.config import MAX_WINDOW
from rtl.spec.wire import FRAMING_BYTES, PACKET_OVERHEAD_BYTES
from rtl.spec.wqe import WQE_BYTES, WQE_DTYPE
from sim.fabric import _credit_bytes, _uplink_bytes_per_cycle, link_bytes_per_cycle
from sim.model import _tables as t
from sim.model._events import BUCKETS, GROUP
from sim.model._pace import Pace
from sim.model._records import table
from sim.model._sizing import Bound
from sim.model._stream_setup import Streams
from sim.model._tables import State
from sim.model._task_setup import task_tables
from sim.model._words import followed_words, guesses_of
from sim.model.costs import Costs
from sim.model.grid import PES, Kernel

_RNR_WAIT_NS = 10_000  # the RNR timer that the driver gives every QP
_ROUND_TICK_BITS = 5  # far less than any latency, and enough for `_lookahead` to find events
_MANY_NICS = 2048  # whose tables outgrow the processor's nearer caches
_SERIALIZER_PACKETS = 2  # that a NIC holds between its transmit buffer and its wire
_LEAST_PACKETS_AHEAD = 4  # so that the scheduler is ahead of the reads with any buffer
_WRITE_BURST_BEATS = 32  # half of an `AxiWriter`'s buffer
_PORT_PIPELINE_CYCLES = 6  # the registers between a freed place and the next request
_ACCESSES_OF_A_BYTE = 4  # in an AllReduce, roughly: two reads and two writes for each byte sent

_COSTS = np.dtype([(field.name, "f8") for field in fields(Costs)], align=True)
# Mixing signed and unsigned 64-bit numbers would give floats.
_SIGNED_WQE = np.dtype([(name, kind.replace("u8", "i8")) for name, kind, *_ in WQE_DTYPE.descr])


def build_state(
    bound: Bound,
    streams: Streams,
    network: dict[str, Any],
    costs: Costs,
    *,
    delays: NDArray[np.float64],
    pace: Pace,
    trace: bool,
    kernel: Kernel | None,
    until: float,
) -> State:
    """The tables before the run. `network_tables` gives `network`; `until` is as in `Config`."""
    program = bound.program
    system, ranks, wqes = program.system, program.ranks, len(program.wqes)
    chip, nics = system.chip, system.cabled_nics
    config = _config(program, pace, trace=trace)
    config["qps"], config["bundles"] = network["qp_rows"].shape[1], network["widths"].shape[1]
    config["streams"], config["grid_until"] = streams.per_rank, until
    tiers = _tiers(system)
    depths = _depths(system, tiers["latency"])
    addresses, words = followed_words(program, len(delays))
    tasks, results = task_tables(program, kernel, config[0]["time_slice"])
    pes = ranks * PES if tasks["pieces"].any() else 0
    return State(
        costs=_costs(costs, system),
        config=config,
        run=table(t.Run, 1),
        delays=delays,
        interrupts=np.zeros_like(delays),
        events=table(t.Event, ranks + pes),  # the first of each; the table grows as it must
        distant=table(t.Distant, ranks + pes),
        buckets=table(t.Bucket, BUCKETS),
        occupancy=np.zeros(BUCKETS // GROUP, np.int32),
        wqes=np.require(bound.posted, requirements=("C", "W")).view(_SIGNED_WQE),
        subgraphs=_subgraphs(program, streams),
        marks=np.zeros(wqes, np.uint8),
        subgraph_of=np.repeat(
            np.arange(len(program.subgraphs), dtype=np.int32), program.subgraphs["count"]
        ),
        behind=np.zeros(wqes, np.int32),
        sizings=bound.sizings,
        timeline=np.zeros((2, wqes if trace else 0), np.int64),
        tiers=tiers,
        channels=table(t.Channel, (ranks, len(tiers), 2)),
        depths=depths,
        batches=table(t.Batch, (len(depths), ranks * max(nics, chip.engines))),
        regions=table(
            t.Region,
            len(program.regions),
            rkey=[region.rkey for region in program.regions],
            address=[region.address for region in program.regions],
            end=[region.address + region.bytes for region in program.regions],
        ),
        addresses=addresses,
        guesses=guesses_of(addresses),
        words=words,
        ranks=table(t.Rank, ranks),
        streams=streams.streams,
        packets=streams.packets,
        awaits=streams.awaits,
        engines=table(
            t.Engine,
            ranks * chip.engines,
            slots=chip.engine.subgraph_slots,
            credits=chip.engine_credits,
            nmc_room=chip.nmc.queue_depth,
        ),
        taken_at=np.zeros(ranks * chip.engines * bool(len(bound.sizings)) * _QUEUED_COMMANDS),
        **network,
        grids=table(t.Grid, ranks),
        tasks=tasks,
        results=results,
        pes=table(t.Pe, pes, rank=np.arange(pes) // PES),
    )


def _packet_cycles(system: System) -> int:
    """What a full packet takes in a NIC: a cycle for each beat, and one to align its payload."""
    return (
        math.ceil((system.mtu + PACKET_OVERHEAD_BYTES - FRAMING_BYTES) / system.chip.nic.width) + 1
    )


def _costs(costs: Costs, system: System) -> Any:
    # `visit` is fitted to how messages interleave. Within a message, the sender keeps up with the
    # NIC's port, which matters if packets are small.
    visit = min(costs.visit, _packet_cycles(system))
    return np.array([astuple(replace(costs, visit=visit))], _COSTS)


def _config(program: Program, pace: Pace, *, trace: bool) -> Any:
    system = program.system
    chip, nic, sram = system.chip, system.chip.nic, system.memory.sram
    link_rate = link_bytes_per_cycle(system)
    packet_bytes = system.mtu + PACKET_OVERHEAD_BYTES
    buffered_packets = nic.tx_buffer_bytes // system.mtu + _SERIALIZER_PACKETS
    started_packets = min(Records(nic).in_flight, t.TRAINS_KEPT // 2)
    packets_ahead = max(started_packets - buffered_packets, _LEAST_PACKETS_AHEAD)
    # A new message waits behind all that its NIC has started, so rounds are booked as far ahead.
    packet_cycles = packet_bytes / link_rate
    least_read_ahead = system.cycles(system.memory.hbm.latency_ns) + 2 * packet_cycles
    return table(
        t.Config,
        1,
        engines=chip.engines,
        nics=system.cabled_nics,
        ring_wqes=chip.engine.prefetch_wqes,
        code_tier=t.SRAM if sram.base <= program.code_address < sram.end else t.HBM,
        has_counter=program.launch_counter is not None,
        counter=program.launch_counter or 0,
        nmc_operands=chip.nmc.operands,
        nmc_width=chip.nmc.width,
        nic_width=nic.width,
        link_rate=link_rate,
        send_rate=min(link_rate, nic.width),
        least_receive_pace=_packet_cycles(system) / system.mtu if link_rate > nic.width else 0,
        uplink_rate=_uplink_bytes_per_cycle(system),
        sprays=system.network.routing == "spray",
        credit_bytes=_credit_bytes(system),
        mtu=system.mtu,
        mtu_bits=system.mtu.bit_length() - 1,
        packet_bytes=packet_bytes,
        train_bytes=pace.train * system.mtu,
        round_packets=pace.round,
        round_cycles=pace.round * packet_cycles,
        read_ahead=max(least_read_ahead, (started_packets - pace.round / 2) * packet_cycles),
        tick_bits=_ROUND_TICK_BITS if pace.round and not _shares_the_grid(program) else 0,
        looks_ahead=program.ranks * system.cabled_nics >= _MANY_NICS,
        time_slice=(pace.round or pace.train) * system.mtu // nic.width,  # a NIC's reads of one
        packets_ahead=packets_ahead,
        packets_buffered=max(packets_ahead, min(buffered_packets, started_packets)),
        bytes_ahead=buffered_packets * system.mtu,
        # A NIC pauses its link when its buffer is about half full, and keeps the rest as headroom.
        rx_buffer_cycles=nic.rx_buffer_bytes / 2 / link_rate,
        rnr_wait=system.cycles(_RNR_WAIT_NS),
        tracing=trace,
    )


def _shares_the_grid(program: Program) -> bool:
    """Whether several streams have tasks, as a single cycle can then decide which runs first."""
    packets = program.packets
    return len(np.unique(packets["stream"][packets["task"] != NONE])) > 1


def _tiers(system: System) -> Any:
    tiers = (system.memory.sram, system.memory.hbm)
    return table(
        t.Tier,
        len(tiers),
        base=[tier.base for tier in tiers],
        end=[min(tier.end, np.iinfo(np.int64).max) for tier in tiers],
        latency=[system.cycles(tier.latency_ns) for tier in tiers],
        rate=[tier.gb_per_s * 1e9 / system.chip.clock_hz for tier in tiers],
        duplex=[tier.duplex for tier in tiers],
        slowest_forecast=[_slowest_forecast(system, tier) for tier in tiers],
    )


def _slowest_forecast(system: System, tier: MemoryTier) -> float:
    """The most cycles for a byte that a NIC's backlog of writes is expected to take.

    Where memory keeps up with the links, a backlog is short, and goes at the pace of the latest
    write. Elsewhere it outlasts any burst of contention, and to expect that burst's pace for all of
    it would pause the link for too long. There the pace is that of the memory with no other user.
    """
    links_gb_per_s = system.network.nics * system.network.link_gbit_per_s / 8
    accesses = _ACCESSES_OF_A_BYTE / (2 if tier.duplex else 1)
    if tier.gb_per_s >= accesses * links_gb_per_s:
        return math.inf
    return max(system.chip.clock_hz / (tier.gb_per_s * 1e9), 1 / system.chip.nic.width)


def _depths(system: System, latencies: NDArray[np.float64]) -> Any:
    """The sizes are those that rtl/nic/nic.py and rtl/nmc/nmc.py give their readers and writers."""
    nic, nmc = system.chip.nic, system.chip.nmc
    nmc_bursts = 2 * nmc.queue_depth + nmc.read_buffer_beats // _WRITE_BURST_BEATS
    tile_reads = max(nmc.queue_depth, 2 * nmc.operands) + 1  # with the one being answered
    tile_beats = min(nmc.read_buffer_beats, tile_reads * TILE_BEATS)
    ports = {  # the bytes outstanding, and the width
        t.NIC_READER: (nic.tx_buffer_bytes, nic.width),
        t.NIC_WRITER: (
            Records(nic).in_flight * min(_WRITE_BURST_BEATS * nic.width, system.mtu),
            nic.width,
        ),
        t.NMC_READER: (nmc.read_buffer_beats * nmc.width, nmc.width),
        t.NMC_TILE_READER: (tile_beats * nmc.width, nmc.width),
        t.NMC_WRITER: (nmc_bursts * _WRITE_BURST_BEATS * nmc.width, nmc.width),
    }
    depths = table(t.Depth, (len(ports), len(latencies)))
    for kind, (size, width) in ports.items():
        is_nic = kind in (t.NIC_READER, t.NIC_WRITER)
        # A burst's room is free again only once all of the burst has passed.
        burst_beats = _WRITE_BURST_BEATS
        if kind in (t.NIC_READER, t.NMC_READER):
            burst_beats = min(AXI_MAX_BEATS, AXI_PAGE_BYTES // width, size // width // 4)
        elif kind == t.NMC_TILE_READER:
            burst_beats = min(TILE_BEATS, nmc.read_buffer_beats // 4)
        round_trips = latencies + burst_beats + _PORT_PIPELINE_CYCLES
        depths[kind] = table(
            t.Depth,
            len(latencies),
            bytes=size,
            width=width,
            burst_bytes=min(burst_beats * width, system.mtu if is_nic else size),
            round_trip=round_trips,
            may_stall=size < round_trips.max() * width,
        )
    return depths


def _subgraphs(program: Program, streams: Streams) -> Any:
    given, chip = program.subgraphs, program.system.chip
    rank, first = given["rank"].astype(np.int64), given["first"].astype(np.int64)
    count, window = given["count"].astype(np.int64), given["window"]
    widest = min(MAX_WINDOW, chip.engine_credits)
    for row in np.flatnonzero((window < 1) | (window > widest) | (given["engine"] >= chip.engines)):
        raise HcclError(
            f"rank {rank[row]} has a subgraph with window {window[row]} on engine "
            f"{given['engine'][row]}; windows are 1 to {widest}, engines 0 to {chip.engines - 1}"
        )
    # A rank's image starts with its packets, and its WQEs follow.
    place_in_image = first - first[np.searchsorted(rank, rank)]
    place_in_image += -(-streams.packet_bytes[rank] // WQE_BYTES)
    cursors = ("next_wqe", "fetched", "requested", "completed", "wake_on", "no_recv_before")
    return table(
        t.Subgraph,
        len(given),
        fetch_address=program.code_address + place_in_image * WQE_BYTES,
        rank=rank,
        engine=rank * chip.engines + given["engine"],
        stream=streams.packets["stream"][streams.of_subgraphs],
        window=window,
        first=first,
        end=first + count,
        **dict.fromkeys(cursors, first),
    )
