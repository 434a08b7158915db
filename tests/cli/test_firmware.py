"""`mtia firmware`, and --firmware in `run`, `verilog` and `image`."""

import json
import re
import struct
import subprocess
from pathlib import Path

import pytest
import unicorn
from unicorn import riscv_const

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import FPGA, SLICE
from rtl.engine.processor import Processor
from rtl.spec.engine_registers import CoreCommand, EngineRegisters
from rtl.spec.registers import engine_base
from sim import DeviceFault, RtlOptions, RtlSession
from sim.fpga._firmware import with_firmware
from sim.host._firmware.build import read_firmware, standard_firmware
from sim.tools.sources import verilog_files
from tests.fpga.tools import icarus_programs

RUN = "run all_reduce --ranks 2 --size 1K"
CHECKS_ITSELF = """#include <string.h>
#include "hardware.h"
static const int32_t numbers[] = {-1234567, 89, 1000};
static volatile uint32_t bytes;
__attribute__((noinline)) static void finish(int32_t answer)
{
    if (answer == -1234567 / 89 * 1000)
        read_register(0x100);
}
void run(void)
{
    int32_t copy[3];
    bytes = sizeof copy;
    memcpy(copy, numbers, bytes);
    finish(copy[0] / copy[1] * copy[2]);
    __builtin_trap();
}
"""


def test_the_standard_firmware_runs_from_its_elf_file(mtia):
    assert mtia("firmware -o kept").out.split() == ["kept/firmware.elf", "kept/firmware.lst"]
    assert Path("kept/firmware.lst").read_text() == mtia("firmware").out
    built_in = json.loads(mtia(f"{RUN} --json").out)
    loaded = json.loads(mtia(f"{RUN} --json --firmware kept/firmware.elf").out)
    assert (loaded["wrong"], loaded["cycles"]) == (0, built_in["cycles"])


def test_the_core_computes_with_the_helpers_and_its_fault_names_the_line(mtia):
    Path("mine.c").write_text(CHECKS_ITSELF)
    ended = mtia(f"{RUN} --firmware mine.c")
    where = r"in read_register at hardware.h:\d+, inlined in finish at mine.c:8"
    found = re.search(rf"rank 1: BAD_CORE_ACCESS at .*(PC (0x\w+) {where})", ended.err)
    assert ended.status == 1 and found
    assert mtia(f"firmware mine.c --pc {found[2]}").out.startswith(f"{found[1]}: lw ")


def test_a_stuck_run_says_where_the_cores_are(tmp_path):
    path = tmp_path / "spin.c"
    path.write_text("void run(void)\n{\n    for (;;);\n}\n")
    program = compile_program(Collective.of_size("all_reduce", 2, 64), SLICE)
    options = RtlOptions(firmware=path, patience_cycles=2000)
    with RtlSession(SLICE, 2, options=options) as session, pytest.raises(DeviceFault) as caught:
        session.run(program)
    assert str(caught.value).splitlines()[1:] == [
        "  rank 0, engine 0 and 1 more: the core is at PC 0x14 in run at spin.c:3"
    ]


def test_an_image_loads_the_firmware_before_all_else(mtia):
    Path("mine.c").write_text(CHECKS_ITSELF)
    mtia("compile all_reduce --ranks 2 --size 1K --system fpga -o a.hccl")
    assert not mtia("image a.hccl --rank 0 -o plain").err
    assert not mtia("image a.hccl --rank 0 -o own --firmware mine.c").status
    plain, own = (json.loads(Path(f, "image.json").read_text())["setup"] for f in ("plain", "own"))
    assert own[-len(plain) :] == plain
    halt, *stores, restart = own[: -len(plain)]
    core = engine_base(0) + EngineRegisters.CORE.offset
    assert (halt, restart) == ([core, CoreCommand.HALT], [core, CoreCommand.RESTART])
    firmware = read_firmware(FPGA.chip, Path("own/firmware.elf"))
    assert struct.pack("<3i", -1234567, 89, 1000) in firmware.data
    stored = b"".join(word.to_bytes(4, "little") for _, word in stores[1::2])
    assert stored == firmware.code + firmware.data
    assert "own/firmware.elf is from an earlier" in mtia("image a.hccl --rank 0 -o own").err


def test_verilog_with_other_firmware_is_what_amaranth_would_make(tmp_path):
    def verilog(firmware):
        processor = Processor(ram_bytes=8192, code=firmware.code, constants=firmware.data)
        return verilog_files(processor, "mtia_engine")

    (tmp_path / "mine.c").write_text(CHECKS_ITSELF)
    mine = read_firmware(FPGA.chip, tmp_path / "mine.c")
    assert with_firmware(verilog(standard_firmware(FPGA.chip)), mine) == verilog(mine)


def trace_on_icarus(top):
    """The rows that the engine in this folder logs, with all its inputs low."""
    module = Path(f"{top}.v").read_text().partition("endmodule")[0]
    inputs = re.findall(r"^  input (?:\[.*\] )?(\w+);", module, re.MULTILINE)
    pins = ", ".join(f".{name}({name if name in ('clk', 'rst') else 0})" for name in inputs)
    Path("bench.v").write_text(
        f"module bench; reg clk = 0, rst = 1; {top} dut({pins}); always #1 clk = ~clk;\n"
        "initial begin #8 rst = 0; #3000 $finish; end endmodule\n"
    )
    for program, *arguments in (
        ("iverilog", "-g2005", "-s", "bench", "-f", f"{top}.f", "bench.v"),
        ("vvp", "a.out"),
    ):
        subprocess.run([icarus_programs() / program, *arguments], check=True, capture_output=True)
    (trace,) = Path().glob("*.trace")
    return [line.split("\t") for line in trace.read_text().splitlines()]


def test_an_export_runs_the_firmware_and_traces_what_unicorn_executes(mtia):
    Path("mine.c").write_text(CHECKS_ITSELF)
    options = "--system fpga --block engine --firmware mine.c --trace-instructions"
    assert not mtia(f"verilog {options} -o .").status
    *rows, last = trace_on_icarus("mtia_engine_axil")
    assert last[3:5] == ["fault", "0x30100"] and last[6].endswith("in finish at mine.c:8")
    assert f"{last[1]}  {last[2]}  {last[5]}\n" in Path("firmware.lst").read_text()
    assert len(rows) > 200 and int(rows[1][0]) == int(rows[0][0]) + 1

    firmware = read_firmware(FPGA.chip, Path("firmware.elf"))
    cpu = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
    cpu.mem_map(0, 0x2_0000)
    cpu.mem_write(0, firmware.code.ljust(0x1_0000) + firmware.data)
    pc = 0
    for _, logged_pc, word, value, address, text, _ in rows:
        assert (int(logged_pc, 16), int(word, 16)) == (pc, firmware.word_at(pc))
        cpu.emu_start(pc, -1, count=1)
        pc = cpu.reg_read(riscv_const.UC_RISCV_REG_PC)
        if text.startswith("sw "):
            assert int(value, 16) == int.from_bytes(cpu.mem_read(int(address, 16), 4), "little")
        elif not text.startswith(("b", "sb ", "sh ")) and (rd := int(word, 16) >> 7 & 31):
            assert int(value, 16) == cpu.reg_read(riscv_const.UC_RISCV_REG_X0 + rd)
    assert pc == int(last[1], 16)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} --engine model --firmware f.elf", "--firmware needs the rtl engine"),
        (f"{RUN} --engine reference --firmware f.elf", "--firmware needs the rtl engine"),
        (f"{RUN} --firmware f.elf", "f.elf is not an ELF file"),
        (f"{RUN} --firmware f.elf --pcap f.elf", "--pcap would overwrite f.elf"),
        ("verilog --firmware f.elf -o out", "f.elf is not an ELF file"),
        ("verilog --block nic --firmware f.elf -o out", "the nic runs no firmware"),
        ("verilog --block nmc --trace-instructions -o out", "the nmc runs no firmware"),
        ("firmware --system fpga --pc 1c4", "an address is a number such as"),
        ("firmware --system fpga --pc 0x6", "no instruction starts at"),
    ],
)
def test_what_cannot_be_done_is_refused(mtia, line, message):
    Path("f.elf").write_text("words")
    ended = mtia(line)
    assert ended.status == 2 and message in ended.err
    assert [path.name for path in Path().iterdir()] == ["f.elf"]
