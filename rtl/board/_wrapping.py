"""What the wrappers of an export share."""

from collections.abc import Iterable
from typing import Any

from amaranth import Module
from amaranth.lib.wiring import Out, connect, flipped


def forward(m: Module, inside: Any, outside: Any, *, but: Iterable[str] = ()) -> None:
    """Connects each member of `inside` to the member of the wrapper that has the same name."""
    for name, member in inside.signature.members.items():
        if name in but:
            continue
        inner, outer = getattr(inside, name), getattr(outside, name)
        for near, far in zip(inner, outer, strict=True) if member.dimensions else [(inner, outer)]:
            if member.is_signature:
                connect(m, near, flipped(far))
            else:
                m.d.comb += far.eq(near) if member.flow == Out else near.eq(far)
