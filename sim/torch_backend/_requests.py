"""A call with its tensors: the bytes that they give the chips, and how they take the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.errors import HcclError
from sim.torch_backend._arithmetic import headroom, reduce_on_host, require_reducible, widened
from sim.torch_backend._calls import Call
from sim.torch_backend._tensors import pack, require_plain, sparse_parts, unpack, unpack_sparse


@dataclass(frozen=True)
class Request:
    call: Call
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    members: int = 1
    factor: float | Tensor | None = None
    """What the inputs are multiplied by first."""

    def give(self) -> bytes:
        if self.factor is None:
            return pack(self.inputs)
        return pack([(widened(each.data) * self.factor).to(each.dtype) for each in self.inputs])

    def take(self, data: bytes) -> None:
        # The root of a Broadcast is only read, so its tensor may be expanded or read-only.
        if not self.outputs or (self.call.kind == Kind.BROADCAST and self.inputs):
            return
        call, output = self.call, self.outputs[0]
        if call.sparse:
            total = reduce_on_host(list(unpack_sparse(data, output)), call.op)
            with torch.no_grad():
                output.copy_(total.coalesce().to(output.dtype))
            return
        if call.host_reduces:
            operands = self._read(data, self.members).unbind()
            data = pack([reduce_on_host(operands, call.op).to(output.dtype)])
        elif call.op == "AVG":
            data = pack([self._read(data, 1) / (self.members * headroom(self.members))])
        unpack(data, self.outputs)

    def _read(self, data: bytes, blocks: int) -> Tensor:
        tensor = torch.empty(blocks, self.call.count, dtype=self.outputs[0].dtype, device="cpu")
        unpack(data, [tensor])
        return tensor


def make_request(
    call: Call,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    members: int,
    factor: float | Tensor | None = None,
    splits: Callable[[], dict[str, Any]] = dict,
) -> Request:
    """Bad arguments become a refusal that meets the other members, lest they wait in vain.

    `splits` checks the tensors' sizes, and gives the call's `sends` and `receives` if it has any.
    """
    tensors = [*inputs, *outputs]
    try:
        if call.kind == Kind.ALL_REDUCE and tensors[0].is_sparse:
            return _sparse_request(call, tensors[0])
        require_plain(tensors)
        call = replace(call, **splits())
        if call.kind in REDUCING:
            require_reducible(tensors[0].dtype, call.op)
    except HcclError as error:
        return Request(Call(kind=call.kind, refusal=str(error)))
    if tensors:
        call = replace(call, dtype=_dtype_of(tensors[0]), element_bytes=tensors[0].element_size())
    if call.op == "AVG" and not call.host_reduces:
        factor = headroom(members)
    return Request(call, inputs, outputs, members, factor)


def _sparse_request(call: Call, tensor: Tensor) -> Request:
    if call.op != "SUM":
        raise HcclError(f"a sparse tensor cannot be reduced by {call.op}; use SUM")
    require_reducible(tensor.dtype, call.op)
    parts, dims = sparse_parts(tensor), tensor.sparse_dim()
    require_plain(parts[-1:])
    shape = " x ".join(
        str(list(part)) for part in (tensor.shape[:dims], tensor.shape[dims:]) if part
    )
    size, sparse = sum(part.nbytes for part in parts), f"sparse {_dtype_of(tensor)} {shape}"
    return Request(replace(call, count=size, sparse=sparse), parts, [tensor])


def _dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
