"""Says why the model's time for a run may be more than 10% away from the RTL's.

Most conditions are physical: something happened in this run that the RTL handles and the model
does not. The rest mark the ends of what has been compared with the RTL. docs/model.md lists both.
"""

import functools
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import System
from rtl.nic.sender import ACK_INTERVAL
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.wire import MAX_PACKET_OVERHEAD_BYTES
from sim.host import setup
from sim.host._unmodelled import site_warnings
from sim.model._doubts import doubt_about_short_cut
from sim.model._pace import LONGEST_TRAIN, has_blocked_rounds, has_blocked_trains
from sim.model._tables import HBM, SRAM, UP, State

CHECKED_CHIPS = {
    "chip.clock_hz": (80_000_000, 4_000_000_000),  # compared to 3 GHz; it only scales the rest
    "chip.engines": (1, 16),
    "chip.streams": (1, 4),
    "chip.engine.subgraph_slots": (4, 64),
    "chip.nmc.width": (16, 128),
    "chip.nic.qps": (16, 1024),
    "chip.nic.work_requests": (64, 24_576),
    "chip.nic.mtu": (512, 4096),
    "chip.nic.rx_buffer_bytes": (16 << 10, 2 << 20),
    "chip.nic.tx_buffer_bytes": (4 << 10, 256 << 10),
}
"""The least and greatest value of each field, over the chips that have been compared with the RTL.
A field that is missing has been compared at both ends of its range, or has no part in timing."""
CHECKED_LATENCY_CYCLES = 6000
"""The longest latency of a memory tier that has been compared with the RTL."""

_BUSY_FRAMES = (
    2  # at any busy port of a switch: the one that is leaving, and the one just behind it
)
_SLACK_FRAMES = 4  # those, and as many again for senders that drift apart
_NOTICEABLE_SHARE = 0.05  # of a run's time


def warnings_of(program: Program, m: State, cycles: int) -> tuple[str, ...]:
    """`m` holds the tables of a run that has ended after `cycles`."""
    system = program.system
    refusal = _refusal_of_the_rtl(system, program.ranks) or site_warnings(program, cycles)
    return (
        *(refusal or _ack_timeout(program, m)),
        *_switch_buffer(system, m),
        *_no_pfc(system, m),
        *_memory(system, m),
        *_chip(system),
        *_refused_messages(m, cycles),
        *_short_cut(program, m),
    )


@functools.lru_cache
def _refusal_of_the_rtl(system: System, ranks: int) -> tuple[str, ...]:
    """The driver refuses a NIC that PFC cannot keep lossless, and a wait that no timer covers."""
    try:
        setup.port_writes(system, 0)
        setup._ack_timeout_ns(system, ranks)
    except HcclError as error:
        network = system.network
        farthest = max(range(network.nics), key=network.latency_ns)
        field = f"network.scale_{'up' if network.is_scale_up(farthest) else 'out'}_latency_ns"
        return (
            f"{field} = {network.latency_ns(farthest):g} with network.link_gbit_per_s = "
            f"{network.link_gbit_per_s:g} cannot be checked, as the RTL refuses {error}.",
        )
    return ()


def _switch_buffer(system: System, m: State) -> Iterator[str]:
    """The model's switch never overflows, and it counts only the packets that have to queue."""
    config, buffer = m.config[0], system.network.switch_buffer_bytes
    frame = int(config["mtu"]) + MAX_PACKET_OVERHEAD_BYTES
    most_sent = m.links["bytes"][UP : 2 * len(m.nics) : 2].reshape(-1, len(m.planes)).max(axis=0)
    for plane, sent in zip(m.planes, most_sent, strict=True):
        threshold, counted = plane["pause_above"], plane["peak_ingress_bytes"]
        held = min(counted + _SLACK_FRAMES * frame, sent)
        if held <= threshold:
            continue
        # A pause takes one cable to reach the sender, and what was sent by then takes another.
        # The model pauses a sender at once, so it has counted only one of the two.
        cable = plane["cable_delay"] * config["send_rate"]
        worst = min(threshold + 2 * cable + _BUSY_FRAMES * frame, sent)
        if buffer < min(worst, held + (cable if counted > threshold else 0)):
            cause = (
                "has no room for all that arrives while a pause takes effect. This run fills it, "
                "so the RTL may drop and resend packets"
            )
        elif threshold < np.clip(4 * cable, _BUSY_FRAMES * frame, _SLACK_FRAMES * frame):
            cause = "holds so few packets that the RTL may pause links that are not congested"
        else:
            continue
        yield f"network.switch_buffer_bytes = {buffer} {cause}, and take much longer than this."
        return


def _no_pfc(system: System, m: State) -> Iterator[str]:
    if not system.network.pfc and m.links["paused_cycles"].any():
        yield (
            "network.pfc = false, but this run needs pauses, which the model grants all the same. "
            "The hardware would drop and resend packets, and take much longer than this."
        )


def _ack_timeout(program: Program, m: State) -> Iterator[str]:
    """The model has no ACK timer, which is right as long as the RTL's never runs out.

    The driver chooses the timeout for full switch buffers that drain at the link's rate. It can be
    too short if a NIC is slower than its link, or if many small buffers feed one port.
    """
    system, config = program.system, m.config[0]
    has_queued = m.planes["peak_ingress_bytes"].any() or config["send_rate"] < config["link_rate"]
    timeout_ns = setup._ack_timeout_ns(system, program.ranks)

    def wait_ns(senders: int) -> float:
        """Between two ACKs to one sender, while so many take turns at the busiest NIC."""
        size = min(ACK_INTERVAL * senders * config["mtu"], m.nics["received_bytes"].max())
        return size / config["send_rate"] / system.chip.clock_hz * 1e9

    if wait_ns(program.ranks) <= timeout_ns:  # spares large runs the counting of peers
        return
    if (wait := wait_ns(_most_peers(program) if has_queued else 1)) > timeout_ns:
        yield (
            f"network.switch_buffer_bytes = {system.network.switch_buffer_bytes} gives an ACK "
            f"timeout of {timeout_ns / 1000:,.0f} us, but at chip.clock_hz = "
            f"{system.chip.clock_hz} a sender may wait {wait / 1000:,.0f} us for an ACK. The RTL "
            "would then resend packets, and take longer than this."
        )


def _most_peers(program: Program) -> int:
    """The most NICs that are connected to any one."""
    ends, ranks = program.connections, program.ranks
    nic = ends["nic"].astype(np.int64) * ranks + ends["rank"]
    return int(np.bincount(np.unique(nic * ranks + ends["peer"]) // ranks).max(initial=0))


def _memory(system: System, m: State) -> Iterator[str]:
    chip = system.chip
    # The model charges nothing for fetching WQEs, for polling, or for the unused part of a beat.
    least_rate = max(CONTROL_WIDTH * (1 + chip.engines / 2), chip.nmc.width / 6)
    for name, row, tier in (("sram", SRAM, system.memory.sram), ("hbm", HBM, system.memory.hbm)):
        if m.tiers[row]["rate"] < least_rate:
            yield (
                f"memory.{name}.gb_per_s = {tier.gb_per_s:g} is below "
                f"{least_rate * chip.clock_hz / 1e9:.3g}. On memory so slow, fetching WQEs and "
                "polling flags take time that the model leaves out."
            )
        if m.tiers[row]["latency"] > CHECKED_LATENCY_CYCLES:
            yield (
                f"memory.{name}.latency_ns = {tier.latency_ns:g} is more than the "
                f"{CHECKED_LATENCY_CYCLES:,} cycles up to which the model has been checked "
                "against the RTL."
            )


def _chip(system: System) -> Iterator[str]:
    for field, (least, greatest) in CHECKED_CHIPS.items():
        if not least <= (value := attrgetter(field)(system)) <= greatest:
            yield (
                f"{field} = {value} is outside the range in which the model has been checked "
                f"against the RTL, {least} to {greatest}."
            )


def _refused_messages(m: State, cycles: int) -> Iterator[str]:
    size = int(m.nics["refused_bytes"].max())
    if size / m.config[0]["send_rate"] > _NOTICEABLE_SHARE * cycles:
        yield (
            f"Messages of {size:,} bytes in all reach one NIC while it has no RECV for them. The "
            "RTL sends them again, which takes time that the model leaves out."
        )


def _short_cut(program: Program, m: State) -> Iterator[str]:
    packets = m.config[0]["train_bytes"] // m.config[0]["mtu"]
    if packets > LONGEST_TRAIN and not m.config[0]["round_packets"]:
        yield f"train_packets = {packets} is more than the {LONGEST_TRAIN} that have been checked."
    elif has_blocked_trains(m):
        yield (
            f"Pauses spread between switches under ECMP, while the model moved trains of {packets} "
            "packets. Single packets may give a time that differs by several percent."
        )
    elif has_blocked_rounds(m):
        yield (
            "Memory falls behind the links, while the model sent rounds of "
            f"{m.config[0]['round_packets']} packets. Single packets may give a time that is "
            "shorter by up to a quarter."
        )
    elif cause := doubt_about_short_cut(program, m):
        yield (
            f"{cause}, while the model took a short cut. Single packets may give a time that "
            "differs by several percent."
        )
