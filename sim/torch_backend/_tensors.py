"""Checks a collective's tensors, and turns them into bytes and back."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hccl_compiler.errors import HcclError


def require_plain(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
            raise HcclError("tensors must be dense, unquantized and on the CPU")
        if tensor.dtype != tensors[0].dtype:
            raise HcclError(f"the tensors mix {tensors[0].dtype} and {tensor.dtype}")


def require_blocks(tensors: Sequence[Tensor], members: int, count: int) -> None:
    """A block of `count` elements for each member, in one tensor or in a tensor each."""
    sizes = [tensor.numel() for tensor in tensors]
    if sizes not in ([count] * members, [count * members]):
        raise HcclError(f"it needs {members} blocks of {count:,} elements, not tensors of {sizes}")


def uneven_shares(tensors: Sequence[Tensor], members: int, member: int, count: int) -> list[int]:
    """The elements of a tensor for each member, or nothing if all have `count`."""
    sizes = [tensor.numel() for tensor in tensors]
    if len(sizes) == members and sizes[member] == count and len(set(sizes)) > 1:
        return sizes
    require_blocks(tensors, members, count)
    return []


def split_counts(tensor: Tensor, splits: Sequence[int], members: int) -> list[int]:
    """Elements for each member, from splits of the first dimension. No splits mean even ones."""
    if tensor.dim() == 0:
        raise HcclError("a tensor with no dimensions cannot be split")
    rows = tensor.shape[0]
    splits = [int(split) for split in splits] or [rows // members] * members
    if len(splits) != members or sum(splits) != rows or min(splits) < 0:
        raise HcclError(f"{rows:,} rows cannot be split into {splits} for {members} ranks")
    return [split * tensor.shape[1:].numel() for split in splits]


def pack(tensors: Sequence[Tensor]) -> bytes:
    data = bytearray(sum(tensor.nbytes for tensor in tensors))
    for tensor, view in _views(data, tensors):
        view.copy_(tensor)
    return bytes(data)


def unpack(data: bytes, tensors: Sequence[Tensor]) -> None:
    for tensor, view in _views(bytearray(data), tensors):
        with torch.inference_mode(tensor.is_inference()):  # the caller's mode is not this thread's
            tensor.copy_(view)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The number of its entries, their indices and their values."""
    tensor = tensor.detach().coalesce()
    return [torch.tensor(tensor._nnz()), tensor.indices(), tensor.values()]


def unpack_sparse(data: bytes, like: Tensor) -> Iterator[Tensor]:
    """The tensors whose parts follow each other in `data`."""
    dims = like.sparse_dim()
    while data:
        data = _take(data, entries := torch.tensor(0))
        data = _take(data, indices := entries.new_empty(dims, int(entries)))
        data = _take(
            data, values := torch.empty(int(entries), *like.shape[dims:], dtype=like.dtype)
        )
        yield torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _take(data: bytes, tensor: Tensor) -> bytes:
    unpack(data[: tensor.nbytes], [tensor])
    return data[tensor.nbytes :]


def _views(data: bytearray, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, hidden from autograd as with other backends, and its place in `data`."""
    offset = 0
    for tensor in tensors:
        if count := tensor.numel():
            view = torch.frombuffer(data, dtype=tensor.dtype, count=count, offset=offset)
            yield tensor.data, view.view(tensor.shape)
        offset += tensor.nbytes
