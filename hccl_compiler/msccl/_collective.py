"""Works out which collective a file performs, where the file does not simply say.

What is found here is only a claim. The verifier then proves it, or refuses the file.
"""

import re
from collections.abc import Callable

from hccl_compiler._kinds import ROOTED, UNDIVIDED
from hccl_compiler._names import plain
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import KINDS, Algorithm, Step

# The solver of msccl-tools starts a name with its collective, as in "Gather(n=4,root=1)-Ring(n=4)".
_SOLVER_NAME = re.compile(r"(?P<kind>[A-Za-z]+)\(n=[0-9]+(?:,root=(?P<root>[0-9]{1,4}))?\)")
_FROM_ROOT = (Kind.BROADCAST, Kind.SCATTER)
_NOT_IN_CHUNKS = (Kind.ALL_TO_ALL_V, Kind.BARRIER)


def kind_of(algorithm: Algorithm, wanted: Kind | None) -> Kind:
    """The file's collective. The user's word counts only where the file has none."""
    stated = KINDS[algorithm.coll]
    if stated is not None and wanted not in (None, stated):
        raise HcclError(f"it performs {stated}, not {wanted}")
    if wanted in _NOT_IN_CHUNKS:
        raise HcclError(f"an MSCCL algorithm moves equal chunks, so it cannot perform {wanted}")
    solver = _SOLVER_NAME.match(algorithm.name)
    kind = stated or wanted or (KINDS.get(plain(solver["kind"])) if solver else None)
    if kind is None:
        choices = ", ".join(kind for kind in Kind if kind not in _NOT_IN_CHUNKS)
        raise HcclError(
            f"line {algorithm.line}: <algo> has coll={algorithm.coll!r}; supported are {choices}. "
            "If it performs one of those, name it: `mtia run broadcast --msccl FILE`, or `kind=`"
        )
    return kind


def root_of(algorithm: Algorithm, kind: Kind, in_place: bool) -> int | None:
    """No attribute holds the root, but most algorithms show which GPU it must be."""
    if kind not in ROOTED:
        return None

    def gpus_with(test: Callable[[Step], bool]) -> set[int]:
        return {rank for rank, gpu in enumerate(algorithm.gpus) if any(map(test, gpu.steps))}

    # Every GPU but the root must receive what the root spreads, or send what the root collects.
    # And out of place, the root must read its input, or write its output.
    if kind in _FROM_ROOT:
        others = gpus_with(lambda step: step.effect.receives)
        users = gpus_with(lambda step: step.source is not None and step.source.buffer == "i")
    else:
        others = gpus_with(lambda step: step.effect.sends)
        users = gpus_with(lambda step: step.stores_in("o"))
    everyone = set(range(len(algorithm.gpus)))
    solver = _SOLVER_NAME.match(algorithm.name)
    named = {int(solver["root"])} & everyone if solver and solver["root"] else set[int]()
    for candidates in (everyone - others, set[int]() if in_place else users, named):
        if len(candidates) == 1:
            return min(candidates)
    return None


def chunks_in_block(algorithm: Algorithm, kind: Kind) -> int:
    """The chunks in the `count` elements of a collective."""
    gpus, chunks = len(algorithm.gpus), algorithm.chunks
    if kind in UNDIVIDED or _counts_one_share(algorithm, kind):
        return chunks
    if chunks % gpus:
        raise HcclError(f"nchunksperloop={chunks} does not divide among {gpus} GPUs")
    return chunks // gpus


def _counts_one_share(algorithm: Algorithm, kind: Kind) -> bool:
    """In a Gather or a Scatter, RCCL takes `nchunksperloop` to divide one GPU's share, and
    msccl-tools the root's whole buffer. The chunks that pass through the root tell them apart."""
    if kind not in (Kind.GATHER, Kind.SCATTER):
        return False
    through_root = max(
        sum(
            step.chunks
            for step in gpu.steps
            if (step.effect.receives if kind is Kind.GATHER else step.effect.sends)
        )
        for gpu in algorithm.gpus
    )
    gpus = len(algorithm.gpus)
    return through_root >= (gpus - 1) * algorithm.chunks or algorithm.chunks % gpus != 0
