from dataclasses import asdict
from pathlib import Path

import pytest

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from sim.baseline.logs import read_logs
from sim.baseline.system import H100
from sim.make.fit_baseline import LARGE_BYTES, fit, time_ratios

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "nccl-tests"
MAIN = {Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL}


@pytest.fixture(scope="module")
def rows():
    if not FOLDER.is_dir():
        pytest.skip(f"no third-party logs in {FOLDER}")
    return read_logs(FOLDER)


def large(rows):
    return [row for row in rows if row.kind in MAIN and row.size >= LARGE_BYTES]


def test_the_main_collectives_are_within_15_percent_from_1_gib(rows):
    assert len(large(rows)) == 95
    assert {(row.ranks, row.node_gpus) for row in rows} == {
        (4, 4),
        (8, 8),
        (16, 8),
        (10, 1),
        (80, 8),
    }
    ratios = time_ratios(H100.fitted, large(rows))
    assert ratios == pytest.approx(1, abs=0.15)
    assert 1 / ratios == pytest.approx(1, abs=0.15)  # in bandwidth as well as in time


def test_the_shipped_parameters_are_what_the_logs_give(rows):
    assert asdict(fit(rows)) == pytest.approx(asdict(H100.fitted), rel=0.01)


def test_node_shapes_left_out_of_the_fit_are_predicted(rows):
    unseen = [row for row in large(rows) if row.ranks in (4, 16)]
    fitted = fit([row for row in rows if row.ranks not in (4, 16)])
    assert time_ratios(fitted, unseen) == pytest.approx(1, abs=0.15)


def test_logs_that_cannot_give_a_parameter_are_refused(rows):
    with pytest.raises(HcclError, match="nic_gb_per_s"):
        fit([row for row in rows if row.ranks == row.node_gpus])


def test_a_log_gives_its_shape_and_its_out_of_place_times(tmp_path):
    ranks = (
        f"#  Rank  {r} Group  0 Pid 1 on node{r // 2} device  0 [0:1b:0] GPU" for r in range(4)
    )
    lines = ["# Collective test starting: alltoall_perf", *ranks]
    lines.append("  4096  256  float  none  -1  31.50  0.1  0.1  0  99.00  0.1  0.1  N/A")
    (tmp_path / "run.log").write_text("\n".join(lines))
    (row,) = read_logs(tmp_path)
    assert (row.kind, row.ranks, row.node_gpus, row.time_us) == (Kind.ALL_TO_ALL, 4, 2, 31.5)
    assert row.collective.count == 256


@pytest.mark.parametrize(
    ("title", "time", "cause"),
    [
        ("# nThread 1 nGpus 1", "31.50", "run.log, line 3: the log does not name its collective"),
        ("# Collective test starting: alltoall_perf", "0.00", "run.log, line 3: a time"),
        ("# Collective test starting: hypercube_perf", "31.50", "holds no logs"),
    ],
)
def test_a_log_that_cannot_be_used_is_refused(tmp_path, title, time, cause):
    rank = "#  Rank  0 Group  0 Pid 1 on node device  0 [0:1b:0] GPU"
    row = f"  4096  256  float  none  -1  {time}  0.1  0.1  0  99.00  0.1  0.1  N/A"
    (tmp_path / "run.log").write_text(f"{title}\n{rank}\n{row}")
    with pytest.raises(HcclError, match=cause):
        read_logs(tmp_path)
