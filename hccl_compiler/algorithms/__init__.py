"""The built-in algorithms. docs/compiler.md compares them."""

from hccl_compiler.algorithms import flat, hierarchical
from hccl_compiler.collective import Kind

BUILT_IN = {
    algorithm.name: algorithm
    for algorithm in (
        flat.DIRECT,
        flat.RING,
        flat.HALVING_DOUBLING,
        flat.TREE,
        flat.ONE_SHOT,
        hierarchical.HIERARCHICAL,
        hierarchical.SPREAD,
    )
}
"""In the order that `auto` prefers among equals."""


def algorithms_for(kind: Kind) -> tuple[str, ...]:
    """The names of the built-in algorithms that can perform `kind`."""
    return tuple(name for name, algorithm in BUILT_IN.items() if kind in algorithm.kinds)
