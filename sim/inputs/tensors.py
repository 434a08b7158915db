"""A collective's inputs and outputs as .npy files, with a row for each rank."""

import io
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._files import write_whole
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import ELEMENT_BYTES, DType
from sim.reference.dtypes import NUMPY_DTYPE

# A .npy file cannot name the types of ml_dtypes, so those are stored as their bits.
_STORED_AS = NUMPY_DTYPE | {
    dtype: np.dtype(f"u{ELEMENT_BYTES[dtype]}")
    for dtype in (DType.BF16, DType.FP8_E4M3, DType.FP8_E5M2)
}
_RAW_BITS = (np.dtype("V1"), np.dtype("V2"))  # what np.save makes of most of those types


def load_rows(path: Path, dtype: DType | None = None) -> tuple[NDArray[Any], DType]:
    """The file's matrix, mapped and not yet read, and its type, which must be `dtype` if given."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe cannot be mapped
            raise HcclError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
                raise HcclError(f"{path} is not a .npy file; write one with numpy.save")
        rows = np.load(path, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from error
    except HcclError:
        raise
    except Exception as error:  # a damaged header reaches Python's parser, which has many errors
        raise HcclError(
            f"{path} is damaged, cut short or not an array of numbers: {error}"
        ) from error
    if rows.ndim != 2 or not 1 <= len(rows) <= MAX_RANKS:
        raise HcclError(
            f"{path} has shape {rows.shape}; it needs (ranks, count), with 1 to {MAX_RANKS} ranks"
        )

    if rows.dtype in _RAW_BITS:
        if rows.itemsize == 1 and dtype is None:
            raise HcclError(f"{path} holds 8-bit words; if they are fp8, say which with --dtype")
        rows = rows.view(f"u{rows.itemsize}")
    native = rows.dtype.newbyteorder("=")
    found = next((kind for kind, stored in _STORED_AS.items() if stored == native), None)
    if found is None:
        raise HcclError(
            f"{path} holds {rows.dtype}; convert it to float32, float16 or int32, "
            "or to bf16 stored as uint16, or fp8 stored as uint8"
        )
    if found is DType.BF16 and dtype is None:
        raise HcclError(f"{path} holds 16-bit words; if they are bf16, say so with --dtype bf16")
    if dtype is not None and _STORED_AS[dtype] != native:
        raise HcclError(
            f"{path} holds {native}, but {dtype.name.lower()} is stored as {_STORED_AS[dtype]}"
        )
    return rows, found if dtype is None else dtype


def inputs_from_rows(collective: Collective, rows: NDArray[Any]) -> list[NDArray[Any]]:
    """Each member's input. Rows may be padded to the longest input, and no further."""
    counts = [collective.input_count(member) for member in range(collective.members)]
    if rows.shape != (len(counts), max(counts)):
        raise HcclError(
            f"the input has shape {rows.shape}, "
            f"but this {collective.kind} needs {(len(counts), max(counts))}"
        )
    dtype = collective.dtype
    return [
        np.ascontiguousarray(row[:count], _STORED_AS[dtype]).view(NUMPY_DTYPE[dtype])
        for row, count in zip(rows, counts, strict=True)
    ]


def save_rows(path: Path, outputs: Sequence[NDArray[Any]], dtype: DType) -> None:
    """Writes the file whole or not at all. Shorter rows are padded with zeros."""
    write_whole(path, _npy_parts(outputs, _STORED_AS[dtype]))


def _npy_parts(rows: Sequence[NDArray[Any]], stored: np.dtype[Any]) -> Iterator[bytes | memoryview]:
    """What `np.save` writes. That needs a copy of all rows, and does not say why a write fails."""
    width, header = max(map(len, rows)), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": stored.str, "fortran_order": False, "shape": (len(rows), width)}
    )
    yield header.getvalue()
    for row in rows:
        yield np.ascontiguousarray(row).view(np.uint8).data
        yield bytes((width - len(row)) * stored.itemsize)
