"""Imports algorithms in MSCCL's XML, as msccl-tools and RCCL write it. See docs/msccl.md."""

from dataclasses import replace
from os import PathLike

from hccl_compiler import verifier
from hccl_compiler._kinds import ROOTED, parse_kind
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, read_algorithm
from hccl_compiler.msccl._collective import chunks_in_block, kind_of, root_of
from hccl_compiler.msccl._lowering import Lowering
from hccl_compiler.msccl._xml import parse_xml
from hccl_compiler.program import Program
from hccl_compiler.system import System
from hccl_compiler.text import read_text
from rtl.spec.wqe import DType, ReduceOp

__all__ = ["MAX_FILE_BYTES", "import_msccl"]

MAX_FILE_BYTES = 32 << 20


def import_msccl(
    path: str | PathLike[str],
    system: System,
    *,
    count: int | None = None,
    size: int | None = None,
    kind: Kind | str | None = None,
    dtype: DType | str = DType.FP32,
    op: ReduceOp | str = ReduceOp.SUM,
    root: int | None = None,
    in_place: bool | None = None,
    memory: Tier = "hbm",
    verify: bool = True,
) -> Program:
    """A program that runs the file's algorithm, on as many ranks as the file has GPUs.

    Give either `count`, as `Collective` means it, or `size`, in bytes as nccl-tests means it,
    which is rounded down to what the file can divide. `kind` names the collective of a file that
    calls it `custom`. `root` is by default the one that the algorithm shows, or else rank 0. The
    collective is out of place if the file allows that, unless `in_place` says otherwise.

    Raises `HcclError` for a file that is malformed or does not fit the system, and with `verify`,
    for one that races, deadlocks or is wrong.
    """
    if (count is None) == (size is None):
        raise HcclError("give either a count or a size")
    wanted = None if kind is None else parse_kind(kind)
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        algorithm = read_algorithm(parse_xml(text))
        kind, in_place = kind_of(algorithm, wanted), _placement(algorithm, in_place)
        shown_root = root_of(algorithm, kind, in_place)
        collective = Collective(
            kind=kind,
            group=range(len(algorithm.gpus)),
            count=count or 0,
            dtype=dtype,
            op=op,
            root=(shown_root or 0) if root is None else root,
            in_place=in_place,
        )
        collective.validate()
        if size is not None:
            collective = _sized(collective, size, chunks_in_block(algorithm, kind))
        lowering = Lowering(algorithm, collective, system, memory)
    except HcclError as error:
        raise HcclError(f"{path}: {error}") from None
    try:
        if verify:
            verifier.verify(lowering.program)
    except verifier.VerificationError as error:
        where = "" if error.wqe is None else f"{lowering.origins[error.wqe]}: "
        message = f"{path}: {where}{error}"
        if kind in ROOTED and shown_root != collective.root and str(error).startswith("wrong"):
            truth = "does not show its own" if shown_root is None else f"has root {shown_root}"
            message += f" (this is with root {collective.root}, and the algorithm {truth})"
        raise verifier.VerificationError(message, error.rank, error.wqe) from None
    return lowering.program


def _placement(algorithm: Algorithm, in_place: bool | None) -> bool:
    if in_place is None:
        return not algorithm.out_of_place
    if not (algorithm.in_place if in_place else algorithm.out_of_place):
        raise HcclError(f"the algorithm does not run {'in' if in_place else 'out of'} place")
    return in_place


def _sized(collective: Collective, size: int, chunks: int) -> Collective:
    """Each member's share is rounded down to `chunks` equal chunks."""
    alignment = chunks * collective.element_bytes
    sized = Collective.of_size(
        collective.kind, collective.group, size, dtype=collective.dtype, alignment=alignment
    )
    sized.validate()
    return replace(collective, count=sized.count)
