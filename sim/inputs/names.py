"""The names that users give to collectives, types, reductions and algorithms."""

from hccl_compiler._kinds import ROOTED, parse_dtype, parse_kind, parse_op
from hccl_compiler._names import T, choose, choose_name
from hccl_compiler.algorithms import BUILT_IN

__all__ = [
    "DEFAULT_RANKS",
    "ROOTED",
    "T",
    "choose",
    "parse_algorithm",
    "parse_dtype",
    "parse_kind",
    "parse_op",
]

DEFAULT_RANKS = 4


def parse_algorithm(text: str) -> str:
    return choose_name("algorithm", text, ("auto", *BUILT_IN))
