"""Decides whether a WQE is valid, and which unit carries it out."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._handled import require_handled
from rtl.spec.wqe import (
    ALTERNATE_ALIGNMENT,
    ALTERNATES,
    ELEMENT_BYTES,
    FLAG_BYTES,
    FLAG_PAGE_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    MAX_LENGTH,
    MODES,
    MOVE_ONLY_DTYPES,
    NETWORK_OPCODES,
    SIZING_FIELDS,
    SLICES,
    Compare,
    DType,
    Flow,
    Mode,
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


def _address_bits(size: int) -> int:
    return (size - 1).bit_length()


def _misaligned(value: Value, size: int) -> Value:
    return value[: _address_bits(size)].any()


def _has_mode(wqe: Any, modes: int) -> Value:
    return (Value.cast(wqe.mode) & int(modes)).any()


class Checker(wiring.Component):
    """Latency 1. `index` is the WQE's place in its subgraph.

    `counted` says that the run has a launch counter. `operands` is the most that a REDUCE may have.
    Unless the checker is `extended`, it takes the fields of those two features, and of sized WQEs,
    for spare ones.
    """

    wqe: In(Wqe)
    index: In(32)
    counted: In(1)
    enable: In(1)
    route: Out(Route)
    bad: Out(1)

    def __init__(self, *, nics: int, qps: int, operands: int = 2, extended: bool = False) -> None:
        self._nics = nics
        self._qps = qps
        self._operands = operands
        self._extended = extended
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
        offsets = Signal(_address_bits(max(ELEMENT_BYTES.values())))  # their low bits
        stride = Mux(wqe.count.any(), wqe.value, 0)
        m.d.comb += offsets.eq(wqe.length | wqe.source | wqe.operand | wqe.target | stride)
        with m.Switch(wqe.dtype):
            for dtype, size in ELEMENT_BYTES.items():
                with m.Case(dtype):
                    move_only = dtype in MOVE_ONLY_DTYPES
                    m.d.comb += unreducible.eq(move_only | _misaligned(offsets, size))

        sized = _has_mode(wqe, Mode.SIZED)

        # Each is: whether the rule applies, and whether the WQE breaks it.
        rules = [
            (1, ~_is_one_of(wqe.opcode, Opcode)),
            (1, (wqe.flow & (0xFF ^ sum(Flow))).any()),
            (1, wqe.wqe_sync > self.index),
            (1, wqe.spare0.any() & ~sized),
            (1, wqe.spare1.any()),
            (1, wqe.spare2.any() & ~sized),
            (route.nic | route.nmc, wqe.length > MAX_LENGTH),
            (route.nic, (wqe.nic >= self._nics) | (wqe.qp >= self._qps)),
            (route.nmc, ~_is_one_of(wqe.dtype, DType) | ~_is_one_of(wqe.op, ReduceOp)),
            (route.nmc, (wqe.op != ReduceOp.COPY) & unreducible),
            (route.set, _misaligned(wqe.target, FLAG_BYTES)),
            (route.wait, _misaligned(wqe.source, FLAG_BYTES)),
            (route.wait, ~_is_one_of(wqe.compare, Compare) & ~_has_mode(wqe, Mode.SIGNAL)),
        ]
        if self._extended:
            rules += self._extended_rules(m) + self._sizing_rules(sized)
        else:
            rules.append((1, Cat(wqe.mode, wqe.count, wqe.place, wqe.alternate).any()))
        broken = Signal(len(rules), reset_less=True)
        with m.If(self.enable):
            m.d.sync += broken.eq(Cat(breaks for _, breaks in rules))
        m.d.comb += self.bad.eq(Cat(broken[n] & rule[0] for n, rule in enumerate(rules)).any())
        return m

    def _extended_rules(self, m: Module) -> list[tuple[Any, Value]]:
        wqe, route = self.wqe, self.route
        allowed = Signal(len(Value.cast(wqe.mode)))
        with m.If(self.counted), m.Switch(wqe.opcode):
            for opcode, modes in MODES.items():
                with m.Case(opcode):
                    m.d.comb += allowed.eq(modes.value)

        signals, alternates = _has_mode(wqe, Mode.SIGNAL), _has_mode(wqe, sum(ALTERNATES.values()))
        has_count = (wqe.op != ReduceOp.COPY) & wqe.count.any()
        first_flag = wqe.source[_address_bits(LAUNCH_FLAG_BYTES) : _address_bits(FLAG_PAGE_BYTES)]
        return [
            (1, (Value.cast(wqe.mode) & ~allowed).any()),
            (1, alternates & _misaligned(wqe.alternate, ALTERNATE_ALIGNMENT)),
            (route.nmc, has_count & ((wqe.count == 1) | (wqe.count > self._operands))),
            (route.nmc, has_count & (wqe.place >= wqe.count)),
            (route.nic, signals & _misaligned(wqe.operand, LAUNCH_FLAG_BYTES)),
            (route.set, signals & _misaligned(wqe.target, LAUNCH_FLAG_BYTES)),
            (route.wait, signals & _misaligned(wqe.source, LAUNCH_FLAG_BYTES)),
            (route.wait, signals & ((wqe.count == 0) | (wqe.count > MAX_AWAITED_FLAGS))),
            (route.wait, signals & (first_flag + wqe.count > FLAG_PAGE_BYTES // LAUNCH_FLAG_BYTES)),
        ]

    def _sizing_rules(self, sized: Value) -> list[tuple[Any, Value]]:
        wqe = self.wqe
        address, first, omitted = (
            wqe[SIZING_FIELDS[name]] for name in ("count_address", "first_slice", "omitted_slices")
        )
        return [
            (1, ~sized & _has_mode(wqe, Mode.CAPPED)),
            (self.route.nmc, sized & (wqe.op != ReduceOp.COPY)),
            (1, sized & (_misaligned(address, FLAG_BYTES) | ~_is_one_of(wqe.dtype, DType))),
            (1, sized & (wqe.length > MAX_LENGTH)),
            (1, sized & (first + omitted >= SLICES)),
        ]
