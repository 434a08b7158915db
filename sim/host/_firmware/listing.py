"""Shows firmware as RV32I assembly, with no pseudo-instructions."""

from hccl_compiler._printable import printable, quoted
from hccl_compiler.errors import HcclError
from sim.host._firmware.executable import Executable

_REGISTERS = (
    *("zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1"),
    *(f"a{n}" for n in range(8)),
    *(f"s{n}" for n in range(2, 12)),
    *(f"t{n}" for n in range(3, 7)),
)
# By funct3, or by funct7 and funct3.
_BRANCHES = {0: "beq", 1: "bne", 4: "blt", 5: "bge", 6: "bltu", 7: "bgeu"}
_LOADS = {0: "lb", 1: "lh", 2: "lw", 4: "lbu", 5: "lhu"}
_STORES = {0: "sb", 1: "sh", 2: "sw"}
_IMMEDIATES = {0: "addi", 2: "slti", 3: "sltiu", 4: "xori", 6: "ori", 7: "andi"}
_SHIFTS = {(0, 1): "slli", (0, 5): "srli", (32, 5): "srai"}
_OPERATIONS = {
    **{(0, 0): "add", (32, 0): "sub", (0, 1): "sll", (0, 2): "slt", (0, 3): "sltu"},
    **{(0, 4): "xor", (0, 5): "srl", (32, 5): "sra", (0, 6): "or", (0, 7): "and"},
}
_WHOLE_WORDS = {0x73: "ecall", 0x10_0073: "ebreak", 0xC000_1073: "unimp", 0x0FF0_000F: "fence"}


def debug_files(firmware: Executable) -> dict[str, bytes]:
    return {"firmware.elf": firmware.elf, "firmware.lst": listing(firmware).encode()}


def describe_address(firmware: Executable, text: str) -> str:
    try:
        address = int(text, 0)
    except ValueError:
        raise HcclError(f"an address is a number such as 0x1c4, not {quoted(text)}") from None
    if address not in firmware.locations:
        raise HcclError(
            f"no instruction starts at {quoted(text)}: "
            f"they lie at multiples of 4 below {len(firmware.code):#x}"
        )
    instruction = disassemble(firmware.word_at(address), address)
    return f"PC {address:#x} {firmware.describe(address)}: {instruction}"


def listing(firmware: Executable) -> str:
    """Each run of instructions follows the line that it came from."""
    sources = {name: text.split("\n") for name, text in firmware.sources.items()}
    rows, function, line = list[str](), None, None
    for address, location in firmware.locations.items():
        if location.function != function:
            function = location.function
            rows += ["", f"{function}:"]
        if location.line and location.line != line:
            name, number = line = location.line
            text = "".join(sources.get(name, [])[number - 1 : number]).expandtabs().strip()
            rows.append(f"# {name}:{number}  {printable(text)}".rstrip())
        word = firmware.word_at(address)
        rows.append(f"{address:#8x}  {word:08x}  {disassemble(word, address)}")
    return "".join(f"{row}\n" for row in rows[1:])


def disassemble(word: int, address: int) -> str:
    """The fields are those of the RISC-V manual's chapter on RV32I."""

    def bits(high: int, low: int) -> int:
        return word >> low & (1 << high - low + 1) - 1

    rd, rs1, rs2 = (_REGISTERS[bits(low + 4, low)] for low in (7, 15, 20))
    funct3, funct7, sign = bits(14, 12), bits(31, 25), -bits(31, 31)
    immediate = sign << 11 | bits(30, 20)
    match bits(6, 0):
        case 0x37:
            return f"lui {rd}, {bits(31, 12):#x}"
        case 0x17:
            return f"auipc {rd}, {bits(31, 12):#x}"
        case 0x6F:
            offset = sign << 20 | bits(19, 12) << 12 | bits(20, 20) << 11 | bits(30, 21) << 1
            return f"jal {rd}, {address + offset:#x}"
        case 0x67 if funct3 == 0:
            return f"jalr {rd}, {immediate}({rs1})"
        case 0x63 if funct3 in _BRANCHES:
            offset = sign << 12 | bits(7, 7) << 11 | bits(30, 25) << 5 | bits(11, 8) << 1
            return f"{_BRANCHES[funct3]} {rs1}, {rs2}, {address + offset:#x}"
        case 0x03 if funct3 in _LOADS:
            return f"{_LOADS[funct3]} {rd}, {immediate}({rs1})"
        case 0x23 if funct3 in _STORES:
            return f"{_STORES[funct3]} {rs2}, {sign << 11 | bits(30, 25) << 5 | bits(11, 7)}({rs1})"
        case 0x13 if funct3 in _IMMEDIATES:
            return f"{_IMMEDIATES[funct3]} {rd}, {rs1}, {immediate}"
        case 0x13 if (funct7, funct3) in _SHIFTS:
            return f"{_SHIFTS[funct7, funct3]} {rd}, {rs1}, {bits(24, 20)}"
        case 0x33 if (funct7, funct3) in _OPERATIONS:
            return f"{_OPERATIONS[funct7, funct3]} {rd}, {rs1}, {rs2}"
        case _:
            return _WHOLE_WORDS.get(word, f".word {word:#010x}")
