from dataclasses import asdict, astuple
from itertools import product
from pathlib import Path

import pytest

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from sim.baseline._coverage import load_coverage
from sim.baseline.collectives import estimate
from sim.baseline.logs import Measurement, read_logs
from sim.baseline.system import H100, Fitted, GpuSystem
from sim.make.fit_baseline import LARGE_BYTES, _coverage, fit, time_ratios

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


def test_our_own_logs_give_every_row_that_has_a_size():
    found = read_logs(Path(__file__).with_name("logs"))
    assert [astuple(row) for row in found] == [
        ("one_node.txt", Kind.ALL_REDUCE, 2, 2, 4096, 20.48),
        ("two_nodes.log", Kind.ALL_GATHER, 4, 2, 8192, 40.96),
        ("two_nodes.log", Kind.ALL_GATHER, 4, 2, 8 << 20, 131.07),
        ("two_nodes.log", Kind.ALL_GATHER, 4, 2, 8 << 30, 1e6),
        ("two_nodes.log", Kind.SEND_RECV, 2, 1, 1 << 20, 52.43),
    ]


def test_the_shipped_coverage_is_what_the_logs_give(rows):
    assert tuple(_coverage(rows)) == load_coverage()


def made_up(fitted, shapes):
    """The rows that a cluster would log if it behaved exactly as the formulas say."""
    for (nodes, gpus), kind, size in product(shapes, sorted(MAIN), (1 << 20, 4 << 30)):
        collective = Collective.of_size(kind, nodes * gpus, size)
        time_us = estimate(collective, GpuSystem(rack_size=gpus, fitted=fitted)).time_us
        yield Measurement(
            log="", kind=kind, ranks=nodes * gpus, node_gpus=gpus, size=size, time_us=time_us
        )


def test_the_fit_finds_the_parameters_that_made_the_logs():
    truth = Fitted(**{name: 0.9 * value for name, value in asdict(H100.fitted).items()})
    found = fit(list(made_up(truth, [(1, 8), (3, 1), (3, 8)])))
    assert asdict(found) == pytest.approx(asdict(truth), rel=0.01)


def test_logs_of_one_node_cannot_give_the_rate_of_a_nic():
    with pytest.raises(HcclError, match="nic_gb_per_s"):
        fit(list(made_up(H100.fitted, [(1, 8)])))
