from pathlib import Path

import pytest

from hccl_compiler.errors import HcclError
from sim.sweep import _file, load_sweep
from tests.readers.saved import saved_in_every_way

LEAST = 'collectives = "all_reduce"\nsizes = "1M"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_sweep(tmp_path / "s.toml")

    return load


def test_the_example_is_a_grid_in_which_the_baseline_runs_once():
    points = load_sweep(Path(__file__).parents[2] / "docs" / "examples" / "nic-split.toml")
    chips = [point.system for point in points if point.system.name == "mtia300"]
    assert (len(points), len(chips)) == (50, 40)
    assert {(s.chip.engines, s.network.scale_up_nics, s.network.scale_out_nics) for s in chips} == {
        (engines, *split) for engines in (4, 16) for split in ((8, 2), (6, 4))
    }
    assert [point.size >> 20 for point in points[:5]] == [1, 4, 16, 64, 256]


@saved_in_every_way
def test_a_sweep_is_read_however_it_was_saved(load, save):
    text = '# é\nCollective = "AllReduce"\nsize = 1048576\n'
    assert load(save(text)) == load(LEAST)


def test_a_system_file_lies_beside_the_sweep_and_the_baseline_shares_rack_size(load, tmp_path):
    (tmp_path / "mine.toml").write_text("network.link_gbit_per_s = 400")
    points = load(LEAST + 'systems = ["mine.toml", "h100"]\n[fields.network]\nrack_size = [2, 4]')
    assert [(p.system.network.link_gbit_per_s, p.system.network.rack_size) for p in points[:2]] == [
        (400, 2),
        (400, 4),
    ]
    assert [point.system.rack_size for point in points[2:]] == [2, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "in collectives, give at least one"),
        ("sizes = [1M]", "not valid TOML.*line 1"),
        (LEAST + "rnaks = 4", "line 3: unknown key 'rnaks' .did you mean ranks"),
        (LEAST + "size = 4", "line 2: sizes is set twice"),
        (LEAST + "ranks = [4, 0]", "line 3: in ranks, 0 is not"),
        pytest.param(LEAST + "ranks = 0x" + "f" * 5000, "line 3: .*that large", id="huge"),
        pytest.param(LEAST + "fields.name = 0x" + "f" * 5000, "name is too large", id="huge field"),
        pytest.param(LEAST + "a." * 9999 + "a = 1", "limit of 32 parts", id="deep"),
        (LEAST + "[fields]\nchip = [{ nic = {} }]", "line 4: in chip, .*sets nothing"),
        (LEAST + "[fields]\n\nnetwork.rack_size = 1e18", "line 5: .*rack_size must be from 1"),
        (LEAST + "ranks = true", "line 3: in ranks, True is not"),
        (LEAST + "dtypes = []", "line 3: in dtypes, give at least one"),
        (LEAST + 'engine = "reference"', "line 3: .*unknown engine"),
        (LEAST + 'systems = "mtia30"', "line 3: .*did you mean mtia300"),
        (LEAST.replace('"1M"', "{ from = 1 }"), "line 2: in sizes, a range"),
        (LEAST + "[fields]\nranks = [2]", "line 4: .*above the line"),
        (LEAST + "[fields]\nengines = [2]", "did you mean chip.engines"),
        (LEAST + "[fields]\nchip.engines = []", "line 4: in chip.engines, give at least one"),
        (LEAST + "[fields]\nchip.engines = [4, 99]", "chip.engines = 99: .*from 1 to 32"),
        (LEAST + "[fields]\nchip.engines = [[4]]", "chip.engines must be a whole number"),
        (LEAST + "[fields]\nchip = [{}]", "line 4: in chip, .*sets nothing"),
        (LEAST + 'systems = "h100"\n[fields]\nchip.engines = 4', "h100 has no field chip.engines"),
        (LEAST + "chunks = 0", "line 3: in chunks, 0 is not"),
        (LEAST + "groups = [0, 1]", "line 3: in groups, 0 is not a group"),
        (LEAST + 'groups = "tp"', "line 3: in groups, .*there is no mesh"),
        (LEAST + 'ranks = 4\ngroups = "0-7"', "line 4: in groups, there is no rank 7"),
        (LEAST + 'ranks = 4\nmesh = "tp=8"', "line 4: in meshes, .*has 8 ranks, not 4"),
        (LEAST + 'algorithms = "lost.py:ring"', "line 3: in algorithms, cannot read .*lost.py"),
        (LEAST + "jitter = 0.1", "line 3: jitter has no meaning in a sweep of collectives"),
        (LEAST + 'workloads = "llm"', "line 1: collectives has no meaning in a sweep of workloads"),
        ('workloads = "lmm"', "line 1: in workloads, .*did you mean llm"),
        ('workloads = "llm-small"\njitter = 5', "line 2: in jitter, .*from 0 to 1"),
        ('workloads = "llm-small"\nslow = "99:2"', "line 2: in slow, rank 99 cannot be slow"),
        (f'workloads = "moe"\nranks = {list(range(1, 300))}', "limit is 256"),
        (LEAST + f"ranks = {[2] * 400}\ndtypes = {['fp32'] * 400}", "limit of 100,000 points"),
    ],
)
def test_a_bad_sweep_is_refused_by_its_line_or_field(load, text, cause):
    with pytest.raises(HcclError, match=f"s.toml.*{cause}"):
        load(text)


def test_too_many_points_are_refused_before_any_system_is_built(load, monkeypatch):
    monkeypatch.delattr(_file, "override_system")
    many = list(range(1, 301))
    axes = f"[fields.network]\nscale_up_latency_ns = {many}\nscale_out_latency_ns = {many}"
    with pytest.raises(HcclError, match="limit of 100,000 points"):
        load(f"{LEAST}ranks = [2, 4]\n{axes}")


def test_failures_are_one_value_or_an_axis_by_their_depth(load):
    grid = LEAST + "[fields]\nnetwork.failed_nics = "
    assert [p.system.network.failed_nics for p in load(grid + "[[0, 1], [2, 3]]")] == [
        ((0, 1), (2, 3))
    ]
    points = load(grid + "[[], [[0, 1]]]")
    assert [point.system.network.failed_nics for point in points] == [(), ((0, 1),)]
    assert [point.as_row()["network.failed_nics"] for point in points] == ["[]", "[[0, 1]]"]


def test_groups_are_lists_of_ranks_or_axes_of_a_mesh(load):
    points = load(LEAST + 'mesh = "tp=2,dp=3"\ngroups = ["tp", "dp", "0-4:2", [5, 1]]')
    assert [point.groups for point in points] == [
        ((0, 1), (2, 3), (4, 5)),
        ((0, 2, 4), (1, 3, 5)),
        ((0, 2, 4),),
        ((5, 1),),
    ]
    assert [point.ranks for point in points] == [2, 3, 3, 2]


def test_the_baseline_runs_once_for_all_chunks(load):
    chunks = 'chunks = ["auto", { from = "4K", to = "16K" }]\nsystems = ["slice", "h100"]'
    assert [point.chunk for point in load(LEAST + chunks)] == ["auto", 4096, 8192, 16384, None]
