"""Proves a program right from its encoded WQEs alone. docs/verifier.md says what, and how."""

from hccl_compiler._binding import Splits
from hccl_compiler.program import Program
from hccl_compiler.verifier._error import VerificationError

__all__ = ["VerificationError", "verify"]


def verify(
    program: Program, splits: Splits | None = None, *, no_rnr: bool = False, same_bits: bool = False
) -> None:
    """Raise `VerificationError` unless `program` is right on every schedule.

    Its tables and WQEs must be valid and in bounds, it must be free of deadlocks and data races,
    and each of its operations must get exactly the right contributions in each output. If it
    has a launch counter, all that must hold in every launch, however far apart the ranks are.

    A program with dynamic AllToAllvs is proved for `splits`, which are as for `bind`, or else for
    a few samples. Its bounds, and the fault that a count over capacity gives, are proved for all.

    `no_rnr` also requires that every RECV is posted before its message can arrive. `same_bits`
    also requires that all members of an AllReduce add in the same order.
    """
    # Numba takes long to import, and many users of this package only want the exception.
    from hccl_compiler.verifier._proof import prove

    prove(program, splits, no_rnr=no_rnr, same_bits=same_bits)
