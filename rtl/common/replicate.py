"""Lets the Verilog export convert a block once, however many copies of it a design has."""

from typing import Any, Protocol, runtime_checkable

from amaranth.lib import wiring


@runtime_checkable
class BlockLibrary(Protocol):
    """The `platform` under which a design is exported."""

    def instance(self, name: str, block: wiring.Component) -> Any: ...


def replicated(platform: object, name: str, block: wiring.Component) -> Any:
    """The submodule to add for `block`, whose ports are then used as usual.

    All blocks of one `name` in a design must have the same parameters. Amaranth's simulator
    gets the block itself; the export gets an instance of a Verilog module that they all share.
    """
    return platform.instance(name, block) if isinstance(platform, BlockLibrary) else block


def mark_used(block: Any) -> None:
    """For a `BlockLibrary`: Amaranth warns of every block that it did not elaborate itself."""
    block._MustUse__used = True
