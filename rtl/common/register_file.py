"""Turns a register map into hardware."""

from typing import Any

from amaranth import Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In

from rtl.common.buses import RegisterBus
from rtl.spec.registers import BLOCK_BYTES, Access, Register, RegisterMap


class RegisterFile(wiring.Component):
    """The registers of one block.

    `file[REGISTER]` is a register's value: the block drives those that are read-only, and the
    host the rest. `file.written(REGISTER)` pulses in the first cycle in which the register's
    last word has its new value. The response waits for `busy` to be low, from two cycles after
    that pulse, so that the host never has to poll for the end of a command.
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
        super().__init__()

    def __getitem__(self, register: Register) -> Any:
        return self._values[register]

    def written(self, register: Register) -> Signal:
        return self._written[register]

    def elaborate(self, platform: object) -> Module:
        m = Module()
        request = Signal.like(self.bus.request, reset_less=True)
        decoding = Signal()
        settling = Signal(2)
        answering = Signal()

        m.d.sync += [decoding.eq(self.bus.request_valid), self.bus.response_valid.eq(0)]
        with m.If(self.bus.request_valid):
            m.d.sync += request.eq(self.bus.request)
        m.d.sync += [strobe.eq(0) for strobe in self._written.values()]
        with m.If(decoding):
            self._decode(m, request)

        m.d.sync += settling.eq(settling << 1 | decoding)  # the top bit falls off
        with m.If(settling[-1]):
            m.d.sync += answering.eq(1)
        with m.If(answering & ~self.busy):
            m.d.sync += [answering.eq(0), self.bus.response_valid.eq(1)]
        return m

    def _decode(self, m: Module, request: Any) -> None:
        response = self.bus.response
        m.d.sync += response.error.eq(0)
        with m.Switch(request.address[: (BLOCK_BYTES - 1).bit_length()]):
            for register, value in self._values.items():
                for index, address in enumerate(register.addresses):
                    word = Value.cast(value)[32 * index : 32 * (index + 1)]
                    with m.Case(address):
                        m.d.sync += response.data.eq(word)
                        with m.If(request.write):
                            if register.access is Access.READ:
                                m.d.sync += response.error.eq(1)
                                continue
                            m.d.sync += word.eq(request.data)  # unused high bits are dropped
                            if address == register.addresses[-1]:
                                m.d.sync += self._written[register].eq(1)
            with m.Default():
                m.d.sync += [response.data.eq(0), response.error.eq(1)]
