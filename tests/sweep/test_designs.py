"""Sweeps of workloads, groups, chunks and users' algorithms, measured in this process."""

import re

import pytest

from hccl_compiler import Collective, compile_program, load_system
from hccl_compiler.errors import HcclError
from sim.run import run_program
from sim.sweep import _report, _run, load_sweep, run_sweep
from sim.sweep._plots import plan_plots
from sim.sweep._point import measure

TABLE = "name,collective,size,time_us,ranks\nwork,compute,,{},2\nsum,all_reduce,64K,,2\n"
CHAIN = "def chain(plan):\n    plan.reduce(plan.rank, {0})\n    plan.copy({0}, plan.rank)\n"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    def here(points, _):
        yield from ((index, measure(point)) for index, point in points.items())

    def sweep(text):
        (tmp_path / "s.toml").write_text(f'systems = "slice"\n{text}')
        points = load_sweep(tmp_path / "s.toml")
        return points, run_sweep(points, tmp_path / "out")

    monkeypatch.setattr(_run, "in_processes", here)
    return sweep


def alone(group, size, **options):
    collective = Collective.of_size("all_reduce", group, size)
    program = compile_program(collective, load_system("slice"), **options)
    return run_program(program, engine="model").time_us


def test_a_workload_is_timed_on_each_design_and_the_best_is_named(sweep, tmp_path):
    (tmp_path / "job.csv").write_text(TABLE.format(100))
    grid = 'workloads = "job.csv"\nslow = ["none", "1:1.5"]\n'
    grid += "fields.network.scale_up_latency_ns = [2000, 500]"
    points, outcome = sweep(grid)
    far, far_slow, near, near_slow = outcome.rows
    assert (far["compute_us"], far_slow["compute_us"]) == pytest.approx((100, 125))
    assert far_slow["total_us"] == pytest.approx(far["total_us"] + 50, rel=0.02)
    assert near["total_us"] < far["total_us"] - 1.5
    assert outcome.best == [near, near_slow]
    *_, title, _, first, _ = _report.as_text(points, outcome, table_saved=True).splitlines()
    assert (title, first.split()[:2]) == ("The best point for each job:", ["slice", "500"])

    assert sweep(grid)[1].resumed == 4
    (tmp_path / "job.csv").write_text(TABLE.format(200))
    assert sweep(grid)[1].resumed == 0


def test_a_setting_that_changes_no_time_is_named(sweep):
    grid = 'collectives = "barrier"\nsizes = 0\n[fields.network]\nretry_forever = [true, false]\n'
    text = _report.as_text(*sweep(grid + "scale_up_latency_ns = [500, 900]"), table_saved=True)
    assert re.findall(r"No time changes with (\S+),", text) == ["network.retry_forever"]


def test_a_group_and_a_chunk_reach_the_compiler(sweep):
    grid = 'collectives = "all_reduce"\nsizes = "256K"\ngroups = "1-5:2"\nchunks = ["auto", "1K"]'
    expected = [alone((1, 3, 5), 1 << 18, chunk_bytes=chunk) for chunk in (None, 1024)]
    assert [row["time_us"] for row in sweep(grid)[1].rows] == expected
    assert expected[0] < expected[1]


def test_the_groups_of_an_axis_run_side_by_side(sweep):
    grid = 'collectives = "all_reduce"\nsizes = "256K"\nmesh = "tp=2,dp=2"\ngroups = "dp"'
    (row,) = sweep(grid)[1].rows
    assert row["time_us"] == pytest.approx(alone((0, 2), 1 << 18), rel=0.02)


def test_a_users_algorithm_is_measured_again_once_its_file_changes(sweep, tmp_path):
    grid = 'collectives = "all_reduce"\nsizes = "64K"\nalgorithms = ["auto", "mine.py:chain"]'
    (tmp_path / "mine.py").write_text(CHAIN.format(0))
    auto, own = sweep(grid)[1].rows
    assert own["chosen_algorithm"] == "chain" and own["time_us"] > auto["time_us"]
    (tmp_path / "mine.py").write_text(CHAIN.format("plan.owner"))
    outcome = sweep(grid)[1]
    assert outcome.resumed == 1 and outcome.rows[1]["time_us"] < own["time_us"]


def test_the_tables_of_addresses_are_one_value(tmp_path):
    tables = (
        f'[[fields.network.addresses]]\nrank = {n}\nipv4 = "10.1.1.{n + 1}"\n' for n in (0, 1)
    )
    (tmp_path / "s.toml").write_text('collectives = "barrier"\nsizes = 0\n' + "".join(tables))
    (point,) = load_sweep(tmp_path / "s.toml")
    assert [row.ipv4 for row in point.system.network.addresses] == ["10.1.1.1", "10.1.1.2"]


@pytest.mark.parametrize("line", [f"jitter = {'9' * 400}", 'algorithms = "a\\u0000.py:b"'])
def test_an_absurd_value_is_refused_with_its_line(sweep, line):
    with pytest.raises(HcclError, match="line 3"):
        sweep(f'workloads = "llm-small"\n{line}')


def test_fields_that_change_together_share_a_plot(tmp_path):
    (tmp_path / "s.toml").write_text(
        'collectives = "barrier"\nsizes = 0\n[fields]\nchip.engines = [4, 8]\nnetwork = ['
        "{ scale_up_nics = 8, scale_out_nics = 2 }, { scale_up_nics = 6, scale_out_nics = 4 }]"
    )
    plots = plan_plots(load_sweep(tmp_path / "s.toml"))
    assert {plot.title for plot in plots} == {"barrier on 4 ranks"}
    assert [plot.axis for plot in plots] == [
        ("size",),
        ("chip.engines",),
        ("network.scale_up_nics", "network.scale_out_nics"),
    ]
