"""Decides whether a WQE is valid, and which unit carries it out."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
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

_Rules = dict[str, tuple[Any, Value]]
"""By what is wrong with a WQE: whether the rule applies to it, and whether it breaks the rule."""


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

        rules: _Rules = {
            "an unknown opcode": (1, ~_is_one_of(wqe.opcode, Opcode)),
            "unknown flow control": (1, (wqe.flow & (0xFF ^ sum(Flow))).any()),
            "a wqe_sync before its subgraph": (1, wqe.wqe_sync > self.index),
            "bits in spare0": (1, wqe.spare0.any() & ~sized),
            "bits in spare1": (1, wqe.spare1.any()),
            "bits in spare2": (1, wqe.spare2.any() & ~sized),
            "too great a length": (route.nic | route.nmc, wqe.length > MAX_LENGTH),
            "an unknown NIC or QP": (route.nic, (wqe.nic >= self._nics) | (wqe.qp >= self._qps)),
            "an unknown type": (route.nmc, ~_is_one_of(wqe.dtype, DType)),
            "an unknown operation": (route.nmc, ~_is_one_of(wqe.op, ReduceOp)),
            "operands that cannot be reduced": (route.nmc, (wqe.op != ReduceOp.COPY) & unreducible),
            "a misaligned word to set": (route.set, _misaligned(wqe.target, FLAG_BYTES)),
            "a misaligned word to wait for": (route.wait, _misaligned(wqe.source, FLAG_BYTES)),
            "an unknown comparison": (
                route.wait,
                ~_is_one_of(wqe.compare, Compare) & ~_has_mode(wqe, Mode.SIGNAL),
            ),
        }
        if self._extended:
            rules |= self._extended_rules(m) | self._sizing_rules(sized)
        else:
            later_fields = Cat(wqe.mode, wqe.count, wqe.place, wqe.alternate)
            rules["bits in an extended engine's fields"] = 1, later_fields.any()
        broken = Signal(len(rules), reset_less=True)
        faults = Signal(len(rules))
        with m.If(self.enable):
            m.d.sync += broken.eq(Cat(breaks for _, breaks in rules.values()))
        m.d.comb += [
            faults.eq(broken & Cat(applies for applies, _ in rules.values())),
            self.bad.eq(faults.any()),
        ]
        self._check(Checks(m, platform), list(rules), faults)
        return m

    def _extended_rules(self, m: Module) -> _Rules:
        wqe, route = self.wqe, self.route
        allowed = Signal(len(Value.cast(wqe.mode)))
        with m.If(self.counted), m.Switch(wqe.opcode):
            for opcode, modes in MODES.items():
                with m.Case(opcode):
                    m.d.comb += allowed.eq(modes.value)

        signals, alternates = _has_mode(wqe, Mode.SIGNAL), _has_mode(wqe, sum(ALTERNATES.values()))
        has_count = (wqe.op != ReduceOp.COPY) & wqe.count.any()
        first_flag = wqe.source[_address_bits(LAUNCH_FLAG_BYTES) : _address_bits(FLAG_PAGE_BYTES)]
        flags_in_a_page = FLAG_PAGE_BYTES // LAUNCH_FLAG_BYTES

        def misplaced(flag: Value) -> Value:
            return signals & _misaligned(flag, LAUNCH_FLAG_BYTES)

        return {
            "a mode that it may not have": (1, (Value.cast(wqe.mode) & ~allowed).any()),
            "a misaligned alternate": (
                1,
                alternates & _misaligned(wqe.alternate, ALTERNATE_ALIGNMENT),
            ),
            "too few or too many operands": (
                route.nmc,
                has_count & ((wqe.count == 1) | (wqe.count > self._operands)),
            ),
            "a place beyond its operands": (route.nmc, has_count & (wqe.place >= wqe.count)),
            "a misaligned flag at the peer": (route.nic, misplaced(wqe.operand)),
            "a misaligned flag to raise": (route.set, misplaced(wqe.target)),
            "misaligned flags to wait for": (route.wait, misplaced(wqe.source)),
            "too few or too many flags": (
                route.wait,
                signals & ((wqe.count == 0) | (wqe.count > MAX_AWAITED_FLAGS)),
            ),
            "flags that cross a page": (
                route.wait,
                signals & (first_flag + wqe.count > flags_in_a_page),
            ),
        }

    def _sizing_rules(self, sized: Value) -> _Rules:
        wqe = self.wqe
        address, first, omitted = (
            wqe[SIZING_FIELDS[name]] for name in ("count_address", "first_slice", "omitted_slices")
        )
        return {
            "a cap but no size": (1, ~sized & _has_mode(wqe, Mode.CAPPED)),
            "a size on a reduction": (self.route.nmc, sized & (wqe.op != ReduceOp.COPY)),
            "a misaligned count": (1, sized & _misaligned(address, FLAG_BYTES)),
            "a count of an unknown type": (1, sized & ~_is_one_of(wqe.dtype, DType)),
            "too long a range": (1, sized & (wqe.length > MAX_LENGTH)),
            "no slices": (1, sized & (first + omitted >= SLICES)),
        }

    def _check(self, checks: Checks, rules: list[str], faults: Signal) -> None:
        checked = checks.past(self.enable)
        checks.guarantee(
            "a WQE that passes goes to exactly one unit",
            sum(self.route.as_value()) == 1,
            when=checked & ~self.bad,
        )
        for number, rule in enumerate(rules):
            checks.cover(f"a WQE's only fault is {rule}", checked & (faults == 1 << number))
