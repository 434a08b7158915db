"""What one rank recorded of one collective, send or receive, and PyTorch's names for those."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache

from hccl_compiler.collective import Kind
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import DType

Group = tuple[int, ...]

SEND, RECEIVE = "send", "recv"
MESSAGES = (SEND, RECEIVE)
EXCHANGES = (Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V)
UNKNOWN = -1
"""Among splits, one that the trace leaves out."""

DTYPES = {
    "float32": DType.FP32,
    "bfloat16": DType.BF16,
    "float16": DType.FP16,
    "int32": DType.INT32,
}
_ALIASES = {
    "float32": ("float",),
    "float16": ("half",),
    "float64": ("double",),
    "int64": ("long", "long int", "long long", "long long int"),
    "int32": ("int",),
    "int16": ("short", "short int"),
    "int8": ("char", "signed char"),
    "uint8": ("byte", "unsigned char"),
    "uint16": ("unsigned short", "short unsigned int"),
    "uint32": ("unsigned int",),
    "uint64": ("unsigned long", "long unsigned int", "unsigned long long"),
    "complex32": ("complexhalf", "complex<half>"),
    "complex64": ("complexfloat", "complex<float>"),
    "complex128": ("complexdouble", "complex<double>"),
}
_TYPE_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}

_KINDS: dict[str, str] = {
    **{kind.replace("_", ""): kind for kind in Kind if kind is not Kind.SEND_RECV},
    **{"allgatherv": Kind.ALL_GATHER, "reducescatterv": Kind.REDUCE_SCATTER},
    **{"monitoredbarrier": Kind.BARRIER, "sparseallreduce": Kind.ALL_REDUCE},
    **{"send": SEND, "isend": SEND, "recv": RECEIVE, "irecv": RECEIVE, "recvanysource": RECEIVE},
}
_MOST_COMPARED = 1 << 22
_VARIANT = re.compile(r"(base|oop|intotensor|tensor|coalesced|single|sparse)+$")


@dataclass(kw_only=True, eq=False)
class Call:
    name: str
    """As the trace spells it."""
    kind: str | None
    """A `Kind`, `SEND` or `RECEIVE`."""
    label: str = ""
    """Where it is in its trace."""

    group: Group | None = None
    group_name: str = ""
    """The same on every rank."""
    group_size: int | None = None
    member: int | None = None
    """The rank's own place in the group."""
    worker: object = None
    """The thread or stream that ran it. One serves only one group."""
    likely_groups: tuple[Group, ...] = ()
    """Those that its worker may serve."""
    sequence: int | None = None
    root: int | None = None
    peer: int | None = None
    """A member, as the root is."""
    tag: int = 0

    dtype: str = ""
    input_count: int | None = None
    output_count: int | None = None
    input_splits: tuple[int, ...] | None = None
    output_splits: tuple[int, ...] | None = None
    """By member. Empty if they are even, and None if the trace does not say."""

    blocks: bool | None = None
    """Whether the caller waits for it at once."""
    is_buffered: bool = False
    """Of a send that needs nothing of its receiver."""
    start_us: float | None = None
    """On the rank's own clock."""
    time_us: float | None = None

    doubts: list[str] = field(default_factory=list)
    """What was guessed. Each is a clause of a warning."""
    left_out: str | None = None
    """Why it is not replayed."""

    @property
    def element_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype or "float32")
        return max(int(bits[0][:3]) // 8, 1) if bits else 1

    @property
    def is_sized(self) -> bool:
        return self.kind == Kind.BARRIER or (self.input_count, self.output_count) != (None, None)

    @property
    def family(self) -> str | None:
        """Its kind, where all exchanges are one."""
        return Kind.ALL_TO_ALL if self.kind in EXCHANGES else self.kind

    @property
    def block(self) -> int | None:
        """A count of elements that all its members record alike, if it has one."""
        match self.family:
            case Kind.ALL_GATHER | Kind.SCATTER:
                return self.output_count
            case Kind.BARRIER | Kind.ALL_TO_ALL:
                return None
            case Kind.REDUCE_SCATTER:
                return self.input_count
            case _:
                return self.output_count if self.input_count is None else self.input_count

    @property
    def signature(self) -> tuple[str | None, object]:
        """The same on all members of a collective."""
        return self.family, self.dtype if self.kind in EXCHANGES else self.block

    @property
    def share(self) -> int | None:
        """The rank's own part of an AllGather or a ReduceScatter."""
        return self.input_count if self.kind == Kind.ALL_GATHER else self.output_count

    @property
    def shares(self) -> tuple[int, ...] | None:
        """Every member's part."""
        return self.output_splits if self.kind == Kind.ALL_GATHER else self.input_splits

    @property
    def members(self) -> int | None:
        """The size of its group, if it is recorded or follows from the tensors."""
        if size := self.group_size or len(self.input_splits or self.output_splits or ()):
            return size
        if self.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER) and self.block and self.share:
            return None if self.block % self.share else self.block // self.share
        return None

    @property
    def bytes(self) -> int:
        """Of its larger buffer."""
        count = max(self.input_count or 0, self.output_count or 0)
        if self.kind == Kind.ALL_GATHER and self.output_count is None:
            count *= len(self.group or (0,))
        if self.kind == Kind.REDUCE_SCATTER and self.input_count is None:
            count *= len(self.group or (0,))
        return 0 if self.kind == Kind.BARRIER else count * self.element_bytes

    @property
    def end_us(self) -> float | None:
        return None if self.start_us is None else self.start_us + (self.time_us or 0)

    def overlaps(self, other: "Call") -> bool:
        started_us = max(self.start_us or 0, other.start_us or 0)
        return started_us <= min(self.end_us or 0, other.end_us or 0)

    def doubt(self, clause: str) -> None:
        if clause not in self.doubts:
            self.doubts.append(clause)


def alike_pairs(one: Sequence[Hashable], other: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The places of the equal items in two lists, in order, where either may lack some."""
    if one == other:
        return [(at, at) for at in range(len(one))]
    # Matching takes quadratic time, unless it may pass over the items that occur most.
    matcher = SequenceMatcher(a=one, b=other, autojunk=len(one) * len(other) > _MOST_COMPARED)
    return [(a + n, b + n) for a, b, size in matcher.get_matching_blocks() for n in range(size)]


@lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    """For names such as `allreduce`, `c10d::_allgather_base_` and `nccl:send 0->1`."""
    word = name[:100].rpartition(":")[2].partition(" ")[0]
    return _KINDS.get(_VARIANT.sub("", word.lower().replace("_", "")))


def type_name(spelled: str) -> str:
    """Python's name for a type that C++ or a profiler has spelled."""
    name = spelled.lower().replace("c10::", "")
    return _TYPE_NAMES.get(name, name)


def numbers_in(listed: object, size: int) -> tuple[int, ...]:
    """PyTorch writes lists as text, with `...` for the middle or the end of a long one."""
    words = re.findall(r"\.\.\.|-?\d+", str(listed))
    numbers = [UNKNOWN if word == "..." else whole(int(word)) for word in words]
    if UNKNOWN in numbers:
        at = numbers.index(UNKNOWN)
        numbers[at : at + 1] = [UNKNOWN] * max(size - len(numbers) + 1, 1)
    return tuple(numbers)


def group_in(listed: object, size: int) -> Group | None:
    """A list that was cut short is continued, if its ranks are evenly spaced."""
    ranks = numbers_in(listed, size)
    if UNKNOWN not in ranks:
        return tuple(whole(rank, MAX_RANKS - 1) for rank in ranks) or None
    if UNKNOWN in ranks[:2]:
        return None
    guess = range(ranks[0], MAX_RANKS, max(ranks[1] - ranks[0], 1))[:size]
    fits = all(rank in (UNKNOWN, each) for rank, each in zip(ranks, guess, strict=False))
    return tuple(guess) if fits and len(guess) == len(ranks) else None


def whole(value: object, most: int = 1 << 44) -> int:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise ValueError(f"{value!r:.40} is not a count from 0 to {most:,}")
    return value
