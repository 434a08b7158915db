"""The hardware as the core addresses it. rtl/spec/firmware.py has the map."""

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import Fifo, SkidBuffer, chain, fires
from rtl.engine.core import DataBus
from rtl.engine.dispatcher import Command
from rtl.engine.link import Subgraph
from rtl.engine.processor import CoreAddress, beyond, may_be
from rtl.engine.wqe_bank import ReadPort
from rtl.spec.config import EngineConfig
from rtl.spec.firmware import REGION_BYTES, SLOT_BYTES, CoreRegisters, Event, Region, SlotCommands
from rtl.spec.registers import Register, RegisterMap

_QUEUED_COMMANDS = 16


class _CommandAddress(data.Struct):
    offset: range(SLOT_BYTES)
    slot: range(REGION_BYTES // SLOT_BYTES)


def _offsets(registers: type[RegisterMap]) -> list[int]:
    return [offset for register in registers.registers() for offset in register.addresses]


class Devices(wiring.Component):
    """Serves the core's loads of events, offers and WQE headers, and queues its commands.

    `asleep` is high from a load of NEXT_EVENT that found none, until there is one or the core
    is given a `restart`.
    """

    bus: In(DataBus())
    events: In(stream.Signature(Event))
    offer: In(Subgraph)
    headers: Out(ReadPort(16, 32))
    commands: Out(stream.Signature(Command))
    asleep: Out(1)
    restart: In(1)

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus, address = self.bus, data.View(CoreAddress, self.bus.address)
        headers = self._config.subgraph_slots * self._config.prefetch_wqes
        is_store = bus.write_mask.any()
        m.d.comb += [
            self.headers.enable.eq(bus.ahead_valid),
            self.headers.address.eq(data.View(CoreAddress, bus.ahead).word),
        ]
        m.submodules.next_event = events = SkidBuffer(Event)
        m.submodules.command_queue = commands = Fifo(Command, depth=_QUEUED_COMMANDS)
        chain(m, self.events, events.i)
        chain(m, commands.o, self.commands)

        slept = Signal()
        m.d.comb += self.asleep.eq(slept & ~events.o.valid)
        m.d.sync += slept.eq(self.asleep)

        self._answer(m, events.o, commands.i)
        with m.Switch(address.region):
            with m.Case(Region.HEADERS.value):
                m.d.comb += bus.error.eq(is_store | beyond(address.word, headers))
            with m.Case(Region.REGISTERS.value):
                with m.If(is_store):
                    m.d.comb += bus.error.eq(1)
                with m.Else():
                    self._load(m, events.o, slept)
            with m.Case(Region.COMMANDS.value):
                self._store(m, commands.i)
            with m.Default():
                m.d.comb += bus.error.eq(1)
        with m.If(self.restart):
            m.d.sync += slept.eq(0)
        self._check(Checks(m, platform), events.o, commands.i)
        return m

    def _answer(self, m: Module, events: stream.Interface, commands: stream.Interface) -> None:
        """Drives `read_data` and `retry`, from as few bits of the address as will do."""
        bus, address = self.bus, data.View(CoreAddress, self.bus.address)
        offer = {
            CoreRegisters.OFFER_ADDRESS: self.offer.address,
            CoreRegisters.OFFER_COUNT: self.offer.count,
            CoreRegisters.OFFER_WINDOW: self.offer.window,
            CoreRegisters.OFFER_NUMBER: self.offer.number,
        }
        event = Mux(events.valid, Value.cast(events.payload), 0)
        with m.If(may_be(address, Region.HEADERS)):
            m.d.comb += bus.read_data.eq(self.headers.data)
        with m.Elif(may_be(address, Region.COMMANDS)):
            m.d.comb += bus.retry.eq(~commands.ready)
        with m.Else(), m.Switch(address.word[: (max(_offsets(CoreRegisters)) // 4).bit_length()]):
            with m.Case(CoreRegisters.NEXT_EVENT.offset // 4):
                m.d.comb += [bus.read_data.eq(event), bus.retry.eq(~events.valid)]
            with m.Case(CoreRegisters.POLL_EVENT.offset // 4):
                m.d.comb += bus.read_data.eq(event)
            for register, value in offer.items():
                for index, offset in enumerate(register.addresses):
                    with m.Case(offset // 4):
                        m.d.comb += bus.read_data.eq(value[32 * index : 32 * (index + 1)])

    def _load(self, m: Module, events: stream.Interface, slept: Signal) -> None:
        bus = self.bus
        offset = bus.address[: (REGION_BYTES - 1).bit_length()]
        waits = offset == CoreRegisters.NEXT_EVENT.offset
        m.d.comb += [
            bus.error.eq(~offset.matches(*_offsets(CoreRegisters))),
            events.ready.eq(bus.valid & (waits | (offset == CoreRegisters.POLL_EVENT.offset))),
        ]
        with m.If(bus.valid & waits & ~events.valid):
            m.d.sync += slept.eq(1)

    def _store(self, m: Module, commands: stream.Interface) -> None:
        bus = self.bus
        address = Signal(_CommandAddress)
        m.d.comb += [
            address.eq(bus.address),  # the offset within the region
            bus.error.eq(
                ~bus.write_mask.all()
                | ~address.offset.matches(*_offsets(SlotCommands))
                | beyond(address.slot, self._config.subgraph_slots)
            ),
            commands.valid.eq(bus.valid & ~bus.error),
            commands.p.offset.eq(address.offset),
            commands.p.slot.eq(address.slot),
            commands.p.word.eq(bus.write_data),
        ]

    def _check(self, checks: Checks, events: stream.Interface, commands: stream.Interface) -> None:
        bus, region = self.bus, data.View(CoreAddress, self.bus.address).region
        served = bus.valid & ~bus.error & ~bus.retry
        loads = served & ~bus.write_mask.any()

        def reads(register: Register) -> Value:
            return bus.address == Region.REGISTERS * REGION_BYTES + register.offset

        takes = reads(CoreRegisters.NEXT_EVENT) | reads(CoreRegisters.POLL_EVENT)
        checks.guarantee(
            "an event leaves the queue only by a load that gives it to the core",
            loads & takes & (bus.read_data == Value.cast(events.payload)),
            when=fires(events),
        )
        checks.guarantee(
            "a store queues a command if it is served, and not if it is retried or refused",
            fires(commands) == (served & ~loads),
        )
        checks.guarantee(
            "the core falls asleep only at a load of NEXT_EVENT",
            checks.past(self.asleep | bus.valid & reads(CoreRegisters.NEXT_EVENT)),
            when=self.asleep,
        )

        for register in CoreRegisters.registers():
            checks.cover(f"the core loads {register.name}", loads & reads(register))
        checks.cover("a poll finds no event", loads & takes & ~events.valid)
        checks.cover("an event wakes the core", checks.past(self.asleep) & ~self.asleep)
        checks.cover("a store waits for room in the command queue", commands.valid & bus.retry)
        for member in (Region.CODE, Region.HEADERS, Region.REGISTERS, Region.COMMANDS):
            for kind, mask in (("load", ~bus.write_mask.any()), ("store", bus.write_mask.any())):
                refused = bus.valid & bus.error & mask & (region == member)
                checks.cover(f"a {kind} in the region {member.name} is refused", refused)
