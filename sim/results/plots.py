"""Plots, saved as files. Matplotlib is slow to import, so that waits until one is drawn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hccl_compiler.errors import HcclError
from sim.inputs.sizes import format_size
from sim.tools.files import replacing

_FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "osD^vPX"
_MOST_BARS = 60
_LONGEST_LABEL = 40
_LINEAR_SPAN = 30
"""Times that differ by more than this factor go on a logarithmic axis."""


def require_plot_path(path: Path) -> None:
    """Call it before the slow work."""
    if path.suffix.lower() not in _FORMATS:
        raise HcclError(f"cannot plot to {path}: its name must end in {', '.join(_FORMATS)}")
    with replacing(path):
        pass


def plot_bandwidth(
    path: Path,
    title: str,
    series: Mapping[str, Sequence[tuple[int, float]]],
    ceiling: float | None = None,
) -> None:
    """Bus bandwidth in GB/s against size in bytes, a line for each series."""
    with _axes(path, title, height=4.5) as axes:
        lines = {name: sorted(p for p in points if p[0]) for name, points in series.items()}
        for index, (name, points) in enumerate(item for item in lines.items() if item[1]):
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot(*zip(*points, strict=True), marker=marker, fillstyle="none", label=name)
        if ceiling:
            label = f"ceiling of the links, {ceiling:,.1f} GB/s"
            axes.axhline(ceiling, color="0.3", linestyle="--", linewidth=1, label=label)
        if any(lines.values()):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))
        axes.set(xlabel="size", ylabel="bus bandwidth (GB/s)", ylim=(0, axes.get_ylim()[1] * 1.03))
        axes.grid(alpha=0.3)


def plot_times(
    path: Path,
    title: str,
    names: Sequence[str],
    series: Mapping[str, Sequence[float]],
    quantity: str = "time (µs)",
) -> None:
    """A bar for each name and series. Of very many, the longest are drawn."""
    longest = [max(times) for times in zip(*series.values(), strict=True)]
    shown = sorted(sorted(range(len(names)), key=lambda index: -longest[index])[:_MOST_BARS])
    if len(shown) < len(names):
        title += f": the {len(shown)} longest of {len(names):,}"
    with _axes(path, title, height=1.8 + len(shown) * (0.1 + 0.06 * len(series))) as axes:
        thickness = 0.8 / len(series)
        for index, (name, times) in enumerate(series.items()):
            offset = (index - (len(series) - 1) / 2) * thickness
            places = [row + offset for row in range(len(shown))]
            axes.barh(places, [times[i] for i in shown], thickness, label=name)
        drawn = [times[i] for times in series.values() for i in shown if times[i] > 0]
        if drawn and max(drawn) > _LINEAR_SPAN * min(drawn):
            axes.set_xscale("log")
            axes.set_xlim(left=min(drawn) / 3)
        axes.set_yticks(range(len(shown)), [names[i][:_LONGEST_LABEL] for i in shown], fontsize=8)
        axes.set(xlabel=quantity, ylim=(len(shown) - 0.4, -0.6), axisbelow=True)
        axes.xaxis.set_major_formatter(lambda time, _: f"{time:,.10g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(axis="x", alpha=0.3)


@contextmanager
def _axes(path: Path, title: str, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    require_plot_path(path)
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold a dollar sign
        figure = Figure(figsize=(8, height), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.set_title(title)
        yield axes
        if labels := axes.get_legend_handles_labels()[1]:
            short = max(map(len, labels)) < _LONGEST_LABEL
            columns = min(len(labels), 3) if short else 1
            figure.set_figheight(height + 0.2 * (len(labels) // columns))
            figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix.lower().removeprefix("."))
