"""Files that users stored with the release open whole, and give the bits that they gave."""

import csv
import hashlib
import json
import shutil

import pytest

from hccl_compiler import load_program, load_system, override_system
from hccl_compiler.splits import load_splits
from sim.sweep import load_sweep, run_sweep
from tests.compatibility import stored
from tests.compatibility.release import FOLDER, recorded

CONTENTS, RUNS = recorded("contents"), recorded("runs")


@pytest.mark.parametrize(("name", "released"), CONTENTS["programs"].items())
def test_a_program_opens_whole_beside_its_system(name, released):
    assert stored.describe_program(FOLDER / name) == released
    file = FOLDER / f"{released['system']}.toml"
    system = load_system(file if file.exists() else released["system"])
    built_for = override_system(system, {"network.spines": 0})  # it keeps its ideal switches
    assert load_program(FOLDER / name, system=system).system == built_for


def test_a_program_for_a_board_that_is_based_on_fpga_equals_its_system(tmp_path):
    body = (FOLDER / "fpga.hccl").read_bytes()[:-32].replace(b'"name":"fpga"', b'"name":"mine"')
    (tmp_path / "mine.hccl").write_bytes(body + hashlib.sha256(body).digest())
    (tmp_path / "mine.toml").write_text('base = "fpga"\n')
    assert load_program(tmp_path / "mine.hccl").system == load_system(tmp_path / "mine.toml")


@pytest.mark.parametrize("run", RUNS)
def test_a_program_gives_its_released_bits_and_cycles(run):
    """The bits never change. A commit that means to change the timing records the new cycles."""
    name, engine = run.split()
    assert stored.run_stored_program(FOLDER / name, engine) == RUNS[run]


def test_images_give_the_bits_of_their_program():
    assert stored.run_stored_images(FOLDER) == RUNS["fpga.hccl rtl"]["bits"]


def test_a_system_file_keeps_the_value_of_every_released_field():
    today, released = stored.describe_system(FOLDER / "slow-hbm.toml"), CONTENTS["system"]
    assert {name: today.get(name) for name in released} == released


def test_a_workload_has_its_released_steps():
    assert stored.describe_workload(FOLDER / "training-step.csv") == CONTENTS["workload"]


def test_a_splits_file_has_its_released_counts():
    assert json.dumps(load_splits(FOLDER / "splits.txt")) == CONTENTS["splits"]


def test_a_sweep_has_its_released_points():
    assert stored.describe_sweep(FOLDER / "sweep.toml") == CONTENTS["sweep"]


def test_a_sweep_resumes_from_released_results_and_keeps_every_cell(tmp_path):
    def rows(folder):
        with (folder / "results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    results = shutil.copytree(FOLDER / "sweep-results", tmp_path / "results")
    released = rows(results)
    outcome = run_sweep(load_sweep(FOLDER / "sweep.toml"), results, jobs=1)
    assert outcome.resumed == len(released) == 9
    assert [{name: row[name] for name in released[0]} for row in rows(results)] == released
