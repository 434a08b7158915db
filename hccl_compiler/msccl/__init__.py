"""Imports algorithms in MSCCL's XML, as RCCL and microsoft/msccl write it. See docs/msccl.md."""

from dataclasses import replace
from os import PathLike

from hccl_compiler import verifier
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, read_algorithm
from hccl_compiler.msccl._layout import chunks_in_block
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
    dtype: DType | str = DType.FP32,
    op: ReduceOp | str = ReduceOp.SUM,
    root: int = 0,
    in_place: bool | None = None,
    memory: Tier = "hbm",
    verify: bool = True,
) -> Program:
    """A program that runs the file's algorithm, on as many ranks as the file has GPUs.

    Give either `count`, as `Collective` means it, or `size`, in bytes as nccl-tests means it,
    which is rounded down to what the file can divide. The collective is out of place if the file
    allows that, unless `in_place` says otherwise. Raises `HcclError` for a file that is malformed
    or does not fit the system, and with `verify`, one that races, deadlocks or is wrong.
    """
    if (count is None) == (size is None):
        raise HcclError("give either a count or a size")
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        algorithm = read_algorithm(parse_xml(text))
        collective = Collective(
            kind=algorithm.kind,
            group=range(len(algorithm.gpus)),
            count=count or 0,
            dtype=dtype,
            op=op,
            root=root,
            in_place=_placement(algorithm, in_place),
        )
        collective.validate()
        if size is not None:
            whole_chunks = chunks_in_block(algorithm) * collective.element_bytes
            sized = Collective.of_size(
                algorithm.kind, collective.group, size, dtype=dtype, alignment=whole_chunks
            )
            collective = replace(collective, count=sized.count)
        collective.validate()
        lowering = Lowering(algorithm, collective, system, memory)
    except HcclError as error:
        raise HcclError(f"{path}: {error}") from None
    try:
        if verify:
            verifier.verify(lowering.program)
    except verifier.VerificationError as error:
        where = "" if error.wqe is None else f"{lowering.steps[error.wqe].where}: "
        raise verifier.VerificationError(f"{path}: {where}{error}", error.rank, error.wqe) from None
    return lowering.program


def _placement(algorithm: Algorithm, in_place: bool | None) -> bool:
    if in_place is None:
        return not algorithm.out_of_place
    if not (algorithm.in_place if in_place else algorithm.out_of_place):
        raise HcclError(f"the algorithm does not run {'in' if in_place else 'out of'} place")
    return in_place
