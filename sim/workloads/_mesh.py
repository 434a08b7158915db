"""Says which ranks are meant by a list such as `0-63:8`, or by the axes of a mesh."""

import functools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hccl_compiler._names import choose_name
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS

Ranks = tuple[int, ...]
Groups = tuple[Ranks, ...]

MeshLike = str | Mapping[str, int]
Where = str | int | Sequence[int] | Mapping[str, int]
"""Coordinates, as "pp=1" or {"pp": 1}; or ranks, as "0-7", 3 or [0, 3]."""
Grouping = str | Sequence[int] | Sequence[Sequence[int]]
"""Axes, as "tp" or "tp+dp"; the ranks of one group; or several groups."""

ALL_RANKS = tuple(range(MAX_RANKS))
"""Groups are cut from this one, so that they share its numbers."""

_AXIS = r"[A-Za-z][A-Za-z0-9_]{0,31}"
_AXES = re.compile(rf"{_AXIS}(?:[,+\s]+{_AXIS})*")
_BEFORE_AN_AXIS = re.compile(rf"(?<![,+;&\s])[,+;&\s]++(?={_AXIS}\s*=)")
_SETTING = re.compile(rf"({_AXIS})\s*=\s*(\S.*)")
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4})(?::([1-9][0-9]{0,3}))?)?")


class Mesh:
    """Ranks laid out along named axes, of which the first varies fastest. It may have no axes."""

    def __init__(self, axes: MeshLike | None = None) -> None:
        self.sizes: dict[str, int] = {}
        pairs = (
            _settings(axes, "a mesh", "tp=8,dp=8")
            if isinstance(axes, str)
            else (axes or {}).items()
        )
        for name, size in pairs:
            if not re.fullmatch(_AXIS, str(name)):
                raise HcclError(f"{quoted(name)} is no name for an axis; use one such as tp")
            if name.lower() in self.sizes:
                raise HcclError(f"the mesh has two axes named {name}")
            if not re.fullmatch("[1-9][0-9]{0,99}", str(size)):
                raise HcclError(f"the axis {name} needs a positive whole size, not {quoted(size)}")
            self.sizes[name.lower()] = int(size)
            if math.prod(self.sizes.values()) > MAX_RANKS:
                raise HcclError(f"the mesh has more than the limit of {MAX_RANKS:,} ranks")
        self.ranks = math.prod(self.sizes.values()) if self.sizes else None

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def count_ranks(self, ranks: int | None) -> int | None:
        """The number of ranks, which may have been given apart from the mesh too."""
        if ranks is not None and not 1 <= ranks <= MAX_RANKS:
            raise HcclError(f"there must be 1 to {MAX_RANKS} ranks, not {ranks}")
        if self.ranks and ranks not in (None, self.ranks):
            raise HcclError(f"the mesh {self} has {self.ranks} ranks, not {ranks}")
        return self.ranks or ranks

    def select(self, where: Where) -> Ranks:
        """The ranks at some coordinates, in order; or those that are listed, as listed."""
        if (coordinates := self._coordinates(where)) is None:
            return _distinct(_listed(where))
        return tuple(
            rank
            for rank in ALL_RANKS[: self.ranks]
            if all(self._coordinate(rank, axis) in values for axis, values in coordinates.items())
        )

    def groups(self, group: Grouping | None, where: Where | None, everyone: Ranks) -> Groups:
        """The groups, each cut down to the ranks of `where`. With neither, one of `everyone`."""
        if group is None:
            return (everyone if where is None else self.select(where),)
        whole = self._along(group) if names_axes(group) else _listed_groups(group)
        if where is None:
            return whole
        chosen = set(self.select(where))
        parts = (tuple(rank for rank in each if rank in chosen) for each in whole)
        if not (groups := tuple(filter(None, parts))):
            raise HcclError(f"no rank of the group {quoted(group)} is at {quoted(where)}")
        return groups

    def receivers(self, senders: Ranks, to: Where) -> Ranks:
        """For each sender, the rank that differs from it only by being at the coordinates `to`."""
        if (coordinates := self._coordinates(to)) is None:
            if len(found := _listed(to)) != len(senders):
                raise HcclError(
                    f"to must list a receiver for each sender, but it lists {len(found)} for "
                    f"{len(senders)}; say who sends under where"
                )
            return found
        moved = senders
        for axis, values in coordinates.items():
            if len(values) > 1:
                raise HcclError(f"a send goes to one coordinate of {axis}, not to {quoted(to)}")
            step, goal = self._stride(axis), min(values)
            moved = tuple(rank + (goal - self._coordinate(rank, axis)) * step for rank in moved)
        return moved

    def _along(self, group: Any) -> Groups:
        axes = [self._axis(name) for name in re.findall(_AXIS, group)]
        others = [axis for axis in self.sizes if axis not in axes]
        groups: dict[Ranks, list[int]] = {}
        for rank in ALL_RANKS[: self.ranks]:
            groups.setdefault(tuple(self._coordinate(rank, a) for a in others), []).append(rank)
        return tuple(map(tuple, groups.values()))

    def _coordinates(self, where: Where) -> dict[str, set[int]] | None:
        """The values that each axis may have, or None if `where` lists ranks."""
        if isinstance(where, Mapping):
            pairs = [(str(axis), str(value)) for axis, value in where.items()]
        elif isinstance(where, str) and re.search("[A-Za-z=]", where):
            pairs = _settings(where, "a coordinate", "pp=1 or pp=1+dp=0")
        else:
            return None
        coordinates: dict[str, set[int]] = {}
        for name, text in pairs:
            size = self.sizes[axis := self._axis(name)]
            values = _numbers(text)
            if values is None or max(values) >= size:
                raise HcclError(f"{axis} goes from 0 to {size - 1}, so it cannot be {quoted(text)}")
            coordinates.setdefault(axis, set()).update(values)
        return coordinates

    def _axis(self, name: str) -> str:
        if not self.sizes:
            raise HcclError(
                f"{quoted(name)} would be an axis, but there is no mesh; give one, such as "
                f"--mesh {name}=4, or list the ranks, as in 8-15"
            )
        return name if name in self.sizes else choose_name("axis", name, self.sizes)

    def _stride(self, axis: str) -> int:
        return math.prod(list(self.sizes.values())[: list(self.sizes).index(axis)])

    def _coordinate(self, rank: int, axis: str) -> int:
        return rank // self._stride(axis) % self.sizes[axis]


def names_axes(group: object) -> bool:
    return isinstance(group, str) and _AXES.fullmatch(group.strip()) is not None


def joined(groups: Iterable[Ranks]) -> Ranks:
    """The ranks of some groups, in order."""
    return tuple(sorted({rank for group in groups for rank in group}))


def format_ranks(ranks: Sequence[int]) -> str:
    """A short text that is read as these ranks, in this order."""
    parts: list[str] = []
    first = 0
    while first < len(ranks):
        last = first
        step = ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 0
        while step > 0 and last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        if last == first or (last == first + 1 and step > 1):
            parts.append(str(ranks[last := first]))
        else:
            parts.append(f"{ranks[first]}-{ranks[last]}" + f":{step}" * (step > 1))
        first = last + 1
    return "+".join(parts)


def _settings(text: str, what: str, example: str) -> list[tuple[str, str]]:
    matches = [_SETTING.fullmatch(part) for part in _BEFORE_AN_AXIS.split(text.strip(", "))]
    if not all(matches):
        raise HcclError(f"{quoted(text)} is not {what}; write it as {example}")
    return [(match[1], match[2]) for match in matches if match]


def _listed_groups(group: Any) -> Groups:
    if isinstance(group, str) and "=" in group:
        raise HcclError(f"{quoted(group)} is a coordinate, which goes under where and not group")
    if str(group).removesuffix(".0").isdigit():
        # That is more likely meant as a count.
        raise HcclError(
            f"group {quoted(group)} is one rank; put a number of ranks under ranks, or one rank "
            "under where"
        )
    if isinstance(group, str):
        parts = group.split("/", MAX_RANKS)
    else:
        is_nested = hasattr(group, "__len__") and len(group) and hasattr(group[0], "__len__")
        parts = group if is_nested else [group]
    groups: list[Ranks] = []
    seen: set[int] = set()
    for part in parts:
        groups.append(_distinct(_listed(part)))
        if shared := seen.intersection(groups[-1]):
            raise HcclError(f"rank {min(shared)} is in two of the groups")
        seen.update(groups[-1])
    return tuple(groups)


def _listed(ranks: Any) -> Ranks:
    if isinstance(ranks, str):
        found = _numbers(ranks)
    else:
        try:
            many = ranks[: MAX_RANKS + 1] if hasattr(ranks, "__len__") else [ranks]
            found = tuple(map(operator.index, many))
        except TypeError:
            found = None
    if not found:
        raise HcclError(f"{quoted(ranks)} is not a group; write 8-15, 0-63:8 or 0+3+5")
    if outside := [rank for rank in (min(found), max(found)) if not 0 <= rank < MAX_RANKS]:
        raise HcclError(f"a rank must be from 0 to {MAX_RANKS - 1:,}, not {outside[0]}")
    return found


def _distinct(ranks: Ranks) -> Ranks:
    if len(set(ranks)) < len(ranks):
        rank = next(rank for place, rank in enumerate(ranks) if rank in ranks[:place])
        raise HcclError(f"rank {rank} is in the group {ranks.count(rank)} times")
    return ranks


@functools.lru_cache(maxsize=256)
def _numbers(text: str) -> Ranks | None:
    found: list[int] = []
    # pandas saves a list as "[0, 3, 5]", and a lone number as "3.0" if its column has gaps.
    listed = text.strip("[]() ").removesuffix(".0")
    for part in re.split(r"[,+\s]+", listed, maxsplit=MAX_RANKS):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]) or len(found) >= MAX_RANKS:
            return None
        run = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        found += ALL_RANKS[run.start : run.stop : run.step] if run[-1] < MAX_RANKS else run
    return tuple(found)
