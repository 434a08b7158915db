"""Random RV32I programs, and what Unicorn makes of them."""

import struct

import unicorn
from unicorn import riscv_const

DATA = 0x1_0000
SCRATCH_BYTES = 64  # small, so that loads and stores often meet
DATA_BYTES = SCRATCH_BYTES + 32 * 4  # the registers are saved after the scratch space
DEVICE = 0x3_0000
EBREAK = 0x0010_0073
_BASE, _DEVICE_BASE, _COUNTER = 31, 30, 29  # registers that random instructions leave alone
_CORNERS = [0, 1, 31, 32, 0x7FF, 0x800, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF, 0xFF80, 0x8080_8080]


def r_type(funct7, funct3, rd, rs1, rs2):
    return funct7 << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | 0x33


def i_type(opcode, funct3, rd, rs1, immediate):
    return (immediate & 0xFFF) << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | opcode


def addi(rd, rs1, immediate):
    return i_type(0x13, 0, rd, rs1, immediate)


def load(funct3, rd, rs1, offset):
    return i_type(0x03, funct3, rd, rs1, offset)


def jalr(rd, rs1, offset):
    return i_type(0x67, 0, rd, rs1, offset)


def store(funct3, rs2, rs1, offset):
    return (
        (offset >> 5 & 0x7F) << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | offset % 32 << 7 | 0x23
    )


def branch(funct3, rs1, rs2, offset):
    high = (offset >> 12 & 1) << 6 | offset >> 5 & 0x3F
    low = offset & 0x1E | offset >> 11 & 1
    return high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0x63


def jal(rd, offset):
    bits = (offset >> 20 & 1) << 19 | (offset >> 1 & 0x3FF) << 9 | (offset >> 11 & 1) << 8
    return (bits | offset >> 12 & 0xFF) << 12 | rd << 7 | 0x6F


def lui(rd, upper):
    return (upper & 0xF_FFFF) << 12 | rd << 7 | 0x37


def auipc(rd, upper):
    return (upper & 0xF_FFFF) << 12 | rd << 7 | 0x17


def constant(rd, value):
    return [lui(rd, value + 0x800 >> 12), addi(rd, rd, value)]


def random_program(rng, blocks):
    """Ends by saving its registers, at an EBREAK. It also logs values, by storing to DEVICE."""
    pool = [0, *rng.sample(range(1, _COUNTER), 5)]  # few, so that most instructions depend

    def value():
        return rng.choice(_CORNERS) if rng.random() < 0.5 else rng.getrandbits(32)

    def plain():
        rd, rs1, rs2 = rng.choices(pool, k=3)
        funct3, size = rng.randrange(8), rng.randrange(3)
        funct7 = rng.choice([0, 0x20]) if funct3 in (0, 5) else 0
        immediate = funct7 << 5 | rng.randrange(32) if funct3 in (1, 5) else value()
        offset = rng.randrange(0, rng.choice([8, SCRATCH_BYTES]), 1 << size) - SCRATCH_BYTES
        unsigned = rng.choice([0, 4]) if size < 2 else 0
        choices = [
            (5, [r_type(funct7, funct3, rd, rs1, rs2)]),
            (4, [i_type(0x13, funct3, rd, rs1, immediate)]),
            (3, [load(size | unsigned, rd, _BASE, offset)]),
            (3, [store(size, rs2, _BASE, offset)]),
            (4, [store(2, rs2, _DEVICE_BASE, 0)]),
            (2, constant(rd, value())),
            (1, [auipc(rd, value())]),
            (0.2, [0x0FF0_000F]),  # FENCE
        ]
        return rng.choices([code for _, code in choices], [weight for weight, _ in choices])[0]

    def run_of(most):
        return [word for _ in range(rng.randint(0, most)) for word in plain()]

    def block(may_loop):
        rd, rs1, rs2 = rng.choices(pool, k=3)
        link = rng.choice(pool[1:])
        body = run_of(3)
        skip = 4 * len(body) + 4
        match rng.randrange(8):
            case 0 | 1 | 2:
                return [*run_of(2), branch(rng.choice([0, 1, 4, 5, 6, 7]), rs1, rs2, skip), *body]
            case 3:
                return [jal(rd, skip), *body]
            case 4:  # JALR ignores its target's lowest bit
                return [auipc(link, 0), jalr(rd, link, skip + 4 + rng.randrange(2)), *body]
            case 5:  # a load's address comes from the load before it
                pointer = store(2, _BASE, _BASE, -4), load(2, link, _BASE, -4)
                return [*pointer, load(2, rd, link, -8)]
            case 6 if may_loop:
                body = [word for _ in range(3) for word in block(False)]
                body.append(addi(_COUNTER, _COUNTER, -1))
                back = rng.choice(
                    [
                        [branch(1, _COUNTER, 0, -4 * len(body))],
                        [branch(0, _COUNTER, 0, 8), jal(rd, -4 * len(body) - 4)],
                    ]
                )
                return [addi(_COUNTER, 0, rng.randint(2, 6)), *body, *back]
        return run_of(6)

    words = [*constant(_BASE, DATA + SCRATCH_BYTES), *constant(_DEVICE_BASE, DEVICE)]
    words += [word for number in pool for word in constant(number, value())]
    words += [word for _ in range(blocks) for word in block(True)]
    return [*words, *(store(2, number, _BASE, 4 * number) for number in pool), EBREAK]


def emulate(words, data):
    """The data after running up to the last instruction, the log, and the instructions run."""
    cpu = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
    cpu.mem_map(0, DEVICE + 0x1000)
    cpu.mem_write(0, struct.pack(f"<{len(words)}I", *words))
    cpu.mem_write(DATA, data)
    log, steps = [], []
    cpu.hook_add(
        unicorn.UC_HOOK_MEM_WRITE,
        lambda _cpu, _kind, _at, _size, value, _user: log.append(value & 0xFFFF_FFFF),
        begin=DEVICE,
        end=DEVICE + 3,
    )
    cpu.hook_add(unicorn.UC_HOOK_CODE, lambda _cpu, at, _size, _user: steps.append(at))
    end = 4 * len(words) - 4
    cpu.emu_start(0, end)
    assert cpu.reg_read(riscv_const.UC_RISCV_REG_PC) == end
    return bytes(cpu.mem_read(DATA, len(data))), log, len(steps)
