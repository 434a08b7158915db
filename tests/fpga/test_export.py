"""`mtia verilog` and `mtia image`. slow_systems.py has the larger systems."""

import json
import re
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.program_file import load_program, save_program
from hccl_compiler.system import FPGA, SLICE
from hccl_compiler.system_file import load_system, override_system
from rtl.common.replicate import mark_used
from rtl.export.ports import standard_ports
from rtl.spec.config import ChipConfig
from rtl.spec.wqe import DType
from sim.cli.export import image, verilog
from sim.fpga.bundle import TOPS, _design, bundle, merged_by_default
from sim.fpga.image import rank_files
from sim.tools.verilator import find_verilator
from tests.compatibility.hardware import header_constants, ports_of_verilog
from tests.fpga.tools import check_with_every_tool, export, mtia

COLLECTIVE = Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=64, dtype=DType.FP32)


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


def test_a_released_script_that_spells_out_the_fpga_chip_keeps_the_one_port():
    chip = FPGA.chip
    spelled = ChipConfig(clock_hz=chip.clock_hz, engine=chip.engine, nmc=chip.nmc, nic=chip.nic)
    assert merged_by_default(replace(FPGA, chip=spelled))


@pytest.mark.parametrize(
    ("text", "merged", "warns"),
    [
        ('base = "fpga"\nchip.nic.qps = 8', False, True),
        ('base = "fpga"\nchip.nic.qps = 8\nchip.merged_memory_ports = true', True, False),
        ('base = "fpga"\nchip.nic.qps = 8\nchip.merged_memory_ports = false', False, False),
        ('base = "fpga"\nchip.merged_memory_ports = false', False, False),
        ('base = "fpga"\nchip.clock_hz = 50e6', True, False),
        ('base = "slice"', False, False),
    ],
)
def test_a_field_chooses_the_memory_ports_or_a_message_says_so(
    tmp_path, monkeypatch, capsys, text, merged, warns
):
    designs = []

    def record_design(design, top):
        mark_used(design)
        designs.append(design)
        return {}

    monkeypatch.setattr("sim.fpga.bundle.verilog_files", record_design)
    (tmp_path / "board.toml").write_text(text)
    verilog(tmp_path / "out", str(tmp_path / "board.toml"))
    assert ("memory" in designs[0].signature.members) == merged
    assert ("chip.merged_memory_ports" in capsys.readouterr().err) == warns


def test_the_choice_of_memory_ports_changes_no_program(program, tmp_path):
    board = override_system(FPGA, {"chip.merged_memory_ports": False})
    save_program(compile_program(COLLECTIVE, board, algorithm="ring"), tmp_path / "board.hccl")
    assert (tmp_path / "board.hccl").read_bytes() == program.read_bytes()
    assert load_program(program, system=board).system == board


def test_the_export_is_clean_beside_other_files_directives(chip, tmp_path):
    """Whichever comes first, Verilator wants a timescale in every module or in none."""
    (tmp_path / "before.v").write_text("`default_nettype none\n")
    (tmp_path / "after.v").write_text("`timescale 1ns/1ps\nmodule other;\nendmodule\n")
    verilator = find_verilator()
    sources = ["mtia.vlt", tmp_path / "before.v", "-F", "mtia.f", tmp_path / "after.v"]
    command = [verilator.program, "--lint-only", "--top-module", "mtia", *sources]
    lint = subprocess.run(command, cwd=chip, env=verilator.env, capture_output=True, text=True)
    assert (lint.returncode, lint.stderr) == (0, "")


def test_the_waivers_hide_nothing_in_a_users_own_file(chip, tmp_path):
    (tmp_path / "own_mtia.v").write_text(
        "module own(input [3:0] a, output [1:0] b);\nassign b = a;\nendmodule\n"
    )
    verilator = find_verilator()
    command = [verilator.program, "--lint-only", chip / "mtia.vlt", tmp_path / "own_mtia.v"]
    lint = subprocess.run(command, env=verilator.env, capture_output=True, text=True)
    assert "%Warning-WIDTHTRUNC" in lint.stderr


def test_a_systems_name_reaches_no_exported_text(tmp_path):
    name = 'x */ "\n`include \x1b[2J\r'
    system = override_system(FPGA, {"name": name})
    assert bundle(system, "nmc") == bundle(FPGA, "nmc")
    manifest = rank_files(compile_program(COLLECTIVE, system), 0)["image.json"]
    assert json.loads(manifest)["system"] == name
    assert manifest.replace(b"\n", b"").decode("ascii").isprintable()


def test_no_file_names_a_local_path(chip):
    for name in (chip / "mtia.f").read_text().split():
        paths = set(re.findall(r"[\w./]*(?:/\w|\.py\b)[\w./]*", (chip / name).read_text()))
        assert paths and all(path.startswith("rtl/") and Path(path).is_file() for path in paths)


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


@pytest.mark.parametrize(
    ("block", "port", "layout"),
    [
        ("nmc", "work_payload", "REDUCTION"),
        ("nic", "doorbell_payload", "WORK_REQUEST"),
        ("engine", "requests_payload", "ROUTED_REQUEST"),
    ],
)
def test_an_extended_block_has_the_layout_that_its_header_gives(tmp_path, block, port, layout):
    folder = export(tmp_path, "--system", "fpga", "--block", block, "--extended")
    ports = ports_of_verilog((folder / f"{TOPS[block]}.v").read_text(), TOPS[block])
    constants = header_constants((folder / "mtia_registers.h").read_text())

    def bits(name):
        widths = (key for key in constants if key.startswith(name) and key.endswith("_WIDTH"))
        return sum(constants[key] for key in widths)

    assert int(ports[port][1:]) == bits(f"EXTENDED_{layout}_") > bits(f"{layout}_")


@pytest.mark.parametrize("ports", ["merged", "separate"])
def test_a_grid_adds_its_port_and_no_other(chip, ports):
    def widths(grid):
        design = _design(FPGA.chip, None, ports == "merged", False, grid)
        mark_used(design)
        return {
            p.name: (p.is_input, len(p.value))
            for p in standard_ports(design)
            if p.value is not None
        }

    constants = header_constants((chip / "mtia_registers.h").read_text())
    assert widths(True) == widths(False) | {
        "grid_tasks_valid": (False, 1),
        "grid_tasks_ready": (True, 1),
        "grid_tasks_payload": (False, constants["GRID_TASK_ARGUMENT_SHIFT"] + 64),
        "grid_done_valid": (True, 1),
        "grid_done_payload": (True, constants["TASK_DONE_FAILED_SHIFT"] + 1),
        "grid_cancel": (False, 1),
    }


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
        ("--extended", "only a block"),
        ("--block nic --grid", "only the whole chip can have a grid port"),
    ],
)
def test_a_bad_request_is_named_and_writes_nothing(tmp_path, options, cause):
    result = mtia("verilog", "-o", tmp_path / "out", *options.split())
    assert result.returncode == 2 and cause in result.stderr
    assert not contents(tmp_path)


@pytest.fixture
def program(tmp_path):
    save_program(compile_program(COLLECTIVE, FPGA, algorithm="ring"), tmp_path / "p.hccl")
    return tmp_path / "p.hccl"


def test_a_rank_that_the_program_lacks_is_refused(program, tmp_path):
    result = mtia("image", program, "--rank", 2, "-o", tmp_path / "out")
    assert result.returncode == 2 and "no rank 2" in result.stderr


def test_if_one_file_cannot_be_written_none_is(program, tmp_path):
    (tmp_path / "out" / "image.json").mkdir(parents=True)
    result = mtia("image", program, "--rank", 0, "-o", tmp_path / "out")
    assert result.returncode == 2 and "image.json" in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["image.json"]


@pytest.mark.parametrize("generation", [-1, 1 << 24])
def test_a_generation_that_would_repeat_anothers_psns_is_refused(program, tmp_path, generation):
    with pytest.raises(HcclError, match="a generation is from 0 to 16777215"):
        image(program, tmp_path / "out", 0, generation)


def test_a_write_that_fails_leaves_the_old_files_whole(program, tmp_path):
    image(program, tmp_path / "out", 0)
    old = contents(tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert max(old, key=lambda name: len(old[name])) == "image.json"  # the last to be written
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old["image.json"]) - 50, limits[1]))
    try:
        with pytest.raises(HcclError, match=r"cannot write .*image\.json"):
            image(program, tmp_path / "out", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "out") == old


def test_a_folder_that_cannot_be_made_is_refused_before_any_work(program):
    with pytest.raises(HcclError, match=r"p\.hccl is not a folder"):
        verilog(program / "out", "no such system")
