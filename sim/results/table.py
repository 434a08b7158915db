"""A sweep over sizes, laid out as nccl-tests prints it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType
from sim.inputs.names import ROOTED
from sim.inputs.sizes import size_of
from sim.results.base import BaseResult

MAX_POINTS = 1000

_TYPE_NAMES = {
    DType.FP32: "float",
    DType.BF16: "bfloat16",
    DType.FP16: "half",
    DType.FP8_E4M3: "f8e4m3",
    DType.FP8_E5M2: "f8e5m2",
}
# These are nccl-tests' own widths. Rows are printed as they are measured, so they cannot adapt.
_LEAD = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_PLACEMENT = "  {:>7}  {:>6}  {:>6}  {:>6}"


@dataclass(frozen=True)
class Row:
    """One size. A placement that was not run is None."""

    collective: Collective
    out_of_place: BaseResult | None
    in_place: BaseResult | None

    @property
    def results(self) -> list[BaseResult]:
        return [result for result in (self.out_of_place, self.in_place) if result]


def collective_of(result: BaseResult) -> Collective:
    return result.collectives[0]


def sweep_sizes(first: int, last: int, *, factor: int | None, step: int) -> list[int]:
    """From `first` up to `last`, each `factor` times the one before, or else `step` more."""
    factor = None if factor == 1 else factor  # as in nccl-tests
    if first > last:
        raise HcclError(f"the first size (-b), {first:,} B, is above the last (-e), {last:,} B")
    if step < 1 if factor is None else factor < 2 or first < 1:
        raise HcclError(
            "sizes must grow: by a step (-i) of 1 B or more, or by a factor (-f) from 1 B or more"
        )
    sizes = [first]
    while (size := sizes[-1] * factor if factor else sizes[-1] + step) <= last:
        if len(sizes) == MAX_POINTS:
            raise HcclError(f"that is more than {MAX_POINTS} sizes; use a factor, such as -f 2")
        sizes.append(size)
    return sizes


def _comment_lines(label: str, sentences: Iterable[str]) -> list[str]:
    """Readers of nccl-tests' output skip the lines that start with #."""
    return [f"# {label}: {printable(sentence)}" for sentence in sentences]


def header_lines(title: str, comments: Sequence[str] = ()) -> Iterator[str]:
    yield from (f"# {printable(title)}", *comments, "#")
    lead, placement = len(_LEAD.format(*[""] * 5)), len(_PLACEMENT.format(*[""] * 4))
    yield f"{'#':<{lead + 1}}{'out-of-place':^{placement}}{'in-place':^{placement}}".rstrip()
    for first, each in (
        (("size", "count", "type", "redop", "root"), ("time", "algbw", "busbw", "#wrong")),
        (("(B)", "(elements)", "", "", ""), ("(us)", "(GB/s)", "(GB/s)", "")),
    ):
        yield "#" + (_LEAD.format(*first) + 2 * _PLACEMENT.format(*each))[1:].rstrip()


def row_line(row: Row) -> str:
    collective = row.collective
    size = size_of(collective)
    uneven = collective.kind is Kind.ALL_TO_ALL_V
    line = _LEAD.format(
        size,
        size // collective.element_bytes // collective.members if uneven else collective.count,
        *_type_op_and_root(collective),
    )
    for result in (row.out_of_place, row.in_place):
        values = (result.time_us, result.algbw, result.busbw) if result else (None,) * 3
        wrong = "N/A" if result is None or result.wrong is None else result.wrong
        line += _PLACEMENT.format(*map(_figure, values), wrong)
    return line


def _variant_of(row: Row) -> str:
    """What tells rows of one size apart, for the legend of a plot."""
    name, op, root = _type_op_and_root(row.collective)
    return name + ("" if op == "none" else f" {op}") + ("" if root < 0 else f" root {root}")


def footer_lines(rows: Sequence[Row]) -> Iterator[str]:
    yield from _comment_lines("Warning", _warnings(rows))
    wrong = [result.wrong for row in rows for result in row.results]
    if None not in wrong:
        total = sum(filter(None, wrong))
        yield f"# Out of bounds values : {total} {'FAILED' if total else 'OK'}"
    average = average_busbw(rows)
    yield from (f"# Avg bus bandwidth    : {'N/A' if average is None else f'{average:g}'}", "#")


def average_busbw(rows: Sequence[Row]) -> float | None:
    known = [result.busbw for row in rows for result in row.results if result.busbw is not None]
    return fmean(known) if known else None


def _as_json(rows: Sequence[Row]) -> dict[str, Any]:
    runs: list[dict[str, Any]] = []
    for row in rows:
        _, op, root = _type_op_and_root(row.collective)
        variant = {"op": None if op == "none" else op, "root": None if root < 0 else root}
        for result in row.results:
            runs.append(result.as_json() | variant | {"in_place": result is row.in_place})
    return {"runs": runs, "avg_busbw": average_busbw(rows), "warnings": _warnings(rows)}


def _warnings(rows: Sequence[Row]) -> list[str]:
    results = (result for row in rows for result in row.results)
    return list(dict.fromkeys(warning for result in results for warning in result.warnings))


def _type_op_and_root(collective: Collective) -> tuple[str, str, int]:
    """As nccl-tests prints them."""
    return (
        _TYPE_NAMES.get(collective.dtype, collective.dtype.name.lower()),
        collective.op.name.lower() if collective.kind in REDUCING else "none",
        collective.root if collective.kind in ROOTED else -1,
    )


def _figure(value: float | None) -> str:
    if value is None:
        return "N/A"
    return f"{value:.{2 if value < 1000 else 1 if value < 10000 else 0}f}"
