"""What `mtia run` says of the network, on both engines that keep time."""

import json
import re
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.colors import to_rgba

from hccl_compiler._topology import Topology
from hccl_compiler.system import MTIA300
from sim.make._traffic import with_network
from sim.results._link_plot import plot_link_load
from sim.results._network_use import DOWN, NetworkUse

ENGINES = ("rtl", "model")
THIN = """[network]
scale_up_nics = 0
scale_out_nics = 1
scale_out_latency_ns = 1400
switch_buffer_bytes = 240_000
rack_size = 2
spines = 2
failed_uplinks = [[1, 0, 0], [7, 0, 0]]
"""
RUN = "run all_to_all --system thin.toml --ranks 4 --size 1M"


@pytest.fixture
def thin(mtia):
    Path("thin.toml").write_text(THIN)
    return mtia


@pytest.mark.parametrize("engine", ENGINES)
def test_the_summary_has_a_line_for_each_tier(thin, engine):
    done = thin(f"{RUN} --engine {engine} --plot load.svg")
    assert re.search(r"^network +scale-out links: mean \d+%, busiest \d+% \(", done.out, re.M)
    uplinks = r"^ +uplinks: mean \d+%, busiest 8\d% \(.*spine 1.* of plane 0\), queues up to"
    assert re.search(uplinks, done.out, re.M)
    assert re.search("^bottleneck +uplinks", done.out, re.M)
    assert "network.failed_uplinks names rack 7" in done.out
    assert "failed link" in Path("load.svg").read_text()


def test_both_engines_report_the_same_network(thin):
    rtl, model = (json.loads(thin(f"{RUN} --engine {e} --json").out)["network"] for e in ENGINES)
    for report in (rtl, model):
        assert (report["racks"], report["spines"], report["routing"]) == (2, 2, "spray")
        assert [tier["links"] for tier in report["tiers"].values()] == [8, 6]
        up = np.array(report["uplink_bytes"]["up"])
        # Half of each rank's MiB leaves its rack, with 82 bytes on every 4,096, and ACKs.
        assert not up[:, 0, 0].any() and up[:, 0, 1] == pytest.approx(2**20 * 1.025, rel=0.01)
    for name, tier in rtl["tiers"].items():
        for key, within in (("bytes", 0.01), ("peak_utilisation", 0.03), ("paused_us", 0.25)):
            assert model["tiers"][name][key] == pytest.approx(tier[key], rel=within), (name, key)
    assert rtl["tiers"]["scale-out links"]["paused_us"] > 0
    queues = [report["tiers"]["uplinks"]["peak_queue_bytes"] for report in (rtl, model)]
    assert queues[1] == pytest.approx(queues[0], rel=0.25)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--engine reference --plot load.png", "--plot needs an engine that keeps time"),
        ("--system h100 --plot load.png", "--plot has no meaning with h100"),
        ("--plot load.txt", "load.txt"),
    ],
)
def test_a_plot_that_cannot_be_drawn_is_refused_before_the_run(mtia, options, cause):
    done = mtia(f"run all_reduce {options}")
    assert (done.status, done.out) == (2, "") and cause in done.err
    assert not list(Path().iterdir())


def test_one_hot_link_and_one_failed_link_show_among_thousands(tmp_path):
    def pixels(use):
        plot_link_load(tmp_path / "load.png", "load", use)
        image = matplotlib.image.imread(tmp_path / "load.png")[:-60]  # without the legend
        colours = (colormaps["viridis"](1.0), to_rgba("tab:red"))
        return [int((np.abs(image - each).max(axis=2) < 0.01).sum()) for each in colours]

    use = NetworkUse.idle(Topology(with_network(MTIA300, failed_nics=[[2001, 3]]), 4096), 1000)
    of_the_colour_bar, failed = pixels(use)
    use.nic_links["bytes"][DOWN, 1234, 9] = 1e6
    assert pixels(use)[0] > of_the_colour_bar and failed > 0
