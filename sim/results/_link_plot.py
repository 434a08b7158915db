"""Draws the load of every link in a run."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import Mask
from sim.results._network_use import DOWN, UP, NetworkUse
from sim.results.plots import _axes

_FAILED_COLOUR = "tab:red"
_ROW_INCHES = 2.6
_MOST_CELLS = 80  # along an axis, so that each has a few pixels


def plot_link_load(path: Path, title: str, use: NetworkUse) -> None:
    """A map of the NICs' links and one of the uplinks, in each direction, with a cell a link."""
    from matplotlib.patches import Patch

    topology = use.topology
    rows = 2 if topology.spines else 1
    with _axes(path, title, height=0.6 + rows * _ROW_INCHES) as (whole, legend):
        figure = whole.figure
        figure.suptitle(whole.get_title())
        whole.remove()
        panels = figure.subplots(rows, 2, squeeze=False, sharey="row")
        for way, name in ((UP, "NIC to switch"), (DOWN, "switch to NIC")):
            shares = use.nic_link_utilisation[way].T
            image = _draw(panels[0, way], name, shares, topology.nic_works.T, "rank")
        panels[0, UP].set_ylabel("NIC")
        if topology.spines:
            _draw_uplinks(panels[1], use)
        figure.colorbar(
            image, ax=panels, label="share of the run in use", format=lambda x, _: f"{x:.0%}"
        )
        if not (topology.nic_works.all() and topology.uplink_works.all()):
            legend.append((Patch(color=_FAILED_COLOUR), "failed link"))


def _draw_uplinks(panels: Any, use: NetworkUse) -> None:
    """The planes stand side by side."""
    racks, planes, spines = use.topology.uplink_works.shape
    works = use.topology.uplink_works.reshape(racks, -1)
    for way, name in ((UP, "leaf to spine"), (DOWN, "spine to leaf")):
        axes = panels[way]
        _draw(axes, name, use.uplink_utilisation[way].reshape(racks, -1), works, "spine")
        if planes > 1:
            axes.set_xticks((np.arange(planes) + 0.5) * spines - 0.5, range(planes))
            axes.set_xlabel(f"plane, with {spines} spines in each")
            axes.vlines(np.arange(1, planes) * spines - 0.5, -0.5, racks - 0.5, color="white")
    panels[UP].set_ylabel("rack")


def _draw(axes: Any, name: str, shares: NDArray[np.float64], works: Mask, across: str) -> Any:
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    image = axes.imshow(
        np.ma.masked_array(_pooled(shares), _pooled(~works)),
        extent=(-0.5, shares.shape[1] - 0.5, shares.shape[0] - 0.5, -0.5),
        cmap=colormaps["viridis"].with_extremes(bad=_FAILED_COLOUR),
        vmin=0,
        vmax=1,
        aspect="auto",
        interpolation="nearest",
    )
    axes.set_title(f"{name}: up to {shares.max(initial=0, where=works):.0%}", fontsize=10)
    axes.set_xlabel(across)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return image


def _pooled(values: NDArray[Any]) -> NDArray[Any]:
    """A cell that links share shows the worst, or a lone hot or failed one could vanish."""
    for axis, count in enumerate(values.shape):
        firsts = np.linspace(0, count, min(count, _MOST_CELLS), endpoint=False).astype(int)
        values = np.maximum.reduceat(values, firsts, axis)
    return values
