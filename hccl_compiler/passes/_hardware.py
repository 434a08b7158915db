"""What single WQEs cost on a system, in nanoseconds, and its rates, in bytes a nanosecond.

Each time is a sum of the system's own latencies and of the cycles that `make calibrate` measures.
The example's chip takes about this long to launch, to cross the rack and to reduce:

>>> costs = Costs(system)
>>> [round(time, -2) for time in (costs.launch, costs.hop_in_rack, costs.reduce)]
[200.0, 1300.0, 400.0]
"""

import functools

from hccl_compiler._calibration import calibrated_cycles
from hccl_compiler.system import System
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import FETCH_WQES
from rtl.spec.wqe import WQE_BYTES

NMC_PORTS = 3
"""A REDUCE of two operands reads two bytes and writes one for each byte of its length."""


class Costs:
    def __init__(self, system: System) -> None:
        chip, network, memory = system.chip, system.network, system.memory
        cycle = 1e9 / chip.clock_hz
        self.link_rate = min(system.link_payload_gb_per_s, chip.nic.width / cycle)
        self.memory_rate = memory.hbm.gb_per_s
        self.nmc_rate = min(chip.nmc.width / cycle, self.memory_rate / NMC_PORTS)

        # Each NIC reads what it sends and writes what it receives. Memory serves its ports round
        # robin, a beat each, so while a NIC gets its full rate, each port of a busy NMC gets as
        # many beats, and those are wider.
        left_by_nics = self.memory_rate - 2 * network.nics * self.link_rate
        taken_by_nmc = NMC_PORTS * self.link_rate * chip.nmc.width / chip.nic.width
        self.uncontended_nmcs = max(1, int(left_by_nics / taken_by_nmc))
        """How many NMCs can work at once, with all their ports, without slowing the NICs."""

        step = {name: cycles * cycle for name, cycles in calibrated_cycles().items()}
        sram, hbm = memory.sram.latency_ns, memory.hbm.latency_ns
        fetch = sram + step["fetch"] + FETCH_WQES * WQE_BYTES / CONTROL_WIDTH * cycle
        poll = sram + step["poll"]
        wake = step["completion"] + step["resume"]
        checked_post = step["check"] + step["post"]

        self.issue = max(step["post"], (fetch + step["fetched"]) / FETCH_WQES)
        """From one WRITE of a run to the next."""
        self.write = step["post"] + step["plain_completion"] + step["fetched"] / FETCH_WQES
        """All of the core's work for a WRITE."""
        self.local = checked_post + step["unawaited_completion"] + step["fetched"] / FETCH_WQES
        """And for a REDUCE or a COPY."""
        self.wait = checked_post + step["dispatch"] + poll + wake + step["suspend"]
        """For a subgraph to pass a WAIT whose flags are raised already."""
        self.hold = wake + step["suspend"]
        """The core's work to put a subgraph aside until a REDUCE has ended, and to take it up."""
        self.notice = 1.5 * poll + wake
        """From a flag's landing until the WQE after its WAIT: half a poll is missed, on average."""
        self.reduce = checked_post + step["dispatch"] + step["reduce"] + 2 * hbm + wake
        """From a short REDUCE or COPY until the WQE that waits for it."""
        self.subgraph = step["offer"] + step["fetched"] + step["request"] + step["resume"]
        """The core's work to start one, which hides the latency of its first fetch."""
        self.launch = step["launch"] + sram + self.subgraph + checked_post + step["dispatch"]
        self.launch += step["completion"] + step["interrupt"]
        """From the launch to the first WRITE, and from the last completion to the interrupt."""

        self.packet, self.flag = step["visit"], step["signal"]
        """The least that a NIC needs for a packet of data, and for the flag behind it."""
        both_ends = step["message"] + 2 * hbm
        self.hop_in_rack = both_ends + network.latency_ns(0)
        self.hop_between_racks = both_ends + network.scale_out_latency_ns
        self._saved_by_acknowledgement = both_ends - step["acknowledge"]  # it uses no memory
        self.saved_by_sram = hbm - sram
        self.forwarding = (cycle + step["beat"]) / chip.nic.width + 1 / self.link_rate
        """For each byte of one packet, which both NICs and the switch take in whole."""

    def round_trip(self, is_far: bool) -> float:
        """From a WRITE's issue to its completion, by a scale-out NIC or a scale-up one."""
        hop = self.hop_between_racks if is_far else self.hop_in_rack
        return 2 * hop - self._saved_by_acknowledgement


costs_of = functools.lru_cache(maxsize=4)(Costs)
"""For the cost model, which asks hundreds of times for each collective."""
