"""Plots, saved as files. Matplotlib is slow to import, so that waits until one is drawn."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from hccl_compiler._files import require_writable
from hccl_compiler._printable import printable
from hccl_compiler.errors import HcclError
from sim.inputs.sizes import format_size
from sim.tools.files import replacing

_T = TypeVar("_T")

_FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "osD^vPX"
_MOST_BARS = 60
_MOST_LINES = 40
_MOST_TICKS = 12
_LONGEST_LABEL = 40
_LONGEST_TITLE = 110
"""Also of an entry in the legend. A longer one would leave no room for the axes."""
_LINEAR_SPAN = 30
"""Times that differ by more than this factor go on a logarithmic axis."""
_EVEN_SPAN = 8
"""So do the values of a setting that differ by this one."""
_SETTINGS: Any = {
    "text.parse_math": False,  # a name may hold a dollar sign
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",  # text stays text, in place of outlines
}


def require_plot_path(path: Path) -> None:
    """Call it before the slow work."""
    if path.suffix.lower() not in _FORMATS:
        raise HcclError(f"cannot plot to {path}: its name must end in {', '.join(_FORMATS)}")
    require_writable(path)


def plot_bandwidth(
    path: Path,
    title: str,
    series: Mapping[str, Sequence[tuple[int, float]]],
    ceiling: float | None = None,
    times: Mapping[str, Sequence[tuple[int, float]]] | None = None,
) -> None:
    """Bus bandwidth in GB/s against size in bytes, a line for each of the first series.

    `times` has the same series in microseconds, for a second panel with logarithmic axes.
    """
    lines = {name: _with_size(points) for name, points in series.items()}
    title, drawn = _first_lines(title, {name: points for name, points in lines.items() if points})
    with _panels(path, title, 7 if times else 4.5, 2 if times else 1) as (panels, legend):
        bandwidth, latency = panels[0], panels[-1]
        for index, (name, points) in enumerate(drawn.items()):
            legend.append((_draw_line(bandwidth, points, index), name))
            if times:
                _draw_line(latency, _with_size(times[name]), index)
        if ceiling:
            line = bandwidth.axhline(ceiling, color="0.3", linestyle="--", linewidth=1)
            legend.append((line, f"ceiling of the links, {ceiling:,.1f} GB/s"))
        bandwidth.set(ylabel="bus bandwidth (GB/s)", ylim=(0, bandwidth.get_ylim()[1] * 1.03))
        if drawn:
            bandwidth.set_xscale("log", base=2)
            bandwidth.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))
        if times and drawn:
            _time_axis(latency, "latency (µs)", is_logarithmic=True)
        latency.set_xlabel("size")
        for axes in panels:
            axes.grid(alpha=0.3)


def _plot_against(
    path: Path,
    title: str,
    setting: str,
    series: Mapping[str, Sequence[tuple[float | str | None, float]]],
) -> None:
    """Time in microseconds against a setting. A series whose setting is None is drawn level."""
    title, drawn = _first_lines(title, series)
    values = list(dict.fromkeys(x for line in drawn.values() for x, _ in line if x is not None))
    numbers = sorted(x for x in values if isinstance(x, int | float) and not isinstance(x, bool))
    are_numbers = len(numbers) == len(values)
    places: dict[object, Any] = {x: x if are_numbers else place for place, x in enumerate(values)}
    with _axes(path, title, height=4.5) as (axes, legend):
        for index, (name, points) in enumerate(drawn.items()):
            if points[0][0] is None:
                line = axes.axhline(points[0][1], color=f"C{index}", linestyle="--")
            else:
                line = _draw_line(axes, sorted((places[x], time) for x, time in points), index)
            legend.append((line, name))
        if are_numbers and numbers and 0 < _EVEN_SPAN * numbers[0] <= numbers[-1]:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_minor_formatter("")
        if not are_numbers or len(values) <= _MOST_TICKS:
            labels = [f"{x:,.10g}" if are_numbers else str(x) for x in values]
            is_crowded = sum(map(len, labels)) > _LONGEST_TITLE // 2
            slant = {"rotation": 30, "ha": "right"} if is_crowded else {}
            labels = [_drawable(label, path, _LONGEST_LABEL) for label in labels]
            axes.set_xticks(list(places.values()), labels, **slant)
        times = [time for line in drawn.values() for _, time in line]
        _time_axis(axes, "time (µs)", is_logarithmic=0 < _LINEAR_SPAN * min(times) < max(times))
        axes.set_xlabel(_drawable(setting, path, _LONGEST_TITLE))
        axes.grid(alpha=0.3)


def _with_size(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """A logarithmic axis has no place for an empty message."""
    return sorted(point for point in points if point[0])


def _first_lines(title: str, lines: Mapping[str, _T]) -> tuple[str, dict[str, _T]]:
    if len(lines) > _MOST_LINES:
        title += f": the first {_MOST_LINES} of {len(lines):,} lines"
    return title, dict(islice(lines.items(), _MOST_LINES))


def _draw_line(axes: Any, points: Sequence[tuple[Any, float]], index: int) -> Any:
    style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}
    return axes.plot(*zip(*points, strict=True), **style)[0]


def _time_axis(axes: Any, label: str, *, is_logarithmic: bool) -> None:
    from matplotlib.ticker import LogLocator

    if is_logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.yaxis.set_major_formatter(lambda time, _: f"{time:,.10g}")
    axes.set_ylabel(label)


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
    height = 1.8 + len(shown) * (0.1 + 0.06 * len(series))
    with _axes(path, title, height) as (axes, legend):
        thickness = 0.8 / len(series)
        for index, (name, times) in enumerate(series.items()):
            offset = (index - (len(series) - 1) / 2) * thickness
            places = [row + offset for row in range(len(shown))]
            legend.append((axes.barh(places, [times[i] for i in shown], thickness), name))
        drawn = [times[i] for times in series.values() for i in shown if times[i] > 0]
        if drawn and max(drawn) > _LINEAR_SPAN * min(drawn):
            axes.set_xscale("log")
            axes.set_xlim(left=min(drawn) / 3)
        labels = [_drawable(names[i], path, _LONGEST_LABEL) for i in shown]
        axes.set_yticks(range(len(shown)), labels, fontsize=8)
        axes.set(xlabel=quantity, ylim=(len(shown) - 0.4, -0.6), axisbelow=True)
        axes.xaxis.set_major_formatter(lambda time, _: f"{time:,.10g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(axis="x", alpha=0.3)


@contextmanager
def _axes(path: Path, title: str, height: float) -> Iterator[tuple[Any, list[tuple[Any, str]]]]:
    """Gives the axes to draw on, and the legend as a list to fill with artists and their names."""
    with _panels(path, title, height, 1) as ((axes,), legend):
        yield axes, legend


@contextmanager
def _panels(
    path: Path, title: str, height: float, count: int
) -> Iterator[tuple[list[Any], list[tuple[Any, str]]]]:
    """As `_axes`, for several that lie one above another and share their x axis."""
    import matplotlib
    from matplotlib.figure import Figure

    require_plot_path(path)
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's viewer has its own fonts
        figure = Figure(figsize=(8, height), dpi=120, layout="constrained")
        panels = list(figure.subplots(count, sharex=True, squeeze=False).flat)
        panels[0].set_title(_drawable(title, path, _LONGEST_TITLE))
        legend = list[tuple[Any, str]]()
        yield panels, legend
        if legend:
            labels = [_drawable(name, path, _LONGEST_TITLE) for _, name in legend]
            _add_legend(figure, [artist for artist, _ in legend], labels)
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix.lower().removeprefix("."))


def _add_legend(figure: Any, artists: list[Any], labels: list[str]) -> None:
    columns = min(len(labels), 3) if max(map(len, labels)) < _LONGEST_LABEL else 1
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns))
    # Matplotlib hides a label that begins with an underscore, so the names go in afterwards.
    legend = figure.legend(
        artists,
        ["-"] * len(labels),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _drawable(name: str, path: Path, longest: int) -> str:
    """`name`, with an escape for each character that would be drawn as an empty box."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    text = printable(name[: longest + 1])
    if path.suffix.lower() != ".svg":
        font = get_font(findfont(FontProperties()))
        text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
