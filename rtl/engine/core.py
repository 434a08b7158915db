"""The RV32I core: fetch, decode, execute, and memory with write-back."""

from amaranth import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, memory, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.engine.decoder import Decoder, Early, Late, Operation, Size
from rtl.spec.work import Status

_CYCLES_TO_PARK = 3


class FetchBus(wiring.Signature):
    """A synchronous read port. `instruction` holds while `enable` is low."""

    def __init__(self) -> None:
        super().__init__({"address": Out(32), "enable": Out(1), "instruction": In(32)})


class DataBus(wiring.Signature):
    """Loads and stores, each answered in its own cycle.

    A load's address comes on `ahead` a cycle early, for the RAMs; the load may yet be cancelled.
    An access that is answered with `retry` or `error` must have no effect.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "ahead_valid": Out(1),
                "ahead": Out(32),
                "valid": Out(1),
                "address": Out(32),
                "write_mask": Out(4),  # zero for a load
                "write_data": Out(32),
                "read_data": In(32),
                "retry": In(1),
                "error": In(1),
            }
        )


class _Operand(data.Struct):
    value: 32
    from_memory: 1  # the previous instruction makes it
    from_retired: 1  # the one before that does


class _ShiftAmount(data.Struct):
    bits: 3
    bytes: 2


class Core(wiring.Component):
    """Starts at address 0, and takes one cycle an instruction.

    A taken branch or jump costs two more, and using the result of a load, a shift or a comparison
    at once costs one. Nothing else stalls: an access that cannot be served is fetched again.

    While `pause` is high no instruction takes effect, and within three cycles the core is
    `parked`, with `pc` at the next one. A fault parks it for good, at the faulting instruction.
    """

    fetch: Out(FetchBus())
    bus: Out(DataBus())
    pause: In(1)
    parked: Out(1)
    pc: Out(32)
    fault: Out(Status)

    def __init__(self, *, code_bytes: int) -> None:
        self._code_bits = (code_bytes - 1).bit_length()
        pc = self._code_bits + 1  # the extra bit catches running off the end

        execute = {"pc": pc, "op": Operation, "immediate": 32, "a": _Operand, "b": _Operand}
        retire = {"pc": pc, "op": Operation, "result": 32, "less": 1, "shift": 3, "fill": 1}

        # The prefixes are the stages: decode, execute and memory.
        self._d_pc = Signal(pc, reset_less=True)
        self._x_valid = Signal()
        self._x_waits = Signal()  # for a late result
        self._x = Signal(data.StructLayout(execute), reset_less=True)
        self._m_valid = Signal()
        self._m = Signal(data.StructLayout(retire), reset_less=True)
        self._m_address = Signal(32)  # of the access, or of the next instruction
        self._redirects = Signal(init=1)
        self._retired = Signal(32, reset_less=True)
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.registers = registers = memory.Memory(shape=32, depth=32, init=[])
        self._fetch(m)
        self._decode(m, registers)
        self._execute(m)
        self._retire(m, registers, misaligned=self._access(m))
        self._check(Checks(m, platform))
        return m

    def _fetch(self, m: Module) -> None:
        stopped = Signal()
        m.d.comb += [
            self.parked.eq(self._redirects & ~self._m_valid),
            self.pc.eq(self._m_address),
            stopped.eq(self.parked & (self.pause | (self.fault != Status.SUCCESS))),
            self.fetch.address.eq(Mux(self._redirects, self._m_address, self._d_pc + 4)),
            self.fetch.enable.eq(~self._x_waits & ~stopped),
        ]
        with m.If(self.fetch.enable):
            m.d.sync += self._d_pc.eq(self.fetch.address)
        m.d.sync += self._redirects.eq(stopped)

    def _decode(self, m: Module, registers: memory.Memory) -> None:
        m.submodules.decoder = decoder = Decoder()
        x, instruction = self._x, decoder.instruction
        m.d.comb += instruction.eq(self.fetch.instruction)

        a = Signal(_Operand)
        b = Signal(_Operand)
        for operand, number, is_read in (
            (a, instruction.rs1, decoder.reads_rs1),
            (b, instruction.rs2, decoder.reads_rs2),
        ):
            port = registers.read_port(domain="comb")
            m.d.comb += port.addr.eq(number)
            with m.If(is_read):
                m.d.comb += [
                    operand.value.eq(Mux(number.any(), port.data, 0)),
                    operand.from_memory.eq(self._x_valid & x.op.writes & (x.op.rd == number)),
                    operand.from_retired.eq(
                        self._m_valid & self._m.op.writes & (self._m.op.rd == number)
                    ),
                ]
        with m.If(~decoder.reads_rs2):
            m.d.comb += b.value.eq(decoder.immediate)

        m.d.sync += self._x_waits.eq(0)
        with m.If(self._redirects):
            m.d.sync += self._x_valid.eq(0)
        with m.Elif(~self._x_waits):
            m.d.sync += [
                self._x_valid.eq(1),
                self._x_waits.eq((a.from_memory | b.from_memory) & (x.op.late != Late.UNCHANGED)),
                x.pc.eq(self._d_pc),
                x.op.eq(decoder.operation),
                x.immediate.eq(decoder.immediate),
                x.a.eq(a),
                x.b.eq(b),
            ]

    def _forwarded(self, m: Module, name: str) -> Signal:
        operand, value = self._x[name], Signal(32, name=f"forwarded_{name}")
        older = Mux(operand.from_retired, self._retired, operand.value)
        m.d.comb += value.eq(Mux(operand.from_memory, self._m.result, older))
        with m.If(self._x_waits):
            m.d.sync += [
                operand.value.eq(value),
                operand.from_retired.eq(operand.from_memory),
                operand.from_memory.eq(0),
            ]
        return value

    def _execute(self, m: Module) -> None:
        x, op, out = self._x, self._x.op, self._m
        a, b = self._forwarded(m, "a"), self._forwarded(m, "b")
        wide_a = Signal(signed(33))
        wide_b = Signal(signed(33))
        total = Signal(33)  # the top bit of a difference says "less"
        relative = Signal(32)
        shift = Signal(_ShiftAmount)
        runs = Signal()
        m.d.comb += [
            wide_a.eq(Cat(a, a[-1] & op.signed)),
            wide_b.eq(Cat(b, b[-1] & op.signed) ^ Mux(op.subtracts, -1, 0)),
            total.eq(wide_a + wide_b + op.subtracts),
            relative.eq(x.pc + x.immediate),
            shift.eq(b),  # a shift uses the low five bits
            runs.eq(self._x_valid & ~self._x_waits & ~self._redirects),
            self.bus.ahead.eq(a + x.immediate),
            self.bus.ahead_valid.eq(runs & op.loads),
        ]

        results = {
            Early.SUM: total,
            Early.XOR: a ^ b,
            Early.OR: a | b,
            Early.AND: a & b,
            Early.OPERAND: b,
            Early.RELATIVE: relative,
            Early.LINK: x.pc + 4,
            Early.BYTES_LEFT: a << Cat(Const(0, 3), shift.bytes),
            Early.BYTES_RIGHT: wide_a >> Cat(Const(0, 3), shift.bytes),
        }
        branch = op.funct3.branch
        holds = Mux(branch.ordered, total[-1], a == b) ^ branch.invert
        m.d.sync += self._m_valid.eq(runs)
        with m.If(runs):
            with m.Switch(op.early):
                for early, result in results.items():
                    with m.Case(early):
                        m.d.sync += out.result.eq(result)
            m.d.sync += [
                out.pc.eq(x.pc),
                out.op.eq(op),
                out.less.eq(total[-1]),
                out.shift.eq(shift.bits),
                out.fill.eq(wide_a[-1]),
                self._m_address.eq(Mux(op.relative, relative, self.bus.ahead)),
                self._redirects.eq(op.jumps | op.branches & holds),
            ]
            with m.If(op.jumps):
                m.d.sync += self._m_address[0].eq(0)

    def _access(self, m: Module) -> Signal:
        """Drives the bus, and gives whether the address is misaligned."""
        op, value, lane = self._m.op, self._m.result, self._m_address[:2]
        misaligned = Signal()
        mask = Signal(4)
        with m.Switch(op.funct3.access.size):
            with m.Case(Size.BYTE):
                m.d.comb += [mask.eq(0b1 << lane), self.bus.write_data.eq(value[:8].replicate(4))]
            with m.Case(Size.HALF):
                m.d.comb += [mask.eq(0b11 << lane), self.bus.write_data.eq(value[:16].replicate(2))]
                m.d.comb += misaligned.eq(lane[0])
            with m.Default():
                m.d.comb += [mask.eq(0b1111), self.bus.write_data.eq(value)]
                m.d.comb += misaligned.eq(lane.any())
        sound = self._m_valid & ~self.pause & ~op.illegal & ~self._m.pc[-1] & ~misaligned
        m.d.comb += [
            self.bus.valid.eq(sound & (op.loads | op.stores)),
            self.bus.address.eq(self._m_address),
            self.bus.write_mask.eq(Mux(op.stores, mask, 0)),
        ]
        return misaligned

    def _loaded(self) -> Value:
        access, word = self._m.op.funct3.access, self.bus.read_data
        byte = word.word_select(self._m_address[:2], 8)
        half = word.word_select(self._m_address[1], 16)
        byte, half = (Cat(part, part[-1] & ~access.unsigned).as_signed() for part in (byte, half))
        return Mux(access.size == Size.BYTE, byte, Mux(access.size == Size.HALF, half, word))

    def _retire(self, m: Module, registers: memory.Memory, misaligned: Signal) -> None:
        stage, op, address = self._m, self._m.op, self._m_address
        port = registers.write_port()
        results = {
            Late.UNCHANGED: stage.result,
            Late.LOAD: self._loaded(),
            Late.LESS: stage.less,
            Late.BITS_LEFT: stage.result << stage.shift,
            Late.BITS_RIGHT: Cat(stage.result, stage.fill).as_signed() >> stage.shift,
        }
        with m.Switch(op.late):
            for late, result in results.items():
                with m.Case(late):
                    m.d.comb += port.data.eq(result)

        bad_address = Signal()
        bad_target = self._redirects & (address[:2].any() | address[self._code_bits :].any())
        bad_access = (op.loads | op.stores) & (misaligned | self.bus.error)
        m.d.comb += [bad_address.eq(bad_target | bad_access | stage.pc[-1]), port.addr.eq(op.rd)]

        with m.If(self._m_valid):
            m.d.sync += self._retired.eq(port.data)
            with m.If(self.pause | op.illegal | bad_address | self.bus.valid & self.bus.retry):
                m.d.sync += [self._redirects.eq(1), address.eq(stage.pc)]
                m.d.sync += [self._m_valid.eq(0), self._x_waits.eq(0)]
            with m.Else():
                m.d.comb += port.en.eq(op.writes)
            with m.If(~self.pause & op.illegal & ~stage.pc[-1]):
                m.d.sync += self.fault.eq(Status.ILLEGAL_INSTRUCTION)
            with m.Elif(~self.pause & bad_address):
                m.d.sync += self.fault.eq(Status.BAD_CORE_ACCESS)

    def _check(self, checks: Checks) -> None:
        x, op, bus = self._x, self._m.op, self.bus
        runs = self._x_valid & ~self._x_waits & ~self._redirects
        ends = self._m_valid & ~self.pause & ~op.illegal
        pauses = Signal(_CYCLES_TO_PARK)
        checks.m.d.sync += pauses.eq(Cat(self.pause, pauses[:-1]))

        checks.guarantee("a core that has been paused parks", self.parked, when=pauses.all())
        checks.guarantee(
            "a fault parks the core for good, at the same instruction",
            self.parked
            & (self.fault == checks.past(self.fault))
            & (self.pc == checks.past(self.pc)),
            when=checks.past(self.fault != Status.SUCCESS),
        )
        checks.guarantee(
            "only a finished result is forwarded from the memory stage",
            self._m_valid & op.writes & (op.late == Late.UNCHANGED),
            when=runs & (x.a.from_memory | x.b.from_memory),
        )
        checks.guarantee(
            "an instruction waits only for a late result",
            self._m_valid & (op.late != Late.UNCHANGED),
            when=self._x_waits,
        )
        checks.guarantee(
            "a load's address came a cycle ahead",
            checks.past(bus.ahead_valid) & (bus.address == checks.past(bus.ahead)),
            when=bus.valid & ~bus.write_mask.any(),
        )

        for early in Early:
            checks.cover(f"the execute stage gives {early.name}", ends & (op.early == early))
        for late in Late:
            checks.cover(f"the memory stage gives {late.name}", ends & (op.late == late))
        for name, operand in (("first", x.a), ("second", x.b)):
            newest, older = operand.from_memory, operand.from_retired
            checks.cover(f"a {name} operand waits for a late result", self._x_waits & newest)
            checks.cover(f"a {name} operand comes from the last instruction", runs & newest)
            checks.cover(f"a {name} operand comes from the one before", runs & older & ~newest)
        checks.cover("a branch is taken", ends & op.branches & self._redirects)
        checks.cover("a branch is not taken", ends & op.branches & ~self._redirects)
        checks.cover("a pause cancels a store", self._m_valid & self.pause & op.stores)
        checks.cover("an access is retried", bus.valid & bus.retry)
        checks.cover("an access is refused", bus.valid & bus.error)
        checks.cover("an access is misaligned", ends & (op.loads | op.stores) & ~bus.valid)
        checks.cover("the core runs off the end of its code", self._m_valid & self._m.pc[-1])
        for status in (Status.ILLEGAL_INSTRUCTION, Status.BAD_CORE_ACCESS):
            checks.cover(f"the core faults with {status.name}", self.fault == status)
