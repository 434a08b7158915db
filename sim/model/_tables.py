"""The model's state: tables of records that the compiled loop changes in place.

Times are cycles since the launch. A list is a chain of row numbers that ends with `NONE`.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

import numba
import numpy as np

from sim.model.costs import Costs

NONE = -1
SRAM, HBM = 0, 1
READ, WRITE = 0, 1
TRAINS_KEPT = 128
"""For each NIC: twice as many as it starts ahead of its wire."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For parts of the loop. They allocate nothing, and counting references would dominate."""
    options: dict[str, Any] = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def _record(*, floats: str = "", longs: str = "", ints: str = "") -> np.dtype[np.void]:
    kinds = ((floats, "f8"), (longs, "i8"), (ints, "i4"))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


COSTS = _record(floats=" ".join(field.name for field in fields(Costs)))
SHAPE = _record(
    floats="link_rate quantum rnr_wait receive_slack",
    longs="engines nics qps mtu mtu_bits train_bytes nic_width nmc_width ring_wqes packets_ahead "
    "bytes_ahead code_tier tracing",
)
"""What a run does not change. `quantum` is the cycles for which a port books memory at once."""
RUN = _record(floats="ended", longs="version cycle pending used spare handled fault faulty_wqe")
EVENT = _record(floats="time whole_at", ints="link kind subject wqe offset")
BUCKET = _record(ints="first last")

TIER = _record(floats="latency rate", longs="base end duplex")
CHANNEL = _record(floats="free_at", longs="bytes")
"""One direction of one tier of one rank."""
REGION = _record(longs="rkey address end")
WORD = _record(longs="value", ints="waiter")

RANK = _record(floats="free_at", ints="next end packet running")
ENGINE = _record(
    floats="core_free_at core_busy read_free_at nmc_free_at nmc_busy",
    longs="nmc_done",
    ints="slots credits nmc_room advancing ready ready_last waiter waiter_last nmc nmc_last",
)
SUBGRAPH = _record(
    floats="polled_at",
    longs="address",
    ints="rank engine packet window first end next completed wake_at received fetched requested "
    "held has_nmc_room link",
)
"""`engine` is a row of all ranks' engines, and WQEs are numbered over the whole program."""

PLANE = _record(floats="cable", longs="pause_above resume_below")
PORT = _record(
    floats="pick_at read_at room_at read_free_at wire_free_at egress_free_at "
    "write_free_at write_beat landed_at",
    longs="picked read oldest bytes wire_bytes egress_bytes received_bytes unwritten held_bytes",
    ints="rank ready ready_last again waiting reading paused writing writes writes_last",
)
"""A NIC, and its port of the switch. Trains from `oldest` are in its buffer, and from `read` to
`picked` they wait for room there; `waiting` counts those trains' packets."""
TRAIN = _record(floats="start end", longs="bytes_before", ints="qp wqe offset length")
QP = _record(
    floats="refused_at",
    longs="offset",
    ints="port peer link send send_last receive receive_last inbox inbox_last retrying turn",
)

KERNEL = _record(
    floats="compute port_cycles until hbm_read hbm_write sram_read sram_write", longs="pieces"
)
PE = _record(floats="computed_at", ints="rank piece steps")


class State(NamedTuple):
    costs: Any
    shape: Any
    run: Any
    events: Any
    buckets: Any
    occupancy: Any
    wqes: Any
    marks: Any
    """As in the firmware: the opcode of a WQE in flight, and whether it is awaited."""
    owners: Any
    links: Any
    timeline: Any
    tiers: Any
    channels: Any
    regions: Any
    addresses: Any
    """Of the words whose values are followed, in order."""
    words: Any
    ranks: Any
    engines: Any
    subgraphs: Any
    planes: Any
    ports: Any
    trains: Any
    qps: Any
    qp_rows: Any
    kernel: Any
    pes: Any
