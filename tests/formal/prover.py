"""Proves a unit's checks, and further claims about it.

The unit's inputs are free in every cycle, but for its own expectations, which are assumed. Every
other check inside it is proved, the expectations of its parts included. A proof may add no
assumption about a neighbour, only a `limit` on sizes.

A claim is proved by induction if it can be: it holds in the first cycles after a reset, and in any
cycle that follows a few in which all claims held. That takes seconds, but needs lemmas which say
what the registers hold. Whatever is left goes to ABC's PDR, which needs none, but is slow to find
a sum.
"""

from dataclasses import dataclass
from unittest.mock import patch

from amaranth import Cat, Module, Signal, Value

from rtl.common import _bus_checks
from rtl.common._checks import Checks, Kind
from rtl.common.replicate import mark_used
from sim.tools.process import ToolError
from tests.formal.hierarchy import Hierarchy, inputs_of
from tests.formal.solver import Circuit

_SEARCH_CYCLES = 50


class Refuted(AssertionError):
    """A claim can fail after a reset."""


class Unproved(AssertionError):
    """The solver gave up. Most likely a lemma is missing."""


class Vacuous(AssertionError):
    """The assumptions and limits rule out a case that the proof is meant to cover."""


@dataclass(frozen=True, eq=False)
class _Statement:
    text: str
    condition: Value


def every_check(check):
    return True


def saying(*words):
    """Chooses the checks that have any of `words` in their text."""
    return lambda check: any(each in check.text for each in words)


class Proof(Checks):
    """State claims with `guarantee`, and at least one `cover`, and then `run` it.

    A proof of part of a large unit chooses the checks that it `proves`, and the expectations that
    it `assumes`. The checks of a memory port remember `bursts` bursts. A claim that spans several
    cycles needs an induction of as great a `depth`.
    """

    def __init__(self, unit, *, proves=every_check, assumes=every_check, bursts=4, depth=2):
        with patch.multiple(_bus_checks, TRACKED_BURSTS=bursts, COUNT_BITS=10):
            self.design = Hierarchy(unit)
        self.unit, self._depths = unit, (1, depth)
        own = [c for c in self.design.checks if c.kind is Kind.EXPECTATION and not c.path]
        self.assumed = [check for check in own if assumes(check)]
        self.proved = [check for check in self.design.checks if check not in own and proves(check)]
        self._given = [check.holds for check in self.assumed]
        self._claims = [_Statement(str(check), check.holds) for check in self.proved]
        self._covers = []
        self._inputs = inputs_of(unit)
        self._top = Module()
        self._top.submodules.unit = self.design.fragment
        mark_used(self._top)
        super().__init__(self._top, self)

    def add_check(self, m, check):
        if check.kind is Kind.EXPECTATION:
            raise ValueError(f"state '{check.text}' in the RTL, where simulations check it")
        statements = self._covers if check.kind is Kind.COVER else self._claims
        statements.append(_Statement(check.text, self.named("holds", check.condition)))

    def lemma(self, text, condition, *, when=1):
        """A claim that matters only as a step towards others."""
        self.guarantee(f"lemma: {text}", condition, when=when)

    def limit(self, condition):
        """Keeps the proof to small sizes, which the manual must give."""
        self._given.append(condition)

    def free(self, shape=1):
        """A value that the solver chooses anew in every cycle."""
        self._inputs.append(Signal(shape, name="free"))
        return self._inputs[-1]

    def named(self, name, value, shape=None):
        signal = Signal(Value.cast(value).shape() if shape is None else shape, name=name)
        self.m.d.comb += signal.eq(value)
        return signal

    def part(self, path):
        return self.design.units[_steps(path)]

    def rams(self, path):
        return self.design.rams(_steps(path))

    def signal(self, path, index=0):
        """A signal inside the unit, such as "splitter.busy". `index` chooses among namesakes."""
        *owner, name = _steps(path)
        if found := self.design.signals(tuple(owner), name)[index:]:
            return found[0]
        raise LookupError(f"{type(self.unit).__name__} has no signal {path}")

    def in_state(self, *names, path=""):
        machine = self.design.fragments[_steps(path)].generated["fsm"]
        return machine.state.matches(*(machine.encoding[name] for name in names))

    def run(self, folder):
        """Proves every claim for all time, and reaches every cover."""
        circuit, claims, steps, covers = self._circuit(folder)
        left = list(claims)
        for depth in self._depths:
            if left:
                self._refute(circuit, circuit.rises_within(left, depth))
                failed = circuit.all_from_any_state([steps[index] for index in left], depth)
                left = [steps.index(step) for step in failed]
        if left:
            self._refute(circuit, self._search(circuit, left, steps))

        reached = circuit.all_within(covers, _SEARCH_CYCLES)
        if missed := [self._covers[covers.index(n)].text for n in covers if n not in reached]:
            raise Vacuous(f"cannot reach: {'; '.join(missed)}")

    def refutes(self, text, folder):
        """Whether the one claim that has `text` in it fails soon after a reset."""
        (index,) = (n for n, c in enumerate(self._claims) if text in c.text)
        circuit, *_ = self._circuit(folder)
        return circuit.rises_within([index], _SEARCH_CYCLES) is not None

    def _refute(self, circuit, broken):
        if broken is not None:
            raise Refuted(f"{self._claims[broken].text}; see {circuit.waves(broken)}")

    def _search(self, circuit, left, steps):
        try:
            return circuit.ever_rises(left)
        except ToolError as error:
            texts = "\n".join(self._claims[index].text for index in left)
            waves = circuit.waves(steps[left[0]], from_any_state=self._depths[-1])
            advice = f"These do not follow by induction. {waves} shows why the first does not."
            raise Unproved(f"{advice}\n{texts}") from error

    def _circuit(self, folder):
        """Also gives its outputs: where a claim fails, where it is the first to, and the covers."""
        assert self._claims and self._covers
        allowed = self._so_far("allowed", Cat(self._given).all())
        all_hold = self._so_far("all_hold", Cat(claim.condition for claim in self._claims).all())
        failures = [allowed & ~claim.condition for claim in self._claims]
        failed_before = self.past(~all_hold)
        steps = [failure & ~failed_before for failure in failures]
        outputs = failures + steps + [allowed & cover.condition for cover in self._covers]
        indices, count = range(len(outputs)), len(failures)
        circuit = Circuit(self._top, self._inputs, outputs, folder)
        return circuit, indices[:count], indices[count : 2 * count], indices[2 * count :]

    def _so_far(self, name, condition):
        always = Signal(name=name)
        self.m.d.comb += always.eq(condition & ~self.past(~always))
        return always


def _steps(path):
    return tuple(step for step in path.split(".") if step)
