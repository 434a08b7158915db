"""No bit of a field or a register is ignored, however high it is."""

import cocotb
import pytest

from rtl.spec.control_registers import ControlRegisters, RunState, StreamState
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    PACKET_MAGIC,
    STREAM_PACKET_MAGIC,
    EntryKind,
)
from rtl.spec.registers import Access
from rtl.spec.work import Status
from sim.host import control
from sim.host.bus import BusError
from sim.host.control import Fault, Stream
from tests.control.rig import (
    COUNTER,
    RUN,
    Rig,
    counted_packet,
    descriptor,
    entry,
    header,
    mixed_packet,
    packet,
    run_on_control,
    wait,
)


def bits(first, end):
    return [1 << bit for bit in range(first, end)]


async def are_bad(rig, runs):
    """Only what each run needs is written and read, as there are hundreds."""
    await rig.block.apply(control.prepare(RUN, 32))
    for run in runs:
        rig.memory.write(RUN, run + packet())
        await rig.block.apply(control.launch())
        await rig.bench.until(lambda: rig.interrupt.value, timeout=50)
        report = await rig.block.bus.read(ControlRegisters.FAULT.offset)
        assert report & 0xFF == Status.BAD_PACKET, run.hex()
        await rig.block.apply(control.abort())


@cocotb.test
async def one_wrong_bit_makes_a_header_bad(dut):
    magics = {PACKET_MAGIC, COUNTED_PACKET_MAGIC, STREAM_PACKET_MAGIC}
    wrong = sorted({magic ^ bit for magic in magics for bit in bits(0, 32)} - magics)
    runs = [header(0, magic) for magic in wrong] + [header(count) for count in bits(1, 32)]
    runs += [counted_packet(counter=COUNTER + bit) for bit in bits(0, 3)]
    await are_bad(await Rig(dut, latency=1).start(), runs)


@cocotb.test
async def one_wrong_bit_makes_an_entry_bad(dut):
    entries = [
        *(descriptor(address=bit) for bit in bits(0, 6)),
        *(descriptor(window=bit + 1) for bit in bits(7, 16)),
        *(descriptor(engine=bit) for bit in bits(2, 8)),
        *(entry(bit | kind) for bit in bits(2, 8) for kind in (EntryKind.AWAIT, EntryKind.TASK)),
        *(entry(EntryKind.AWAIT, address=bit) for bit in bits(0, 64)),
        *(entry(EntryKind.AWAIT, engine=bit) for bit in bits(2, 8)),
        *(entry(EntryKind.TASK, engine=bit) for bit in bits(0, 8)),
        *(entry(EntryKind.TASK, window=bit) for bit in bits(0, 16)),
        *(entry(EntryKind.START, engine=1, address=bit) for bit in bits(0, 4)),
        *(entry(EntryKind.START, engine=1, count=bit) for bit in bits(0, 4)),
        entry(EntryKind.START, engine=1, window=1),
    ]
    await are_bad(await Rig(dut, latency=1).start(), map(mixed_packet, entries))


@cocotb.test
async def runs_and_counters_may_lie_anywhere_and_be_of_any_length(dut):
    """Each stream's one packet claims the whole of a long run, and is stopped early."""
    rig = await Rig(dut, latency=1).start()
    rng = rig.bench.random
    for engine in rig.engines:
        engine.pace = 0
    noise = [rng.getrandbits(64) for _ in range(10)]
    for flip in (0, 2**64 - 1):
        *places, counter, last = (each ^ flip for each in noise[:6])
        runs = [
            (at & ~15, (n ^ flip) & 0xFFFF_FFF0) for at, n in zip(places, noise[6:], strict=True)
        ]
        counter, last = counter & ~7, last % 2**32
        flags = (last, last - 1) if last % 2 else (last - 1, last)
        rig.memory.write(counter, b"".join(flag.to_bytes(4, "little") for flag in flags))
        starts = [
            entry(EntryKind.START, engine=stream, address=address, count=length)
            for stream, (address, length) in enumerate(runs)
        ]
        for stream, (address, length) in enumerate(runs):
            first = header(length // 16 - 1, STREAM_PACKET_MAGIC, 0 if stream else counter)
            rest = [descriptor(engine=stream % 3, address=address & ~63), wait(stream, length)]
            rig.memory.write(address, b"".join([first, *([] if stream else starts[1:]), *rest]))
        rig.started.clear()
        await rig.block.apply(control.prepare(*runs[0], 1000) + control.launch())
        assert (await rig.result()).fault == Fault(Status.TIMED_OUT, packet=0)
        assert {each["address"] for each in rig.started} == {at & ~63 for at, _ in runs}
        assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == last + 1
        assert await control.read_streams(rig.block) == [
            Stream(stream, StreamState.AWAITING, 0, awaited=stream, count=length)
            for stream, (_, length) in enumerate(runs)
        ]
        await rig.block.apply(control.abort())


@cocotb.test
async def no_bit_of_an_await_or_of_the_watchdog_is_dropped(dut):
    rig = await Rig(dut, latency=1).start()
    for bit in bits(0, 32):
        sides = [rig.start_of(n, mixed_packet(wait(n, bit), descriptor())) for n in (1, 2, 3)]
        await rig.launch(mixed_packet(*sides, wait(0, bit), descriptor()), watchdog=max(bit, 64))
        await rig.bench.cycles(45)
        assert not rig.started and not rig.interrupt.value
        await rig.block.apply(control.abort())
    for limit in (0x8000_0010, 0x1_0010):
        await rig.launch(mixed_packet(wait(0, 1)), watchdog=limit)
        await rig.bench.cycles(50)
        assert (await control.read_result(rig.block)).state == RunState.RUNNING
        await rig.block.apply(control.abort())


@cocotb.test
async def registers_keep_all_their_bits_and_refuse_what_is_not_theirs(dut):
    rig = await Rig(dut).start()
    registers = list(ControlRegisters.registers())
    values = {
        register: rig.bench.random.getrandbits(register.width)
        for register in registers
        if register.access is Access.READ_WRITE
    }
    for _ in range(2):
        values = {register: ~value % 2**register.width for register, value in values.items()}
        for register, value in values.items():
            await rig.block.apply(register.writes(value))
        assert {register: await rig.block.read(register) for register in values} == values

    used = {address for register in registers for address in register.addresses}
    read_only = [at for each in registers if each.access is Access.READ for at in each.addresses]
    unused = [*sorted(set(range(0, 0x100, 4)) - used), 1, 2, *bits(8, 12)]
    for address in read_only + unused:
        with pytest.raises(BusError):
            await rig.block.apply([(address, 2**32 - 1)])
    for address in unused:
        with pytest.raises(BusError):
            await rig.block.bus.read(address)
    assert {register: await rig.block.read(register) for register in values} == values
    assert (await control.read_result(rig.block)).state == RunState.IDLE


@pytest.mark.block
def test_every_bit():
    run_on_control(__name__)
