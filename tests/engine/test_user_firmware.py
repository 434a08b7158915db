"""A user's firmware: its helpers, its listing, its source lines, and bad files."""

import itertools
import random
import struct
import subprocess
import sys

import pytest
import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import riscv_const

from hccl_compiler.errors import HcclError
from rtl.engine.firmware import build_firmware
from rtl.spec.config import FPGA, SLICE
from sim.host._firmware.build import MAX_ELF_BYTES, read_firmware, standard_firmware
from sim.host._firmware.listing import disassemble, listing
from tests.engine import programs as rv

ARGUMENTS, BUFFER = 0x1_1000, 0x1_1100
TYPES = {
    "uint32_t": (32, False),
    "int32_t": (32, True),
    "uint64_t": (64, False),
    "int64_t": (64, True),
}
CALCULATOR = f"""
#include <string.h>
#include "hardware.h"
#define CASE(n, T) case n: v[3] = (T)v[1] * (T)v[2]; v[4] = (T)v[1] / (T)v[2]; \\
    v[5] = (T)v[1] % (T)v[2]; break;
void run(void) {{
    volatile uint64_t *v = (void *){ARGUMENTS};
    char *a = (char *){BUFFER} + v[1], *b = (char *){BUFFER} + v[2];
    switch (v[0]) {{
    {" ".join(f"CASE({n}, {name})" for n, name in enumerate(TYPES))}
    case 4: v[4] = memcpy(a, b, v[3]) == a; break;
    case 5: v[4] = memmove(a, b, v[3]) == a; break;
    case 6: v[4] = memset(a, v[2], v[3]) == a; break;
    case 7: v[4] = memcmp(a, b, v[3]); break;
    }}
    __builtin_trap();
}}
"""
NESTED = """#include "hardware.h"
#include "mine.h"
static void check(uint32_t word)
{
    if (word == LIMIT)
        __builtin_trap();
}
void unused(volatile int *p) { check(p[0]); check(p[1]); check(p[2]); check(p[3]); }
__attribute__((noinline)) void serve(void)
{
    check(read_register(0));
}
void run(void) { for (;;) serve(); }
"""
UNIMP = 0xC000_1073


def compiled(folder, source, name="mine.c", config=FPGA):
    (folder / name).write_text(source)
    return read_firmware(config, folder / name)


def zig(folder, *arguments):
    target = ["-target", "riscv32-freestanding", "-mcpu=generic_rv32", "-nostdlib"]
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *target, *arguments], cwd=folder, check=True
    )


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("calculator"), CALCULATOR)


def emulate(firmware, arguments, buffer=b"\0"):
    """The function that trapped, the six words at ARGUMENTS, and the buffer."""
    cpu = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
    cpu.mem_map(0, 0x1_2000)
    cpu.mem_write(0, firmware.code)
    cpu.mem_write(ARGUMENTS, b"".join((n % 2**64).to_bytes(8, "little") for n in arguments))
    cpu.mem_write(BUFFER, buffer)
    misaligned = []  # which Unicorn allows, and the core does not
    cpu.hook_add(
        unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE,
        lambda _cpu, _kind, at, size, *_: misaligned.append(at % size),
    )
    cpu.ctl_exits_enabled(True)
    cpu.ctl_set_exits([at for at in firmware.locations if firmware.word_at(at) == UNIMP])
    cpu.emu_start(0, 0, count=100_000)
    pc = cpu.reg_read(riscv_const.UC_RISCV_REG_PC)
    assert firmware.word_at(pc) == UNIMP and not any(misaligned)
    words = struct.unpack("<6q", cpu.mem_read(ARGUMENTS, 48))
    return firmware.locations[pc].frames[0][0], words, bytes(cpu.mem_read(BUFFER, len(buffer)))


@pytest.mark.parametrize("name", TYPES)
def test_multiplication_and_division_match_python(calculator, name):
    (bits, signed), chance = TYPES[name], random.Random(1)
    half = 1 << bits - 1

    def wrap(number):
        return (number + half * signed) % (2 * half) - half * signed

    pairs = list(itertools.product([0, 1, 2, 7, -1, -7, half - 1, half, half + 1], repeat=2))
    pairs += [
        [chance.randrange(-half, half) >> chance.randrange(bits) for _ in "ab"] for _ in range(80)
    ]
    for a, b in (map(wrap, pair) for pair in pairs):
        ended_in, words, _ = emulate(calculator, [list(TYPES).index(name), a, b])
        assert ended_in == ("run" if b else "division_by_zero")
        if b:
            quotient = abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
            expected = [a * b, quotient, a - quotient * b]
            assert list(map(wrap, words[3:])) == list(map(wrap, expected)), (a, b)


def test_the_memory_functions_match_python(calculator):
    before = random.Random(1).randbytes(20) * 2
    for a, b, size in itertools.product([0, 1, 4, 22], [0, 2, 4, 20, 21], [0, 3, 8, 15]):
        left, right = before[a : a + size], before[b : b + size]
        stored = {5: right, 6: bytes([b]) * size} | ({4: right} if abs(a - b) >= size else {})
        for case, contents in stored.items():
            _, words, after = emulate(calculator, [case, a, b, size], before)
            assert (words[4], after) == (1, before[:a] + contents + before[a + size :])
        order = emulate(calculator, [7, a, b, size], before)[1][4]
        assert (order < 0, order > 0) == (left < right, left > right)


def test_debug_information_and_helpers_leave_the_standard_firmware_as_it_is():
    built, listed = build_firmware(FPGA), standard_firmware(FPGA)
    assert (listed.code, listed.data) == (built.code, built.data)


def test_an_assembler_turns_the_disassembly_back_into_its_words(tmp_path):
    words = rv.random_program(random.Random(1), blocks=300)
    words += [word for (word,) in struct.iter_unpack("<I", standard_firmware(FPGA).code)]
    words += [0x73, 0x0FF0_000F, rv.jal(1, -0xA_5A5C), rv.branch(0, 1, 2, -0xA5C)]
    lines = [disassemble(word, 0) for word in words]
    assert len({line.split()[0] for line in lines} - {".word"}) == 41  # all of RV32I, and unimp
    (tmp_path / "all.s").write_text("\n".join(lines) + "\n")
    zig(tmp_path, "-c", "all.s", "-o", "all.o")
    with (tmp_path / "all.o").open("rb") as file:
        code = ELFFile(file).get_section_by_name(".text").data()
    assert code == struct.pack(f"<{len(words)}I", *words)
    assert disassemble(rv.r_type(1, 0, 1, 1, 1), 0) == ".word 0x021080b3"  # mul


def test_a_pc_names_its_line_and_the_calls_that_were_inlined(tmp_path):
    builds = []
    for folder in (tmp_path / "one", tmp_path / "two words"):
        folder.mkdir()
        (folder / "mine.h").write_text("#define LIMIT 5\n")
        builds.append(compiled(folder, NESTED))
    firmware = builds[0]
    assert firmware.elf == builds[1].elf and b"site-packages" not in firmware.elf
    traps = {firmware.describe(at) for at in firmware.locations if firmware.word_at(at) == UNIMP}
    assert traps >= {
        "in _start at start.S:6",
        "in check at mine.c:6, inlined in serve at mine.c:11",
    }
    assert firmware.describe(len(firmware.code)) == "outside the firmware's code"
    assert "\nserve:\n" in listing(firmware)
    assert "\n# mine.c:6  __builtin_trap();\n" in listing(firmware)

    (tmp_path / "kept").write_bytes(firmware.elf)
    again = read_firmware(FPGA, tmp_path / "kept")
    assert (again.code, again.locations) == (firmware.code, firmware.locations)
    with pytest.raises(HcclError, match="compiled for another chip"):
        read_firmware(SLICE, tmp_path / "kept")


def test_an_edit_to_a_header_is_compiled(tmp_path):
    codes = set()
    for limit in (5, 6):
        (tmp_path / "mine.h").write_text(f"#define LIMIT {limit}\n")
        codes.add(compiled(tmp_path, NESTED).code)
    assert len(codes) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\nvoid run(void) { oops }", r"(?s)did not compile.*my file.c:3:\d+: error"),
        ("", "undefined symbol: run"),
        ("volatile char big[9000]; void run(void) { for (;;) big[0]; }", "will not fit in region"),
    ],
)
def test_bad_c_is_refused(tmp_path, source, message):
    with pytest.raises(HcclError, match=message):
        compiled(tmp_path, source, "my file.c")


def test_bad_elf_files_are_refused(tmp_path):
    good, path = standard_firmware(FPGA).elf, tmp_path / "f.elf"

    def patched(offset, value):
        return good[:offset] + struct.pack("<H", value) + good[offset + 2 :]

    text = struct.unpack_from("<I", good, 32)[0] + 40  # the header of the first section
    for contents, message in [
        (b"", "not an ELF file"),
        (b"void run(void) {}", "not an ELF file"),
        (good[:20], "damaged"),
        (good[: len(good) // 2], "damaged"),
        (good + bytes(MAX_ELF_BYTES), "larger than the limit"),
        (patched(16, 1), "not a linked executable"),
        (patched(18, 40), "is for 32-bit ARM"),
        (patched(24, 8), "starts at 0x8"),
        (patched(36, 1), "compressed instructions"),
        (patched(text + 8, 7), "initial values in .text"),
        (patched(text + 20, 8196), "has 8,196 bytes at 0x0, but the code RAM has 8,192"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(HcclError, match=message):
            read_firmware(FPGA, path)
    with pytest.raises(HcclError, match="cannot read"):
        read_firmware(FPGA, tmp_path / "missing.elf")
