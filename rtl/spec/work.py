"""What an engine posts to a NIC or to its NMC, and the completions that come back."""

from typing import Any

from amaranth.lib import data, enum

from rtl.spec.wqe import DType, ReduceOp

__all__ = [
    "Completion",
    "Outcome",
    "Reduction",
    "RoutedRequest",
    "Status",
    "Tag",
    "Verb",
    "WorkRequest",
]


class Status(enum.IntEnum, shape=8):
    """How work ended. Values below 32 are those of the verbs API's `ibv_wc_status`."""

    SUCCESS = 0
    LOCAL_LENGTH_ERROR = 1  # a message was longer than its receive buffer, or than MAX_LENGTH
    LOCAL_QP_ERROR = 2  # the QP does not exist or is not ready, or the peer broke the protocol
    FLUSHED = 5
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS_ERROR = 10
    REMOTE_OPERATION_ERROR = 11
    RETRY_EXCEEDED = 12
    RNR_RETRY_EXCEEDED = 13
    MEMORY_ERROR = 32  # memory answered with an AXI error
    BAD_WQE = 33
    BAD_PACKET = 34
    ILLEGAL_INSTRUCTION = 35
    BAD_CORE_ACCESS = 36  # the firmware used a misaligned or unmapped address
    TIMED_OUT = 37  # the control block's watchdog saw no progress
    OVER_CAPACITY = 38  # a count in memory was larger than the room for it
    NO_GRID = 39  # a packet holds a compute task, but the chip has no task port
    TASK_FAILED = 40  # the grid said so


class Tag(data.Struct):
    """Returned unchanged in the completion. A NIC used alone takes any 24 bits."""

    entry: 16  # the engine's own name for the WQE
    engine: 8  # filled in by the on-chip network, to route the completion


class Verb(enum.IntEnum, shape=3):
    SEND = 0
    SEND_IMM = 1
    WRITE = 2
    WRITE_IMM = 3
    RECV = 4
    RECV_WRITE_IMM = 5  # only in completions, and only with `QpPolicy.report_write_imm`


class WorkRequest(data.Struct):
    """The express doorbell: the request itself, so that the NIC reads no ring from memory."""

    verb: Verb
    qp: 16
    tag: Tag
    length: 32
    local_address: 64
    remote_address: 64
    rkey: 32
    immediate: 32


class Completion(data.Struct):
    """Every work request gets exactly one, in order among its QP's sends or its QP's receives."""

    tag: Tag
    status: Status
    verb: Verb  # of the request, or RECV_WRITE_IMM
    qp: 16
    length: 32  # for a RECV, the bytes that the peer sent or wrote
    has_immediate: 1
    immediate: 32


class RoutedRequest(data.Struct):
    """A work request on the on-chip network."""

    request: WorkRequest
    nic: 8


class Outcome(data.Struct):
    """The part of a completion that an engine keeps in its completion queue."""

    tag: Tag
    status: Status


class Reduction(data.Struct):
    """A REDUCE that the engine has found valid: S = A (op) B. The NMC completes these in order."""

    op: ReduceOp
    dtype: DType
    tag: Tag
    length: 32
    a: 64
    b: 64
    s: 64


def _extended(layout: Any, **fields: Any) -> data.StructLayout:
    """`layout`, with more fields above its own. Zero in all of them means what `layout` does."""
    return data.StructLayout(data.Layout.cast(layout).members | fields)


# The blocks of a chip pass these. A block that is used alone does so only if it is built with
# `extended=True`, because a wider input would float in an existing wrapper.

ExtendedWorkRequest = _extended(WorkRequest, signals=1, flag_address=64, flag_rkey=32)
"""A WRITE that `signals` is followed by a WRITE of the 4 bytes of `immediate`, little-endian, to
`flag_address`. If its `length` is 0, only that second one is sent. The two have one completion."""

ExtendedRoutedRequest = data.StructLayout({"request": ExtendedWorkRequest, "nic": 8})

ExtendedReduction = _extended(Reduction, count=6, place=5, stride=32)
"""With a `count` of 3 or more, operand `place` is at `a`, and the rest `stride` apart from `b`."""
