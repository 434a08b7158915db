"""What docs/nmc.md says of the NMC's ports, as checks and cover points."""

from typing import Any

from amaranth import Cat, Mux, Signal, Value

from rtl.common._bus_checks import check_axi_read, check_axi_write
from rtl.common._checks import Checks
from rtl.common.aligner import lane_bits
from rtl.common.buses import AxiResponse
from rtl.common.streams import fires
from rtl.nmc._tiler import TILE_BEATS
from rtl.spec.config import NmcConfig
from rtl.spec.work import Status
from rtl.spec.wqe import ELEMENT_BYTES, MOVE_ONLY_DTYPES, DType, ReduceOp

_REDUCIBLE = [dtype for dtype in DType if dtype not in MOVE_ONLY_DTYPES]
_ARITHMETIC = [op for op in ReduceOp if op != ReduceOp.COPY]


def check_ports(checks: Checks, nmc: Any, config: NmcConfig) -> None:
    """For an NMC of any kind."""
    work, done = nmc.work, nmc.done
    check_axi_read(checks, "the NMC's port A", nmc.a)
    check_axi_read(checks, "the NMC's port B", nmc.b)
    check_axi_write(checks, "the NMC's port S", nmc.s)

    job, computes = work.p, work.valid & (work.p.op != ReduceOp.COPY)
    checks.expect("a reduction has a known op", job.op.matches(*ReduceOp), when=work.valid)
    checks.expect(
        "a sum, min or max is of a type that can be reduced",
        job.dtype.matches(*_REDUCIBLE),
        when=computes,
    )
    checks.expect(
        "a sum, min or max has whole, aligned elements",
        _is_aligned(job.a | job.b | job.s | job.length, job.dtype),
        when=computes,
    )

    depth = config.queue_depth
    accepted = checks.count("accepted", depth.bit_length() + 1, up=fires(work), down=fires(done))
    checks.guarantee(
        "the NMC takes work exactly while its queue has room", work.ready == (accepted < depth)
    )
    checks.guarantee("the NMC reports only work that it took", accepted != 0, when=done.valid)
    checks.guarantee_stable("the NMC's report", done)
    causes = nmc.busy + nmc.starved + nmc.blocked
    checks.guarantee("at most one of busy, starved and blocked is high", causes <= 1)
    checks.guarantee(
        "an NMC without work is silent",
        ~Cat(causes, nmc.a.ar.valid, nmc.b.ar.valid, nmc.s.aw.valid, nmc.s.w.valid).any(),
        when=accepted == 0,
    )
    _cover_work(checks, work, config.width)
    _cover_outcomes(checks, nmc)


def check_many_operands(checks: Checks, work: Any, config: NmcConfig) -> None:
    """For an extended NMC."""
    job = work.p
    counts = work.valid & (job.op != ReduceOp.COPY) & (job.count > 2)
    checks.expect(
        "a reduction has no more operands than the NMC is built for",
        job.count <= config.operands,
        when=counts,
    )
    if config.operands == 2:
        return
    checks.expect("A's place is among the operands", job.place < job.count, when=counts)
    checks.expect("a stride is of whole elements", _is_aligned(job.stride, job.dtype), when=counts)

    many = Signal()
    checks.m.d.comb += many.eq(counts & work.ready & (job.length != 0))
    for op in _ARITHMETIC:
        for dtype in _REDUCIBLE:
            matches = (job.op == op) & (job.dtype == dtype)
            checks.cover(f"{op.name} of many operands of {dtype.name}", many & matches)
    end, tile_bytes = job.s[: lane_bits(config.width)] + job.length, TILE_BEATS * config.width
    cases = {
        "three operands": job.count == 3,
        "the most operands": job.count == config.operands,
        "A is the first operand": job.place == 0,
        "A is the second operand": job.place == 1,
        "A is the last operand": job.place == job.count - 1,
        "a stride of zero": job.stride == 0,
        "many operands fill a tile exactly": end == tile_bytes,
        "many operands span more than two tiles": end > 2 * tile_bytes,
        "many operands are reduced into A": job.s == job.a,
        "many operands are reduced into one of the strided ones": job.s == job.b,
    }
    for text, case in cases.items():
        checks.cover(text, many & case)
    checks.cover("a COPY has a count", fires(work) & (job.op == ReduceOp.COPY) & (job.count > 2))


def _is_aligned(offset: Value, dtype: Any) -> Value:
    aligned = 0
    for each in _REDUCIBLE:
        aligned = Mux(dtype == each, offset & ELEMENT_BYTES[each] - 1 == 0, aligned)
    return Value.cast(aligned)


def _cover_work(checks: Checks, work: Any, width: int) -> None:
    job = work.p
    moves = Signal()
    checks.m.d.comb += moves.eq(fires(work) & (job.length != 0))
    for op in _ARITHMETIC:
        for dtype in _REDUCIBLE:
            checks.cover(
                f"{op.name} of {dtype.name}", moves & (job.op == op) & (job.dtype == dtype)
            )
    a, b, s = (address[: lane_bits(width)] for address in (job.a, job.b, job.s))
    copies = job.op == ReduceOp.COPY
    cases = {
        "a COPY of an odd length, at an odd distance": copies & job.length[0] & (a ^ s)[0],
        "a COPY of a type that cannot be reduced": copies & job.dtype.matches(*MOVE_ONLY_DTYPES),
        "work within one beat": s + job.length <= width,
        "A starts earlier in its beat than S": ~copies & (a < s),
        "A starts later in its beat than S": ~copies & (a > s),
        "B starts earlier in its beat than S": ~copies & (b < s),
        "B starts later in its beat than S": ~copies & (b > s),
        "S is A": ~copies & (job.s == job.a),
        "S is B": ~copies & (job.s == job.b),
    }
    for text, case in cases.items():
        checks.cover(text, moves & case)
    checks.cover("work of length zero", fires(work) & (job.length == 0))
    checks.cover("work waits for a full queue", work.valid & ~work.ready)


def _cover_outcomes(checks: Checks, nmc: Any) -> None:
    done = nmc.done
    failed_last = Signal()
    with checks.m.If(fires(done)):
        checks.m.d.sync += failed_last.eq(done.p.status != Status.SUCCESS)
    for status in (Status.SUCCESS, Status.MEMORY_ERROR):
        checks.cover(f"work ends with {status.name}", fires(done) & (done.p.status == status))
    succeeds = fires(done) & (done.p.status == Status.SUCCESS)
    checks.cover("work succeeds after work that failed", succeeds & failed_last)
    for name, channel in (("A", nmc.a.r), ("B", nmc.b.r), ("S", nmc.s.b)):
        for error in (AxiResponse.SLVERR, AxiResponse.DECERR):
            checks.cover(
                f"port {name} gets {error.name}", fires(channel) & (channel.p.resp == error)
            )
    stalls = {"a report": done, "AR of A": nmc.a.ar, "AR of B": nmc.b.ar}
    for name, channel in (stalls | {"AW": nmc.s.aw, "W": nmc.s.w}).items():
        checks.cover(f"{name} waits to be taken", channel.valid & ~channel.ready)
    checks.cover("work is taken as other work is reported", fires(nmc.work) & fires(done))
    checks.cover("the NMC is starved", nmc.starved)
    checks.cover("the NMC is blocked", nmc.blocked)
