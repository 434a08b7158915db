"""Elaborates a design with its checks, and finds its parts, checks and signals by name."""

from dataclasses import dataclass
from unittest.mock import patch

from amaranth import Module, Signal, Value
from amaranth.hdl import Fragment, MemoryInstance
from amaranth.lib import data, wiring

from rtl.common._checks import SUBMODULE, Kind


@dataclass(frozen=True, eq=False)
class Stated:
    """A guarantee or an expectation of one unit in a design."""

    kind: Kind
    text: str
    holds: Signal
    path: tuple[str, ...]
    """The names of the submodules that lead to the unit."""

    def __str__(self):
        return f"{'.'.join(self.path)}: {self.text}" if self.path else self.text


class Hierarchy:
    """A `CheckingPlatform`. `units` has every unit of the design, by its path."""

    def __init__(self, design):
        self._added, self._views = [], {}
        make_view = data.View.__init__

        def note_view(view, layout, target):
            make_view(view, layout, target)
            self._views.setdefault(id(target), view)

        with patch.object(data.View, "__init__", note_view):
            self.fragment = Fragment.get(design, self)
        self.fragments = dict(walk(self.fragment))
        origins = [(o, path) for path, part in walk(self.fragment) for o in part.origins or ()]
        paths = {id(origin): path for origin, path in origins}
        self.units = {path: o for o, path in origins if not isinstance(o, Module)}
        self.checks = [
            Stated(check.kind, check.text, holds, paths[id(check.owner)])
            for check, holds in self._added
        ]

    def add_check(self, m, check):
        if check.kind is not Kind.COVER:  # those are for simulation, at full size
            holds = Signal(name="holds")
            m.d.comb += holds.eq(check.condition)
            self._added.append((check, holds))

    def signals(self, path, name):
        """Those of this name that the unit at `path` or its checks drive, in the order made."""
        driven = {s.duid: s for part in self._own(path) for s in signals_of(part) if s.name == name}
        return [self._views.get(id(signal), signal) for _, signal in sorted(driven.items())]

    def rams(self, path):
        parts = (part for owner in self._own(path) for part, _, _ in owner.subfragments)
        return [part for part in parts if isinstance(part, MemoryInstance)]

    def override(self, target, value):
        """Breaks the design: `target`, which is a signal or part of one, takes `value` instead."""
        (signal,) = Value.cast(target)._lhs_signals()
        for part in self.fragments.values():
            for domain, statements in part.statements.items():
                if signal in statements._lhs_signals():
                    part.add_statements(domain, target.eq(value))
                    return
        raise LookupError(f"nothing drives {signal.name}")

    def _own(self, path):
        return [self.fragments[p] for p in (path, (*path, SUBMODULE)) if p in self.fragments]


def inputs_of(unit):
    members = unit.signature.flatten(unit)
    inputs = (Value.cast(value) for _, member, value in members if member.flow == wiring.In)
    return [value for value in inputs if isinstance(value, Signal)]


def walk(fragment, path=()):
    yield path, fragment
    for index, (part, name, _) in enumerate(fragment.subfragments):
        yield from walk(part, (*path, name or f"unnamed{index}"))


def signals_of(fragment):
    """The signals that a fragment's own statements drive."""
    return [signal for domain in fragment.statements.values() for signal in domain._lhs_signals()]
