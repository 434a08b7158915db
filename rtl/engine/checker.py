"""Decides whether a WQE is valid, and which unit carries it out."""

from collections.abc import Iterable
from itertools import chain

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._handled import require_handled
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    MAX_LENGTH,
    MOVE_ONLY_DTYPES,
    NETWORK_OPCODES,
    Compare,
    DType,
    Flow,
    Opcode,
    ReduceOp,
    Wqe,
)


class Route(data.Struct):
    """One-hot."""

    nic: 1
    nmc: 1
    set: 1
    wait: 1
    nop: 1


_OPCODES_OF_UNIT = {
    "nic": NETWORK_OPCODES,
    "nmc": (Opcode.REDUCE,),
    "set": (Opcode.SET,),
    "wait": (Opcode.WAIT,),
    "nop": (Opcode.NOP,),
}
"""By the field of `Route`."""


def _is_one_of(value: Value, members: Iterable[int]) -> Value:
    return Value.cast(value).matches(*(int(member) for member in members))


def _misaligned(value: Value, size: int) -> Value:
    return value[: (size - 1).bit_length()].any()


class Checker(wiring.Component):
    """Latency 1. `index` is the WQE's place in its subgraph."""

    wqe: In(Wqe)
    index: In(32)
    enable: In(1)
    route: Out(Route)
    bad: Out(1)

    def __init__(self, *, nics: int, qps: int) -> None:
        self._nics = nics
        self._qps = qps
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        require_handled("the engine's checker", Opcode, chain(*_OPCODES_OF_UNIT.values()))
        require_handled("ELEMENT_BYTES", DType, ELEMENT_BYTES)
        m = Module()
        wqe, route = self.wqe, self.route
        with m.If(self.enable):
            for unit, opcodes in _OPCODES_OF_UNIT.items():
                m.d.sync += route[unit].eq(_is_one_of(wqe.opcode, opcodes))

        unreducible = Signal()
        with m.Switch(wqe.dtype):
            for dtype, size in ELEMENT_BYTES.items():
                with m.Case(dtype):
                    offsets = wqe.length | wqe.source | wqe.operand | wqe.target
                    move_only = dtype in MOVE_ONLY_DTYPES
                    m.d.comb += unreducible.eq(move_only | _misaligned(offsets, size))

        # Each is: whether the rule applies, and whether the WQE breaks it.
        rules = [
            (1, ~_is_one_of(wqe.opcode, Opcode)),
            (1, (wqe.flow & (0xFF ^ sum(Flow))).any()),
            (1, wqe.wqe_sync > self.index),
            (1, wqe.spare0.any()),
            (1, wqe.spare1.any()),
            (1, wqe.spare2.any()),
            (route.nic | route.nmc, wqe.length > MAX_LENGTH),
            (route.nic, (wqe.nic >= self._nics) | (wqe.qp >= self._qps)),
            (route.nmc, ~_is_one_of(wqe.dtype, DType) | ~_is_one_of(wqe.op, ReduceOp)),
            (route.nmc, (wqe.op != ReduceOp.COPY) & unreducible),
            (route.set, _misaligned(wqe.target, FLAG_BYTES)),
            (route.wait, _misaligned(wqe.source, FLAG_BYTES) | ~_is_one_of(wqe.compare, Compare)),
        ]
        broken = Signal(len(rules), reset_less=True)
        with m.If(self.enable):
            m.d.sync += broken.eq(Cat(breaks for _, breaks in rules))
        m.d.comb += self.bad.eq(Cat(broken[n] & rule[0] for n, rule in enumerate(rules)).any())
        return m
