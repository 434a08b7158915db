"""RAM that maps to a block RAM with nothing around it."""

from collections.abc import Iterable
from typing import Any

from amaranth import Value
from amaranth.lib import memory


def plain_ram(shape: Any, depth: int, init: Iterable[int] = ()) -> memory.Memory:
    """For a user that ignores what it reads from a word in the cycle in which that is written.

    Synthesis would otherwise make such a read give the old word, by a bypass behind the RAM's
    slow output. Simulators give the old word either way, so the user must check the rule with
    `_collides`.
    """
    attributes: dict[str, Any] = {"no_rw_check": 1}
    return memory.Memory(shape=shape, depth=depth, init=init, attrs=attributes)


def _collides(write: Any, read: Any) -> Value:
    """High while a RAM's port reads the word that another writes."""
    return write.en.any() & read.en & (write.addr == read.addr)
