"""Turns a register map into hardware."""

from typing import Any

from amaranth import Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In

from rtl.common._bus_checks import check_register_bus
from rtl.common._checks import Checks
from rtl.common.buses import RegisterBus, RegisterRequest
from rtl.spec.registers import BLOCK_BYTES, BUSY_TIMEOUT_CYCLES, Access, Register, RegisterMap


class RegisterFile(wiring.Component):
    """The registers of one block.

    `file[REGISTER]` is a register's value: the block drives those that are read-only, and the
    host the rest. `file.written(REGISTER)` pulses in the first cycle in which the register's
    last word has its new value. The response waits for `busy` to be low, from two cycles after
    that pulse, so that the host need not poll for the end of a command.

    If `busy` lasts for BUSY_TIMEOUT_CYCLES, the response is an error, though the command goes on.
    Until it ends, reads are answered at once, and writes are refused, as they could alter it.
    """

    bus: In(RegisterBus())
    busy: In(1)

    def __init__(self, registers: type[RegisterMap]) -> None:
        self._values: dict[Register, Any] = {}
        self._written: dict[Register, Signal] = {}
        for register in registers.registers():
            name = register.name.lower()
            bits = Signal(register.width, init=register.reset, name=name)
            self._values[register] = register.shape(bits) if callable(register.shape) else bits
            self._written[register] = Signal(name=f"{name}_written")
        self._refusals: dict[tuple[Register, bool], Value] = {}
        self._request = Signal(RegisterRequest, reset_less=True, name="request")
        super().__init__()

    def __getitem__(self, register: Register) -> Any:
        return self._values[register]

    def written(self, register: Register) -> Signal:
        return self._written[register]

    @property
    def word(self) -> Value:
        """The word that the host is writing, for the conditions of `refuse_writes`."""
        return self._request.data

    def refuse_writes(self, register: Register, when: Value) -> None:
        """While `when` holds, a write of the register's last word is an error, with no effect."""
        self._refusals[register, True] = when

    def refuse_reads(self, register: Register, when: Value) -> None:
        """While `when` holds, a read of the register's last word is an error."""
        self._refusals[register, False] = when

    def elaborate(self, platform: object) -> Module:
        m = Module()
        request = self._request
        overdue = Signal()
        waited = Signal(range(BUSY_TIMEOUT_CYCLES + 1))
        decoding = Signal()
        settling = Signal(2)
        answering = Signal()

        m.d.sync += [decoding.eq(self.bus.request_valid), self.bus.response_valid.eq(0)]
        with m.If(self.bus.request_valid):
            m.d.sync += request.eq(self.bus.request)
        m.d.sync += [strobe.eq(0) for strobe in self._written.values()]
        with m.If(decoding):
            self._decode(m, overdue)

        m.d.sync += settling.eq(settling << 1 | decoding)  # the top bit falls off
        with m.If(settling[-1]):
            m.d.sync += answering.eq(1)
        with m.If(answering & (~self.busy | overdue)):
            m.d.sync += [answering.eq(0), waited.eq(0), self.bus.response_valid.eq(1)]
        with m.Elif(answering):
            m.d.sync += waited.eq(waited + 1)
            with m.If(waited == BUSY_TIMEOUT_CYCLES):
                m.d.sync += [overdue.eq(1), self.bus.response.error.eq(1)]
        with m.If(~self.busy):
            m.d.sync += overdue.eq(0)
        check_register_bus(Checks(m, platform), "a register file's bus", self.bus, master=False)
        return m

    def _decode(self, m: Module, overdue: Value) -> None:
        request, response = self._request, self.bus.response
        m.d.sync += response.error.eq(0)
        with m.Switch(request.address[: (BLOCK_BYTES - 1).bit_length()]):
            for register, value in self._values.items():
                for index, address in enumerate(register.addresses):
                    word = Value.cast(value)[32 * index : 32 * (index + 1)]
                    with m.Case(address):
                        self._access(m, register, word, address == register.addresses[-1], overdue)
            with m.Default():
                m.d.sync += [response.data.eq(0), response.error.eq(1)]

    def _access(
        self, m: Module, register: Register, word: Value, is_last: bool, overdue: Value
    ) -> None:
        request, response = self._request, self.bus.response
        refusals = self._refusals if is_last else {}
        m.d.sync += response.data.eq(word)
        with m.If(~request.write):
            m.d.sync += response.error.eq(refusals.get((register, False), 0))
        if register.access is Access.READ:
            with m.Else():
                m.d.sync += response.error.eq(1)
            return
        with m.Elif(overdue | refusals.get((register, True), 0)):
            m.d.sync += response.error.eq(1)
        with m.Else():
            m.d.sync += word.eq(request.data)  # unused high bits are dropped
            if is_last:
                m.d.sync += self._written[register].eq(1)
