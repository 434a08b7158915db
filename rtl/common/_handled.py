"""Keeps the hardware in step with the enums of rtl/spec."""

from collections.abc import Iterable
from enum import Enum


def require_handled(unit: str, members: Iterable[Enum], handled: Iterable[Enum]) -> None:
    """Stops elaboration if `unit` has no logic for one of `members`.

    The WQE checker admits every member of the spec's enums. A unit that did not know one of them
    would treat it as another, and report success.
    """
    known = set(handled)
    for member in members:
        if member not in known:
            name = f"{type(member).__name__}.{member.name}"
            raise NotImplementedError(f"{name} is in rtl/spec, but {unit} does not handle it")
