"""The names that users give to collectives, types and reductions."""

import difflib
import re
from collections.abc import Mapping
from typing import TypeVar

from hccl_compiler.algorithms import BUILT_IN
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType, ReduceOp

T = TypeVar("T")

DEFAULT_RANKS = 4
ROOTED = (Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER)

_KINDS = {kind.value: kind for kind in Kind}
_DTYPES = {dtype.name.lower(): dtype for dtype in DType}
_DTYPE_ALIASES = {
    "float": DType.FP32,
    "float32": DType.FP32,
    "bfloat16": DType.BF16,
    "half": DType.FP16,
    "float16": DType.FP16,
    "int": DType.INT32,
}
_OPS = {op.name.lower(): op for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)}


def choose(what: str, text: str, choices: Mapping[str, T], aliases: Mapping[str, T] = {}) -> T:
    """Case, spaces, hyphens and underscores do not matter."""

    def plain(name: str) -> str:
        return re.sub("[-_ ]", "", name.lower())

    for name, choice in {**choices, **aliases}.items():
        if plain(name) == plain(text):
            return choice
    close = difflib.get_close_matches(text.lower(), list(choices), n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    raise HcclError(f"unknown {what} {text!r}{hint}; choose from {', '.join(choices)}")


def parse_kind(text: str) -> Kind:
    return choose("collective", text, _KINDS)


def parse_dtype(text: str) -> DType:
    return choose("type", text, _DTYPES, _DTYPE_ALIASES)


def parse_op(text: str) -> ReduceOp:
    return choose("reduction", text, _OPS)


def parse_algorithm(text: str) -> str:
    return choose("algorithm", text, {name: name for name in ("auto", *BUILT_IN)})
