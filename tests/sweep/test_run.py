import csv
import multiprocessing
import os
import signal
import socket
from dataclasses import dataclass, field, replace

import psutil
import pytest
from distributed import LocalCluster
from filelock import FileLock

from hccl_compiler.errors import HcclError
from hccl_compiler.system import SLICE, Network
from sim.sweep import _workers, load_sweep, run_sweep
from sim.sweep._point import keys_of
from sim.timing import time_collective

GRID = """
systems = ["slice", "h100"]
collectives = "all_to_all_v"
sizes = ["4K", "64K", "1T"]
[fields]
network.scale_up_latency_ns = [500, 2000]
"""


def points_of(folder, text):
    (folder / "sweep.toml").write_text(text)
    return load_sweep(folder / "sweep.toml")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    points = points_of(folder, GRID)
    return points, run_sweep(points, folder, jobs=2)


@pytest.fixture
def quick(tmp_path):
    return points_of(
        tmp_path, 'systems = "h100"\ncollectives = "barrier"\nsizes = 0\nranks = [2, 9, 17, 25]'
    )


def test_the_table_holds_each_point_and_a_failed_one_loses_no_other(local):
    points, outcome = local
    rows = list(csv.DictReader(outcome.table.read_text().splitlines()))
    assert [row["network.scale_up_latency_ns"] for row in rows[::3]] == ["500", "2000", ""]
    assert [bool(row["error"]) for row in rows] == [False, False, True] * 3
    for point, row in zip(points, rows, strict=True):
        if not row["error"]:
            assert float(row["time_us"]) == time_collective(point.collective, point.system).time_us
    assert float(rows[3]["time_us"]) > float(rows[0]["time_us"]) + 1.5
    assert [path.read_bytes()[1:4] for path in outcome.plots] == [b"PNG"] * 2
    assert [path.name for path in outcome.plots] == [
        "all_to_all_v-4.png",
        "all_to_all_v-by-network.scale_up_latency_ns.png",
    ]
    sizes = [[row for row in outcome.rows if row["size"] == size] for size in (4096, 65536)]
    assert outcome.best == [min(each, key=lambda row: row["time_us"]) for each in sizes]


def test_dask_on_loopback_gives_the_same_table(local, tmp_path):
    points, outcome = local
    with LocalCluster(
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        n_workers=1,
        threads_per_worker=2,
        memory_limit=0,
        local_directory=tmp_path,
    ) as cluster:
        remote = run_sweep(points, tmp_path, scheduler=cluster.scheduler_address)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert remote.table.read_text() == outcome.table.read_text()


def test_a_scheduler_that_does_not_answer_is_named(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(_workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(HcclError, match="cannot reach a Dask scheduler"):
            run_sweep(quick, tmp_path, scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")


def test_an_interrupted_sweep_resumes_without_repeating_a_point(quick, tmp_path):
    def interrupt(done, _):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_sweep(quick, tmp_path, jobs=1, progress=interrupt)
    assert not multiprocessing.active_children()
    with (tmp_path / "points.jsonl").open("a") as journal:
        journal.write('\n{"key": "torn by a cra')

    measured = []
    outcome = run_sweep(quick, tmp_path, jobs=1, progress=lambda done, _: measured.append(done))
    assert (outcome.resumed, measured, outcome.failed) == (2, [3, 4], [])
    again = run_sweep(quick, tmp_path)
    assert (again.resumed, again.rows) == (4, outcome.rows)

    quick[0] = replace(quick[0], system=replace(quick[0].system, rack_size=1))
    assert run_sweep(quick, tmp_path).resumed == 3
    assert run_sweep(quick[:1], tmp_path, fresh=True).resumed == 0


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (9,)


def test_a_worker_that_dies_loses_only_its_point(quick, tmp_path):
    quick[1] = replace(quick[1], seed=Fatal())
    outcome = run_sweep(quick, tmp_path, jobs=1)
    assert [row["ranks"] for row in outcome.failed] == [9]
    assert "died" in outcome.failed[0]["error"]


def test_two_sweeps_cannot_share_a_folder(quick, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(HcclError, match="another sweep"):
        run_sweep(quick, tmp_path)


class Frozen:
    """Stops the process that unpickles it, so that none of its threads can end it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGSTOP,)


def test_an_interruption_ends_a_worker_that_does_not_answer(quick, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    quick[0] = replace(quick[0], seed=Frozen())
    with pytest.raises(KeyboardInterrupt):
        run_sweep(quick, tmp_path, jobs=2, progress=interrupt)
    assert not multiprocessing.active_children()
    assert run_sweep(quick[1:2], tmp_path).resumed == 1


def test_a_new_field_changes_the_key_of_a_result_only_once_it_is_set(quick):
    @dataclass(frozen=True, kw_only=True)
    class Later(Network):
        tiers: int = field(default=0, repr=False)

    Later.__qualname__ = Network.__qualname__
    networks = [Network(), Later(), Later(tiers=4)]
    old, unset, changed = keys_of(
        [replace(quick[0], system=replace(SLICE, network=each)) for each in networks]
    )
    assert old == unset != changed
