"""The core with its half of context RAM, and the host's way into that RAM."""

from amaranth import Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.ram import _collides, plain_ram
from rtl.common.streams import fires
from rtl.engine.core import Core, DataBus
from rtl.spec.firmware import REGION_BYTES, Region
from rtl.spec.work import Status

_OFFSET_BITS = (REGION_BYTES - 1).bit_length()


class CoreAddress(data.Struct):
    lane: 2
    word: _OFFSET_BITS - 2
    region: 32 - _OFFSET_BITS


class RamAccess(data.Struct):
    address: CoreAddress
    write: 1
    word: 32


def beyond(index: Value, count: int) -> Value:
    """Whether `index` is at least `count`, which is a power of two."""
    return index[(count - 1).bit_length() :].any()


def may_be(address: data.View, region: Region) -> Value:
    """Tells the regions apart by two bits, which is quick, and right unless the access is an error.

    That is enough to choose `read_data` and `retry`, but not for anything that has an effect.
    """
    return address.region[:2] == region % 4


class Processor(wiring.Component):
    """Code and data have a RAM each, so that both are simple dual-port. A reset changes neither.

    Accesses outside the data region go to `devices`. An access by the `host` pauses the core; a
    read's word is on `host_data` from two cycles after the transfer. `restart` resets the core.
    """

    devices: Out(DataBus())
    host: In(stream.Signature(RamAccess))
    host_data: Out(32)
    restart: In(1)
    pause: In(1)
    pc: Out(32)
    fault: Out(Status)

    def __init__(self, *, ram_bytes: int, code: bytes, constants: bytes = b"") -> None:
        self._ram_bytes = ram_bytes
        self._images = code, constants
        super().__init__()

    def lacks(self, address: Value) -> Value:
        """Whether `address` is not that of a word in either RAM. The host must give no such."""
        place = data.View(CoreAddress, address)
        in_a_ram = place.region.matches(Region.CODE.value, Region.DATA.value)
        return ~in_a_ram | beyond(place.word, self._ram_bytes // 4) | place.lane.any()

    def _ram(self, image: bytes) -> memory.Memory:
        words = [int.from_bytes(image[at : at + 4], "little") for at in range(0, len(image), 4)]
        return plain_ram(32, self._ram_bytes // 4, words)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        core = Core(code_bytes=self._ram_bytes)
        m.submodules.core = ResetInserter(self.restart)(core)
        m.submodules.code_ram = code = self._ram(self._images[0])
        m.submodules.data_ram = ram = self._ram(self._images[1])
        code_read, code_write = code.read_port(), code.write_port()
        data_read, data_write = ram.read_port(), ram.write_port(granularity=8)

        # The RAMs take the low bits of these addresses.
        m.d.comb += [
            self.pc.eq(core.pc),
            self.fault.eq(core.fault),
            code_read.addr.eq(data.View(CoreAddress, core.fetch.address).word),
            code_read.en.eq(core.fetch.enable),
            core.fetch.instruction.eq(code_read.data),
            data_read.addr.eq(data.View(CoreAddress, core.bus.ahead).word),
            data_read.en.eq(core.bus.ahead_valid),
        ]
        self._serve_core(m, core.bus, data_read, data_write)

        wanted = Signal()
        granted = self.host.ready
        was_granted = Signal()
        was_code = Signal(reset_less=True)
        was_read = Signal(reset_less=True)
        access = self.host.payload
        is_code = access.address.region == Region.CODE
        m.d.comb += [
            core.pause.eq(self.pause | wanted),
            code_write.addr.eq(access.address.word),
            code_write.data.eq(access.word),
        ]
        m.d.sync += [
            wanted.eq(self.host.valid),
            granted.eq(self.host.valid & wanted & core.parked & ~granted & ~was_granted),
            was_granted.eq(granted),
        ]
        with m.If(fires(self.host)):
            m.d.sync += [was_code.eq(is_code), was_read.eq(~access.write)]
        with m.If(granted):
            m.d.comb += [
                code_read.addr.eq(access.address.word),
                code_read.en.eq(1),
                code_write.en.eq(access.write & is_code),
                data_read.addr.eq(access.address.word),
                data_read.en.eq(1),
                data_write.addr.eq(access.address.word),
                data_write.data.eq(access.word),
                data_write.en.eq(Mux(access.write & (access.address.region == Region.DATA), -1, 0)),
            ]
        with m.If(was_granted & was_read):
            m.d.sync += self.host_data.eq(Mux(was_code, code_read.data, data_read.data))
        self._check(Checks(m, platform), core, _collides(data_write, data_read))
        return m

    def _serve_core(
        self, m: Module, bus: wiring.PureInterface, read: memory.ReadPort, write: memory.WritePort
    ) -> None:
        address = data.View(CoreAddress, bus.address)
        for name in ("ahead_valid", "ahead", "address", "write_mask", "write_data"):
            m.d.comb += getattr(self.devices, name).eq(getattr(bus, name))
        m.d.comb += [write.addr.eq(address.word), write.data.eq(bus.write_data)]

        # A load reads the RAM in the cycle in which the store before it writes. If they are to the
        # same word the load is retried, which keeps a bypass off the RAM's output.
        stored = Signal()
        stored_at = Signal.like(write.addr, reset_less=True)
        m.d.sync += stored.eq(write.en.any())
        with m.If(bus.valid):
            m.d.sync += stored_at.eq(write.addr)

        is_data = address.region == Region.DATA
        too_high = beyond(address.word, self._ram_bytes // 4)
        collides = stored & (stored_at == write.addr) & ~bus.write_mask.any()
        m.d.comb += [
            self.devices.valid.eq(bus.valid & ~is_data),
            write.en.eq(Mux(bus.valid & is_data & ~too_high, bus.write_mask, 0)),
            bus.error.eq(Mux(is_data, too_high, self.devices.error)),
            bus.read_data.eq(Mux(may_be(address, Region.DATA), read.data, self.devices.read_data)),
            bus.retry.eq(Mux(may_be(address, Region.DATA), collides, self.devices.retry)),
        ]

    def _check(self, checks: Checks, core: Core, collides: Value) -> None:
        host, bus = self.host, core.bus
        in_data = data.View(CoreAddress, bus.address).region == Region.DATA
        loads = bus.valid & in_data & ~bus.write_mask.any()
        checks.expect_stable("host", host)
        checks.expect(
            "the host names a word of code or data", ~self.lacks(host.p.address), when=host.valid
        )
        checks.guarantee(
            "the core is parked and fetches nothing while the host has the RAMs",
            core.parked & ~core.fetch.enable & ~bus.ahead_valid,
            when=host.ready | checks.past(host.ready),
        )
        checks.guarantee(
            "a load is retried just when its word was read as it was being written",
            bus.retry == checks.past(collides),
            when=loads,
        )

        checks.cover("a load meets the store before it", loads & bus.retry)
        checks.cover("an access lies beyond the data RAM", bus.valid & in_data & bus.error)
        checks.cover("the host pauses a running core", host.valid & ~core.parked)
        for region in (Region.CODE, Region.DATA):
            there = fires(host) & (host.p.address.region == region)
            checks.cover(f"the host reads {region.name}", there & ~host.p.write)
            checks.cover(f"the host writes {region.name}", there & host.p.write)
