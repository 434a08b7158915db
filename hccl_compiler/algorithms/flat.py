"""Algorithms that treat all ranks alike, wherever they are."""

from hccl_compiler.algorithms import trees
from hccl_compiler.collective import Kind
from hccl_compiler.plan import Algorithm, Plan


def _direct(plan: Plan) -> None:
    if plan.reduces or plan.shares:
        _around_owner(plan, trees.star(plan.ranks))
    else:
        plan.copy(plan.owner, plan.destination)


def _ring(plan: Plan) -> None:
    n = plan.ranks
    if plan.reduces or plan.shares:
        _around_owner(plan, trees.chain(n))
        return
    distance = (plan.destination - plan.owner) % n
    for hop in range(distance.max(initial=0)):
        rank = plan.owner + hop
        plan.copy(rank % n, (rank + 1) % n, where=hop < distance)


def _halving_doubling(plan: Plan) -> None:
    n = plan.ranks
    if plan.reduces or plan.shares:
        _around_owner(plan, trees.binomial(n))
        return
    rank, distance = plan.owner, (plan.destination - plan.owner) % n
    for bit in reversed(range((n - 1).bit_length())):  # Bruck's algorithm
        onward = (rank + (distance & 1 << bit)) % n
        plan.copy(rank, onward)
        rank = onward


def _tree(plan: Plan) -> None:
    """With two owners half the ranks apart, the leaves of one tree are the inside of the other."""
    n, owner, tree = plan.ranks, plan.owner, trees.binary(plan.ranks)
    if plan.reduces:
        for child, parent in tree:
            plan.reduce((owner + child) % n, (owner + parent) % n)
    if plan.shares:
        for child, parent in reversed(tree):
            plan.copy((owner + parent) % n, (owner + child) % n)


def _one_shot(plan: Plan) -> None:
    plan.reduce(plan.rank, plan.rank[:, None])


def _around_owner(plan: Plan, tree: trees.Tree) -> None:
    """Reduces along the tree's mirror image, so that both phases send to the same peers."""
    n, owner = plan.ranks, plan.owner
    if plan.reduces:
        for child, parent in tree:
            plan.reduce((owner - child) % n, (owner - parent) % n)
    if plan.shares:
        for child, parent in reversed(tree):
            plan.copy((owner + parent) % n, (owner + child) % n)


DIRECT = Algorithm("direct", _direct)
RING = Algorithm("ring", _ring)
HALVING_DOUBLING = Algorithm("halving_doubling", _halving_doubling)
TREE = Algorithm(
    "tree",
    _tree,
    frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST, Kind.BARRIER}),
    chunks=lambda kind, rack: 2 if kind == Kind.ALL_REDUCE else 1,
)
ONE_SHOT = Algorithm(
    "one_shot", _one_shot, frozenset({Kind.ALL_REDUCE, Kind.BARRIER}), chunks=lambda kind, rack: 1
)
