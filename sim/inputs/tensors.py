"""A collective's inputs and outputs as .npy files, with a row for each rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType
from sim.reference.dtypes import NUMPY_DTYPE

_STORED_AS = NUMPY_DTYPE | {DType.BF16: np.dtype(np.uint16)}
_RAW_BF16 = np.dtype("V2")  # what np.save makes of an ml_dtypes array


def load_rows(path: Path, dtype: DType | None = None) -> tuple[NDArray[Any], DType]:
    """The file's matrix, mapped and not yet read, and its type, which must be `dtype` if given."""
    try:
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
    if rows.ndim != 2 or not len(rows):
        raise HcclError(
            f"{path} has shape {rows.shape}; it needs (ranks, count), with a rank or more"
        )

    if rows.dtype == _RAW_BF16:
        rows = rows.view(np.uint16)
    native = rows.dtype.newbyteorder("=")
    found = next((kind for kind, stored in _STORED_AS.items() if stored == native), None)
    if found is None:
        raise HcclError(
            f"{path} holds {rows.dtype}; convert it to float32, float16 or int32, "
            "or to bf16 stored as uint16"
        )
    if found is DType.BF16 and dtype is None:
        raise HcclError(f"{path} holds 16-bit words; if they are bf16, say so with --dtype bf16")
    if dtype is not None and dtype is not found:
        raise HcclError(
            f"{path} holds {native}, but {dtype.name.lower()} is stored as {_STORED_AS[dtype]}"
        )
    return rows, found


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
    """Shorter rows are padded with zeros."""
    rows = np.zeros((len(outputs), max(map(len, outputs))), _STORED_AS[dtype])
    for row, output in zip(rows, outputs, strict=True):
        row[: len(output)] = output.view(rows.dtype)
    with path.open("wb") as file:  # given a name, NumPy would add .npy to it
        np.save(file, rows)
