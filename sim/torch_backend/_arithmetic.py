"""The host's part in a reduction: scaling, and the types and operators that the chips lack."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hccl_compiler.errors import HcclError

_OPERATORS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def require_reducible(dtype: torch.dtype, op: str) -> None:
    if dtype.is_floating_point:
        ops = ("SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX")
    elif dtype.is_complex:
        ops = ("SUM", "AVG", "PREMUL_SUM")
    elif dtype in _INTEGERS:
        ops = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
    elif dtype == torch.bool:
        ops = ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
    else:
        raise HcclError(f"{dtype} cannot be reduced")
    if op not in ops:
        raise HcclError(f"{dtype} cannot be reduced by {op}; use {', '.join(ops)}")


def headroom(members: int) -> float:
    """What an average multiplies its operands by, so that their sum cannot overflow.

    It is a power of two, so it rounds nothing but numbers that are near to underflow.
    """
    return 0.5 ** (members - 1).bit_length()


def widened(tensor: Tensor) -> Tensor:
    """Narrow floats are worked on in fp32 and rounded once, as on the chip."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def reduce_on_host(operands: Sequence[Tensor], op: str) -> Tensor:
    """In the order of the members, so that all of them get the same bits."""
    members, operands = len(operands), [widened(operand) for operand in operands]
    if op != "AVG":
        return functools.reduce(_OPERATORS[op], operands)
    if operands[0].dtype in _INTEGERS:
        total = reduce_on_host([operand.long() for operand in operands], "SUM")
        return total.div(members, rounding_mode="trunc")
    scale = headroom(members)
    return reduce_on_host([operand * scale for operand in operands], "SUM") / (members * scale)
