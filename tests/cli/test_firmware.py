"""`mtia firmware`, and --firmware in `run`, `verilog` and `image`."""

import json
import re
import struct
from pathlib import Path

import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import FPGA, SLICE
from rtl.engine.processor import Processor
from rtl.spec.engine_registers import CoreCommand, EngineRegisters
from rtl.spec.registers import engine_base
from sim import DeviceFault, RtlOptions, RtlSession
from sim.fpga._firmware import with_firmware
from sim.host._firmware.build import read_firmware, standard_firmware
from sim.tools.sources import verilog_files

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
    mtia("image a.hccl --rank 0 -o plain")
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


def test_verilog_with_other_firmware_is_what_amaranth_would_make(tmp_path):
    def verilog(firmware):
        processor = Processor(ram_bytes=8192, code=firmware.code, constants=firmware.data)
        return verilog_files(processor, "mtia_engine")

    (tmp_path / "mine.c").write_text(CHECKS_ITSELF)
    mine = read_firmware(FPGA.chip, tmp_path / "mine.c")
    assert with_firmware(verilog(standard_firmware(FPGA.chip)), mine) == verilog(mine)


def test_an_export_has_the_firmware_and_its_listing(mtia):
    Path("mine.c").write_text(CHECKS_ITSELF)
    assert not mtia("verilog --system fpga --block engine --firmware mine.c -o out").status
    words = re.findall(r"code_ram\[\d+\] = 32'd(\d+);", Path("out/mtia_engine.v").read_text())
    listed = re.findall(r"^ +0x\w+  (\w{8}) ", Path("out/firmware.lst").read_text(), re.MULTILINE)
    assert words and list(map(int, words)) == [int(word, 16) for word in listed]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} --engine model --firmware f.elf", "--firmware needs the rtl engine"),
        (f"{RUN} --engine reference --firmware f.elf", "--firmware needs the rtl engine"),
        (f"{RUN} --firmware f.elf", "f.elf is not an ELF file"),
        (f"{RUN} --firmware f.elf --pcap f.elf", "--pcap would overwrite f.elf"),
        ("verilog --firmware f.elf -o out", "f.elf is not an ELF file"),
        ("verilog --block nic --firmware f.elf -o out", "the nic runs none"),
        ("firmware --system fpga --pc 1c4", "an address is a number such as"),
        ("firmware --system fpga --pc 0x6", "no instruction starts at"),
    ],
)
def test_what_cannot_be_done_is_refused(mtia, line, message):
    Path("f.elf").write_text("words")
    ended = mtia(line)
    assert ended.status == 2 and message in ended.err
    assert [path.name for path in Path().iterdir()] == ["f.elf"]
