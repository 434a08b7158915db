"""Drives an NMC under cocotb."""

from collections import Counter
from typing import Any

from rtl.spec.work import ExtendedReduction, Outcome, Reduction, Status
from rtl.spec.wqe import DType, ReduceOp
from sim.testbench.bench import Bench
from sim.testbench.memory import Memory
from sim.testbench.streams import StreamSink, StreamSource

__all__ = ["NmcDriver"]


class NmcDriver:
    """Posts reductions, and checks that they complete in order.

    With `memory`, it also attaches the three memory ports; without, they are left to other models.
    `extended` must be what the NMC was built with.
    """

    def __init__(
        self,
        bench: Bench,
        memory: Memory | None = None,
        *,
        stall: float = 0,
        extended: bool = False,
    ) -> None:
        layout = ExtendedReduction if extended else Reduction
        self.work = StreamSource(bench, "work", layout, stall=stall)
        self.done = StreamSink(bench, "done", Outcome, stall=stall)
        self._bench = bench
        self._posted = 0
        self._finished = 0
        if memory is not None:
            self.a = memory.attach_read("a")
            self.b = memory.attach_read("b")
            self.s = memory.attach_write("s")

    def post(
        self,
        op: ReduceOp,
        dtype: DType,
        *,
        a: int,
        b: int = 0,
        s: int,
        length: int,
        **operands: int,
    ) -> None:
        """Queues S = A (op) B on `length` bytes.

        An extended NMC also takes the `count`, `place` and `stride` of its `operands`.
        """
        tag = _tag(self._posted)
        self.work.send(op=op, dtype=dtype, tag=tag, length=length, a=a, b=b, s=s, **operands)
        self._posted += 1

    async def finish(self, *, timeout: int = 100_000) -> list[Status]:
        """Waits for all that was posted since the last call, and returns how each ended."""
        await self._bench.until(lambda: len(self.done.received) >= self._posted, timeout=timeout)
        first, self._finished = self._finished, self._posted
        outcomes: list[Any] = self.done.received[first:]
        if [o.tag.as_bits() for o in outcomes] != [_tag(n) for n in range(first, self._posted)]:
            raise AssertionError("reductions were not reported once each, in order")
        return [Status(outcome.status) for outcome in outcomes]

    def count_events(self) -> Counter[str]:
        """A tally, from now on, of the cycles that are `busy`, `starved` and `blocked`."""
        tally: Counter[str] = Counter()
        ports = {name: self._bench.dut[name] for name in ("busy", "starved", "blocked")}
        self._bench.each_cycle(lambda: tally.update(n for n, port in ports.items() if port.value))
        return tally


def _tag(number: int) -> int:
    """Distinct for distinct numbers, and soon sets every bit."""
    return number * 0x9E3779 % (1 << 24)
