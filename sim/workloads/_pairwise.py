"""Pairwise sizes for an AllToAllv of which only the ranks' totals, or their skew, are known."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hccl_compiler.errors import HcclError

_BISECTIONS = 60
_LOG_POWER_RANGE = 40.0
_WEIGHT_SCALE = 1 << 52


class Spread(NamedTuple):
    """Elements in a buffer, over the ranks."""

    least: int
    mean: int
    greatest: int


def draw_splits(
    sent: Spread, received: Spread, members: int, rng: np.random.Generator
) -> tuple[tuple[int, ...], ...]:
    """A matrix whose row totals meet `sent` and whose column totals meet `received`, exactly.

    Each sender divides its total among the receivers in proportion to theirs.
    """
    if sent.mean != received.mean:
        raise HcclError("the mean input and the mean output differ, but all that is sent arrives")
    senders = _draw_totals("input", sent, members, rng)
    return _divide(senders, _draw_totals("output", received, members, rng))


def zipf_splits(sent: int, members: int, exponent: float) -> tuple[tuple[int, ...], ...]:
    """Each member sends `sent` elements, of which the k-th gets a share of 1 / k ** exponent."""
    weights = [round(_WEIGHT_SCALE * place**-exponent) for place in range(1, members + 1)]
    # Rounding the totals first keeps them in proportion, even where a pair has few elements.
    return _divide([sent] * members, list(_apportion(sent * members, weights)))


def _divide(senders: list[int], room: list[int]) -> tuple[tuple[int, ...], ...]:
    rows: list[tuple[int, ...]] = []
    for total in senders:
        rows.append(_apportion(total, room))
        room = [left - taken for left, taken in zip(room, rows[-1], strict=True)]
    return tuple(rows)


def _draw_totals(what: str, spread: Spread, members: int, rng: np.random.Generator) -> list[int]:
    """One rank has the least and one the greatest. Each other has least + span * u ** power, for
    a uniform u of its own and the one power that gives the mean."""
    least, mean, greatest = spread
    if least == mean == greatest:
        return [mean] * members
    span, others = greatest - least, members - 2
    excess = members * (mean - least) - span
    if others < 0 or not 0 <= excess <= others * span:
        raise HcclError(f"no {members} ranks can have this least, mean and greatest {what}")

    uniform = rng.random(others)
    low, high = -_LOG_POWER_RANGE, _LOG_POWER_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        too_much = (span * uniform ** np.exp(middle)).sum() > excess
        low, high = (middle, high) if too_much else (low, middle)
    drawn = [int(share) for share in span * uniform ** np.exp(high)]
    rounding = _apportion(excess - sum(drawn), [span - share for share in drawn])
    totals = [least + share + more for share, more in zip(drawn, rounding, strict=True)]
    return rng.permutation([least, greatest, *totals]).tolist()


def _apportion(total: int, room: list[int]) -> tuple[int, ...]:
    """Whole shares of `total` in proportion to `room`, none of which passes its room."""
    whole = sum(room) or 1
    edges = (total * edge // whole for edge in accumulate(room, initial=0))
    return tuple(end - start for start, end in pairwise(edges))
