"""Checks what is asked of the compiler, and finds each collective its tuning."""

from collections.abc import Callable

from hccl_compiler._names import choose_name
from hccl_compiler.algorithms import BUILT_IN, algorithms_for
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.passes.assembly import Assembly
from hccl_compiler.passes.chunking import Problem
from hccl_compiler.passes.tuning import Tuning, best_of, tune, tune_all
from hccl_compiler.plan import Algorithm, Plan

AlgorithmLike = str | Algorithm | Callable[[Plan], None]


class Chooser:
    """Tunes a collective that repeats again only once the room for scratch space has shrunk."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._tunings: dict[tuple[object, ...], Tuning] = {}

    def tuning(
        self, problem: Problem, algorithm: Algorithm | None, chunk_bytes: int | None
    ) -> Tuning:
        room = self._assembly.allocator.spare("hbm") + self._assembly.scratch.free_bytes("hbm")
        # A user's algorithm may not be hashable. Its tuning keeps it alive, and so its id unique.
        alike = problem.collective, id(algorithm), chunk_bytes, f"{room:.2g}"
        if alike not in self._tunings:
            self._tunings[alike] = choose_tuning(problem, algorithm, chunk_bytes, room)
        return self._tunings[alike]


def is_custom(algorithm: Algorithm | None) -> bool:
    return algorithm is not None and algorithm not in BUILT_IN.values()


def check_request(collective: Collective, memory: str, chunk_bytes: int | None) -> None:
    collective.validate()
    if memory not in ("hbm", "sram"):
        raise HcclError(f"memory must be hbm or sram, not {memory!r}")
    if chunk_bytes is not None and not chunk_bytes >= collective.element_bytes:
        raise HcclError(f"a chunk of {chunk_bytes} bytes cannot hold an element")


def resolve_algorithm(algorithm: AlgorithmLike) -> Algorithm | None:
    """None stands for `auto`."""
    if isinstance(algorithm, Algorithm):
        return algorithm
    if not isinstance(algorithm, str):
        return Algorithm(getattr(algorithm, "__name__", "custom"), algorithm)
    return BUILT_IN.get(choose_name("algorithm", algorithm, ("auto", *BUILT_IN)))


def choose_tuning(
    problem: Problem, algorithm: Algorithm | None, chunk_bytes: int | None, room: int
) -> Tuning:
    kind = problem.collective.kind
    what = f"{kind} on {problem.members} ranks"
    if algorithm is not None and kind not in algorithm.kinds:
        names = ", ".join(("auto", *algorithms_for(kind)))
        raise HcclError(f"{algorithm.name} cannot perform {kind}; choose from {names}")
    try:
        if algorithm is None:
            return best_of(tune_all(problem, chunk_bytes, room, only_rivals=True))
        return tune(problem, algorithm, chunk_bytes, room)
    except HcclError as error:
        by = f" by {algorithm.name}" if algorithm else ""
        raise HcclError(f"cannot compile {what}{by}: {error}") from None
