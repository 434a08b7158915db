"""`mtia verilog` and `mtia image`. slow_systems.py has the larger systems."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.program_file import save_program
from hccl_compiler.system import FPGA, SLICE
from hccl_compiler.system_file import load_system
from rtl.spec.wqe import DType
from sim.fpga.bundle import merged_by_default
from tests.fpga.tools import check_with_every_tool, export, mtia


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    return export(tmp_path_factory.mktemp("chip"), "--system", "fpga")


def test_the_fpga_chip_satisfies_verilator_icarus_and_yosys(chip):
    check_with_every_tool(chip, "mtia")


def test_the_fpga_chip_has_one_memory_port(chip):
    (ports,) = re.findall(r"^module mtia\((.*?)\);", (chip / "mtia.v").read_text(), re.M | re.S)
    assert set(re.findall(r"m_axi_(\w+)_", ports)) == {"memory"}


def test_a_board_that_is_based_on_fpga_keeps_the_one_port(tmp_path):
    (tmp_path / "board.toml").write_text('base = "fpga"\nchip.clock_hz = 50_000_000\n')
    assert merged_by_default(load_system(tmp_path / "board.toml"))
    assert not merged_by_default(SLICE)


def test_no_file_names_a_local_path(chip):
    for name in (chip / "mtia.f").read_text().split():
        assert not re.search(rf"\.py\b|{re.escape(str(Path.cwd()))}", (chip / name).read_text())


def test_the_core_file_and_the_constraint_describe_the_design(chip):
    filesets = yaml.safe_load((chip / "mtia.core").read_text())["filesets"]
    assert filesets["rtl"]["files"] == (chip / "mtia.f").read_text().split()
    assert all((chip / name).is_file() for files in filesets.values() for name in files["files"])
    assert "-period 12.500 " in (chip / "mtia.sdc").read_text()


def test_the_header_compiles_and_has_the_address_map(chip, tmp_path):
    (tmp_path / "use.c").write_text(
        '#include "mtia_registers.h"\n'
        '_Static_assert(MTIA_NIC_BASE + MTIA_NIC_REGISTERS_MAC == 0x40020, "");\n'
        '_Static_assert(MTIA_CONTROL_REGISTERS_STATE == 0x20 && MTIA_RUN_STATE_DONE == 2, "");\n'
    )
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "riscv32-freestanding"]
    subprocess.run([*compiler, "-Werror", f"-I{chip}", "-c", "use.c"], cwd=tmp_path, check=True)


def test_the_same_input_gives_the_same_bytes(tmp_path, monkeypatch):
    exports = []
    for run in ("1", "2"):
        monkeypatch.setenv("MTIA_CACHE", str(tmp_path / f"cache{run}"))
        monkeypatch.setenv("PYTHONHASHSEED", run)
        exports.append(contents(export(tmp_path / run, "--system", "fpga", "--block", "nmc")))
    assert exports[0] == exports[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--block core", "no block 'core'"),
        ("--system fgpa", "fgpa"),
        ("--block nic --merged", "only the whole chip"),
    ],
)
def test_a_bad_request_is_named_and_writes_nothing(tmp_path, options, cause):
    result = mtia("verilog", "-o", tmp_path / "out", *options.split())
    assert result.returncode == 2 and cause in result.stderr
    assert not contents(tmp_path)


@pytest.fixture
def program(tmp_path):
    collective = Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=64, dtype=DType.FP32)
    save_program(compile_program(collective, FPGA, algorithm="ring"), tmp_path / "p.hccl")
    return tmp_path / "p.hccl"


def test_a_rank_that_the_program_lacks_is_refused(program, tmp_path):
    result = mtia("image", program, "--rank", 2, "-o", tmp_path / "out")
    assert result.returncode == 2 and "no rank 2" in result.stderr


def test_if_one_file_cannot_be_written_none_is(program, tmp_path):
    (tmp_path / "out" / "image.json").mkdir(parents=True)
    result = mtia("image", program, "--rank", 0, "-o", tmp_path / "out")
    assert result.returncode == 2 and "image.json" in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["image.json"]
