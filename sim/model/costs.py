"""The model's constants, which `make calibrate` measures on the RTL."""

import functools
from dataclasses import dataclass

from hccl_compiler._calibration import CALIBRATION_FILE, calibrated_cycles

COSTS_FILE = CALIBRATION_FILE


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Cycles, beyond the latencies and rates that the system itself describes."""

    launch: float
    """From the launch to the first packet."""
    interrupt: float
    """From the end of the last packet to the interrupt."""
    packet: float
    """Between packets."""
    offer: float
    """For the core to accept a subgraph."""
    fetch: float
    """Latency of a fetch of WQEs."""
    fetched: float
    """For the core to note a fetch, and to ask for the next."""
    resume: float
    """For the core to take up a subgraph that was held."""
    post: float
    """For the core to post a bare WRITE."""
    check: float
    """More for any other WQE, whose flow-control fields it must check."""
    completion: float
    """For the core to note a completion."""
    dispatch: float
    """Latency from a post to the WQE's issue."""
    store: float
    """Latency of a SET."""
    poll: float
    """Latency of a WAIT's read."""
    reduce: float
    """Latency of the NMC."""
    message: float
    """Latency of two NICs, from doorbell to the peer's memory."""
    visit: float
    """For a NIC to start one packet, which decides how the packets of its QPs interleave."""
    beat: float
    """More for each beat of a message's last packet, which the receiver stores and then writes."""
    acknowledge: float
    """Latency of two NICs, from the peer's memory to the completion."""
    receive: float
    """Latency from a message's landing to the completion of its RECV."""
    counter: float = 0.0
    """Latency of the launch counter's read, which overlaps the first fetches of WQEs."""
    request: float = 0.0
    """For the core to ask for a fetch. `offer` and `fetched` each include this once."""
    no_request: float = 0.0
    """For the core to find that a subgraph has nothing left to fetch."""
    setup: float = 0.0
    """The part of `offer` that comes after the core has asked for the first WQEs."""
    suspend: float = 0.0
    """For the core to put a subgraph aside again, after it has posted all that it could."""
    finish: float = 0.0
    """For the core to free the slot of a subgraph whose end it has reported."""
    unawaited_completion: float = 40.0
    """In place of `completion`, for one that no WAIT, fence, window or `wqe_sync` waits for."""
    plain_completion: float = 16.0
    """In place of that, for a NIC's that wakes nothing and comes right behind another event."""
    signal: float = 0.0
    """For a NIC to start the packet of a launch flag, in place of `visit`."""
    accumulate: float = 0.0
    """More latency of the NMC for a REDUCE of three or more operands."""
    operand: float = 0.0
    """The least that each pass of such a REDUCE but the last takes, however few its beats."""
    task: float = 0.0
    """From a TASK to the grid."""
    task_done: float = 0.0
    """From the end of a task to that of its packet."""
    count: float = 10.0
    """Latency of the read of a sized WQE's count, for which the dispatcher stands still."""
    cut: float = 10.0
    """More, if that WQE takes only some slices of a range that is not empty."""


@functools.cache
def measured_costs() -> Costs:
    return Costs(**calibrated_cycles())
