"""Decodes RV32I: chapter 2 of the RISC-V unprivileged specification."""

from amaranth import Cat, Const, Module, Signal, signed
from amaranth.lib import data, enum, wiring
from amaranth.lib.wiring import In, Out


class _Major(enum.Enum, shape=7):
    LOAD = 0x03
    MISC_MEM = 0x0F
    OP_IMM = 0x13
    AUIPC = 0x17
    STORE = 0x23
    OP = 0x33
    LUI = 0x37
    BRANCH = 0x63
    JALR = 0x67
    JAL = 0x6F


class _Function(enum.IntEnum, shape=3):
    ADD = 0
    SLL = 1
    SLT = 2
    SLTU = 3
    XOR = 4
    SRL = 5
    OR = 6
    AND = 7


_ALTERNATE = 0b010_0000  # the funct7 of SUB and SRA


class Size(enum.Enum, shape=2):
    BYTE = 0
    HALF = 1
    WORD = 2
    DOUBLE = 3  # not in RV32


class _AccessFunction(data.Struct):
    size: Size
    unsigned: 1


class _BranchFunction(data.Struct):
    invert: 1
    unsigned: 1
    ordered: 1  # less-than, rather than equality


class Funct3(data.Union):
    function: _Function
    access: _AccessFunction
    branch: _BranchFunction


class Instruction(data.Struct):
    opcode: _Major
    rd: 5
    funct3: Funct3
    rs1: 5
    rs2: 5
    funct7: 7


class Early(enum.Enum, shape=4):
    """The result of the execute stage."""

    SUM = 0
    XOR = 1
    OR = 2
    AND = 3
    OPERAND = 4  # the second one, as it is
    RELATIVE = 5  # pc + immediate
    LINK = 6  # pc + 4
    BYTES_LEFT = 7  # the part of a shift that moves whole bytes
    BYTES_RIGHT = 8


class Late(enum.Enum, shape=3):
    """What the memory stage makes of it. Only an unchanged result is forwarded from there."""

    UNCHANGED = 0
    LOAD = 1
    LESS = 2
    BITS_LEFT = 3
    BITS_RIGHT = 4


class Operation(data.Struct):
    early: Early
    late: Late
    funct3: Funct3
    rd: 5
    writes: 1
    subtracts: 1
    signed: 1  # the comparison, or the shift to the right
    loads: 1
    stores: 1
    branches: 1
    jumps: 1
    relative: 1  # the target is pc + immediate, and not rs1 + immediate
    illegal: 1


class Decoder(wiring.Component):
    """Combinational. FENCE does nothing; ECALL and EBREAK are illegal, which makes them traps."""

    instruction: In(Instruction)
    operation: Out(Operation)
    immediate: Out(signed(32))
    reads_rs1: Out(1)
    reads_rs2: Out(1)  # if not, the second operand is the immediate

    def elaborate(self, platform: object) -> Module:
        m = Module()
        op, funct3 = self.operation, self.instruction.funct3
        access, branch = funct3.access, funct3.branch
        has_rd = Signal()
        m.d.comb += [
            op.rd.eq(self.instruction.rd),
            op.funct3.eq(funct3),
            op.writes.eq(has_rd & self.instruction.rd.any()),
        ]
        self._immediate(m)

        with m.Switch(self.instruction.opcode):
            with m.Case(_Major.LUI):
                m.d.comb += [has_rd.eq(1), op.early.eq(Early.OPERAND)]
            with m.Case(_Major.AUIPC):
                m.d.comb += [has_rd.eq(1), op.early.eq(Early.RELATIVE)]
            with m.Case(_Major.JAL):
                m.d.comb += [has_rd.eq(1), op.early.eq(Early.LINK)]
                m.d.comb += [op.jumps.eq(1), op.relative.eq(1)]
            with m.Case(_Major.JALR):
                m.d.comb += [has_rd.eq(1), op.early.eq(Early.LINK), self.reads_rs1.eq(1)]
                m.d.comb += [op.jumps.eq(1), op.illegal.eq(funct3.as_value().any())]
            with m.Case(_Major.BRANCH):
                m.d.comb += [self.reads_rs1.eq(1), self.reads_rs2.eq(1), op.subtracts.eq(1)]
                m.d.comb += [op.branches.eq(1), op.relative.eq(1), op.signed.eq(~branch.unsigned)]
                m.d.comb += op.illegal.eq(branch.unsigned & ~branch.ordered)
            with m.Case(_Major.LOAD):
                m.d.comb += [has_rd.eq(1), self.reads_rs1.eq(1)]
                m.d.comb += [op.loads.eq(1), op.late.eq(Late.LOAD)]
                m.d.comb += op.illegal.eq(
                    (access.size == Size.DOUBLE) | (access.size == Size.WORD) & access.unsigned
                )
            with m.Case(_Major.STORE):
                m.d.comb += [self.reads_rs1.eq(1), self.reads_rs2.eq(1)]
                m.d.comb += [op.stores.eq(1), op.early.eq(Early.OPERAND)]
                m.d.comb += op.illegal.eq((access.size == Size.DOUBLE) | access.unsigned)
            with m.Case(_Major.OP, _Major.OP_IMM):
                m.d.comb += [has_rd.eq(1), self.reads_rs1.eq(1)]
                self._arithmetic(m)
            with m.Case(_Major.MISC_MEM):
                m.d.comb += op.illegal.eq(funct3.as_value().any())
            with m.Default():
                m.d.comb += op.illegal.eq(1)
        return m

    def _immediate(self, m: Module) -> None:
        """Figure 2.4 of the specification."""
        bits = self.instruction.as_value()
        zero = Const(0, 1)
        formats = {
            (_Major.STORE,): Cat(bits[7:12], bits[25:]),
            (_Major.BRANCH,): Cat(zero, bits[8:12], bits[25:31], bits[7], bits[31]),
            (_Major.LUI, _Major.AUIPC): Cat(Const(0, 12), bits[12:]),
            (_Major.JAL,): Cat(zero, bits[21:31], bits[20], bits[12:20], bits[31]),
        }
        m.d.comb += self.immediate.eq(bits[20:].as_signed())
        with m.Switch(self.instruction.opcode):
            for opcodes, immediate in formats.items():
                with m.Case(*opcodes):
                    m.d.comb += self.immediate.eq(immediate.as_signed())

    def _arithmetic(self, m: Module) -> None:
        op = self.operation
        has_rs2 = self.reads_rs2
        plain = Signal()
        alternate = Signal()
        m.d.comb += [
            has_rs2.eq(self.instruction.opcode == _Major.OP),
            plain.eq(self.instruction.funct7 == 0),
            alternate.eq(self.instruction.funct7 == _ALTERNATE),
            op.illegal.eq(has_rs2 & ~plain),
        ]
        with m.Switch(self.instruction.funct3.function):
            with m.Case(_Function.ADD):
                m.d.comb += op.subtracts.eq(has_rs2 & alternate)
                m.d.comb += op.illegal.eq(has_rs2 & ~plain & ~alternate)
            with m.Case(_Function.SLL):
                m.d.comb += [op.early.eq(Early.BYTES_LEFT), op.late.eq(Late.BITS_LEFT)]
                m.d.comb += op.illegal.eq(~plain)
            with m.Case(_Function.SRL):
                m.d.comb += [op.early.eq(Early.BYTES_RIGHT), op.late.eq(Late.BITS_RIGHT)]
                m.d.comb += [op.signed.eq(alternate), op.illegal.eq(~plain & ~alternate)]
            with m.Case(_Function.SLT):
                m.d.comb += [op.late.eq(Late.LESS), op.subtracts.eq(1), op.signed.eq(1)]
            with m.Case(_Function.SLTU):
                m.d.comb += [op.late.eq(Late.LESS), op.subtracts.eq(1)]
            with m.Case(_Function.XOR):
                m.d.comb += op.early.eq(Early.XOR)
            with m.Case(_Function.OR):
                m.d.comb += op.early.eq(Early.OR)
            with m.Case(_Function.AND):
                m.d.comb += op.early.eq(Early.AND)
