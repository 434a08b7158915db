"""The engine as its firmware sees it. Scripts use values that the real firmware never reaches."""

import cocotb
import numpy as np
import pytest

from rtl.engine.link import Launch
from rtl.spec.engine_registers import CoreCommand, EngineRegisters
from rtl.spec.firmware import (
    REGION_BYTES,
    CoreRegisters,
    EventKind,
    Failure,
    Fetch,
    Region,
    SlotCommands,
    region_ram_bytes,
)
from rtl.spec.layout import pack
from rtl.spec.registers import BLOCK_BYTES
from rtl.spec.work import Status
from rtl.spec.wqe import WQE_DTYPE, Compare, DType, Mode, Opcode, ReduceOp
from sim.host import engine
from sim.host.bus import BusError
from sim.testbench.memory import Tier
from tests.engine import programs as rv
from tests.engine.rig import BUFFERS, FLAGS, record, run_engine, wqe
from tests.engine.scripted import (
    ADDRESS,
    BLOCK,
    SLEEP,
    SPIN,
    WORD,
    ScriptedRig,
    command,
    core_register,
    event,
    fetch,
    load,
    next_event,
    post,
    slot_command,
)

SEND, RECV, WRITE, WRITE_IMM, REDUCE, SET, WAIT, NOP = Opcode


def nonzero(**fields):
    return {name: value for name, value in fields.items() if value}


@cocotb.test
@cocotb.parametrize(bits=[0x5555_5555, 0xAAAA_AAAA])
async def every_bit_of_a_subgraph_reaches_the_core_the_trace_and_the_fault(dut, bits):
    rig = await ScriptedRig(dut).start()
    slot, qp = bits % rig.config.engine.subgraph_slots, bits % rig.config.nic.qps
    address = (bits << 32 | bits) & -64
    count, number, packet, index = (bits ^ mask for mask in (0x0F, 0xF0, 0xF00, 0xF000))
    window, status = bits & 0xFF, bits & 0xFF
    send = wqe(SEND, qp=qp, wqe_sync=bits & 0xFFFF)
    rig.store_wqes(address, [send])
    rig.nics.delay = lambda request: None

    rig.subgraphs.send(address=address, count=count, window=window, number=number, packet=packet)
    offer = [load(core_register(CoreRegisters.OFFER_ADDRESS) + 4 * word) for word in range(5)]
    found = await rig.script(next_event(), *offer, load(core_register(CoreRegisters.POLL_EVENT)))
    assert found == [event(EventKind.OFFERED), address % 2**32, bits, count, window, number, 0]
    assert await rig.engine.read(EngineRegisters.PACKET) == packet
    assert await rig.engine.read(EngineRegisters.QUEUED) == 1 << 32 | number

    ring = rig.config.engine.prefetch_wqes
    header = Region.HEADERS * REGION_BYTES + 4 * (slot * ring + index % ring)
    accept = command(slot, SlotCommands.ACCEPT, 1)
    steps = fetch(slot, address, index % 2**16, 1), accept, next_event(), load(header)
    first_word = int.from_bytes(record(WQE_DTYPE, **send)[:4], "little")
    assert await rig.script(*steps) == [event(EventKind.FETCHED, slot, index), first_word]
    assert await rig.engine.read(EngineRegisters.LIVE_SLOTS) == 1 << slot

    rig.subgraphs.send(window=1, number=number ^ 0xFFFF_FFFF)  # which takes the offer's place
    assert await rig.script(next_event(), post(slot, index)) == [event(EventKind.OFFERED)]
    await rig.bench.until(lambda: rig.nics.held, timeout=100)
    assert list(rig.issued) == [(packet, number, index)]
    rig.nics.release_all(status)
    assert await rig.script(next_event()) == [event(EventKind.COMPLETED, slot, index, status)]

    failure = command(slot, SlotCommands.ARGUMENT, pack(Failure, status=status, posted=bits & 3))
    await rig.script(failure, command(slot, SlotCommands.FAIL, index), post(slot, index))
    where = {"subgraph": number, "wqe_or_pc": index, "qp": qp}
    assert rig.fault == nonzero(status=status, has_subgraph=1, has_wqe=1, has_qp=1, **where)
    assert len(rig.nics.requests) == 1


@cocotb.test
async def a_finish_names_its_stream_and_frees_just_its_own_slot(dut):
    rig = await ScriptedRig(dut).start()
    streams, ended = {5: 0b0101, 2: 0b1010}, []
    rig.bench.each_cycle(
        lambda: dut.link_finished.value and ended.append(int(dut.link_finished_stream.value))
    )
    for slot, stream in streams.items():
        await rig.admit(slot, BLOCK, [wqe(NOP)], number=stream << 28)
    for slot, left in [(5, 1 << 2), (2, 0)]:
        await rig.script(command(slot, SlotCommands.FINISH, 64))
        assert await rig.engine.read(EngineRegisters.LIVE_SLOTS) == left
    assert ended == list(streams.values())


@cocotb.test
async def commands_wait_in_order_behind_a_stalled_nic_and_the_wait_is_counted(dut):
    rig = await ScriptedRig(dut).start()
    await rig.admit(1, BLOCK, [wqe(SEND, length=n) for n in range(16)])
    rig.nics.port.stall, stalled, progress = 1.0, [], []

    def watch():
        if dut.requests_valid.value and not dut.requests_ready.value:
            stalled.append(rig.bench.cycle)
        if dut.link_progress.value:
            progress.append(rig.bench.cycle - 1)

    rig.bench.each_cycle(watch)
    indices = [*range(16), *range(32, 48)]  # twice round the ring, and more than the queue holds
    code = [(rv.addi(WORD, 0, index), rv.store(2, WORD, ADDRESS, 0)) for index in indices]
    port = rv.constant(ADDRESS, slot_command(1, SlotCommands.POST))
    await rig.load([*port, *(word for pair in code for word in pair), SPIN])
    await rig.bench.cycles(300)
    rig.nics.port.stall = 0
    await rig.bench.until(lambda: len(rig.completed) == len(indices), timeout=1000)
    await rig.bench.cycles(2)
    assert [request["length"] for request in rig.nics.requests] == [*range(16)] * 2
    assert set(np.diff([request["cycle"] for request in rig.nics.requests])) == {13}
    assert set(progress) == {*rig.issued.values(), *rig.completed.values()}
    counters = await engine.read_counters(rig.engine)
    assert (counters["wqes"], counters["doorbell_stalled_cycles"]) == (32, len(stalled))


@cocotb.test
async def the_counters_have_the_cycles_of_a_subgraph_and_of_its_core(dut):
    rig = await ScriptedRig(dut).start()
    accept, finish = command(0, SlotCommands.ACCEPT, 1), command(0, SlotCommands.FINISH, 1)
    await rig.load([*SLEEP, *accept, *SLEEP, *finish, SPIN])
    rig.subgraphs.send(window=1)
    await rig.bench.until(lambda: rig.subgraphs.idle and not dut.link_subgraphs_ready.value)
    await rig.bench.until(lambda: dut.link_subgraphs_ready.value)
    accepted = rig.bench.cycle - 1
    await rig.bench.cycles(1365)
    rig.subgraphs.send(window=1)  # its event wakes the core
    await rig.bench.until(lambda: dut.link_finished.value)
    held = rig.bench.cycle - accepted
    counters = await engine.read_counters(rig.engine)
    assert counters.pop("active_cycles") == held
    # Three cycles to fetch the load again, six instructions, and three until the slot is free.
    assert counters.pop("core_busy_cycles") == 3 + 6 + 3
    assert not any(counters.values())


@cocotb.test
async def the_bytes_of_the_longest_reductions_are_counted_as_they_issue(dut):
    """The test does not wait for them to end."""
    rig = await ScriptedRig(dut).start()
    sizes = [(2**31, 32), (0x5555_5554, 22), (0x2AAA_AAA8, 11)]
    await rig.admit(0, BLOCK, [wqe(REDUCE, length=size, count=count) for size, count in sizes])
    await rig.script(*(post(0, index) for index in range(len(sizes))))
    await rig.bench.cycles(50)
    total = sum(size * (count - 1) for size, count in sizes)
    assert await rig.engine.read(EngineRegisters.REDUCED_BYTES) == total


@cocotb.test
async def reductions_that_overfill_the_nmc_wait_for_it(dut):
    rig = await ScriptedRig(dut).start()
    rig.memory.tiers[1].writes.bytes_per_cycle = rig.config.nmc.width / 2
    rig.memory.write(BUFFERS, data := rig.random.randbytes(12 * 2048))
    copy = wqe(REDUCE, op=ReduceOp.COPY, length=2048)
    pieces = range(BUFFERS, BUFFERS + len(data), 2048)
    await rig.admit(7, BLOCK, [copy | {"source": at, "target": at + len(data)} for at in pieces])
    await rig.script(*(post(7, index) for index in range(12)))
    await rig.bench.until(lambda: len(rig.completed) == 12, timeout=5000)
    assert rig.memory.read(BUFFERS + len(data), len(data)) == data
    assert rig.issued[0, 0, 11] > rig.completed[0, 0, 0]
    counters = await engine.read_counters(rig.engine)
    beats = len(data) // rig.config.nmc.width
    assert counters["nmc_busy_cycles"] == beats
    assert 0.8 * beats < counters["nmc_blocked_cycles"] <= beats  # in every other cycle


@cocotb.test
async def fetches_that_overfill_the_reader_wait_for_it(dut):
    rig = await ScriptedRig(dut).start()
    await rig.admit(6, BLOCK, [wqe(NOP)])
    rig.memory.tiers[1] = Tier(latency=600)
    indices = range(6 * rig.config.engine.subgraph_slots)
    asks = (command(6, SlotCommands.FETCH, pack(Fetch, index=index, count=1)) for index in indices)
    found = await rig.script(*asks, *(next_event() for _ in indices))
    assert found == [event(EventKind.FETCHED, 6, index) for index in indices]


@cocotb.test
async def an_abort_in_any_cycle_ends_just_what_has_issued(dut):
    """The engine's assertions check that it has nothing outstanding when it says so."""
    rig = await ScriptedRig(dut).start()
    rig.link_launch.set(pack(Launch, number=1, valid=1))
    rig.set_flag(FLAGS + 8, 4)
    sliced = wqe(WRITE, mode=Mode.SIZED, length=8, place=1, spare2=FLAGS + 8)
    wqes = [wqe(WAIT, source=FLAGS, value=1), wqe(SET), wqe(REDUCE, length=4), sliced, wqe(NOP)]
    rig.store_wqes(BLOCK, wqes)
    posts = [word for index in range(len(wqes)) for word in post(3, index)]
    accept = command(3, SlotCommands.ACCEPT, 1)
    await rig.load([*SLEEP, *fetch(3, BLOCK, 0, len(wqes)), *accept, *SLEEP, *posts, SPIN])
    issued = []
    for delay in range(200):
        rig.issued, rig.completed = {}, {}
        rig.subgraphs.send(window=rig.config.engine_credits)
        await rig.bench.cycles(delay + 1)
        await rig.abort()
        assert rig.issued.keys() == rig.completed.keys() and not rig.fault
        issued.append(len(rig.issued))
    assert issued == sorted(issued) and set(issued) == set(range(len(wqes) + 1))


@cocotb.test
async def a_restart_wakes_a_core_that_sleeps(dut):
    rig = await ScriptedRig(dut).start()
    await rig.load([*SLEEP, SPIN])
    await rig.bench.cycles(20)
    assert await rig.engine.read(EngineRegisters.PC) == 8
    assert await rig.script(load(core_register(CoreRegisters.POLL_EVENT))) == [0]


def is_mapped(config, address, stores):
    """For an access to a whole word, from the map in rtl/spec/firmware.py."""
    region, offset = divmod(address, REGION_BYTES)
    slots = config.engine.subgraph_slots
    offsets = {
        Region.DATA: range(0, region_ram_bytes(config.engine), 4),
        Region.HEADERS: () if stores else range(0, 4 * slots * config.engine.prefetch_wqes, 4),
        Region.REGISTERS: () if stores else range(0, 0x1C, 4),
        Region.COMMANDS: [512 * s + 4 * n for s in range(slots * stores) for n in range(7)],
    }
    return offset in offsets.get(region, ())


@cocotb.test
@cocotb.parametrize(stores=[False, True])
async def only_the_addresses_in_the_map_are_served(dut, stores):
    rig = await ScriptedRig(dut).start()
    poll = core_register(CoreRegisters.POLL_EVENT)
    argument = slot_command(0, SlotCommands.ARGUMENT)
    bases = [rv.DATA + 4, Region.HEADERS * REGION_BYTES, poll, argument]
    addresses = [base ^ 1 << bit for base in bases for bit in range(2, 32)]
    addresses += [*bases, poll + 0x18, argument + 0x1C]
    access = (rv.store if stores else rv.load)(2, WORD, ADDRESS, 0)
    await rig.load([rv.lui(ADDRESS, rv.DATA >> 12), rv.load(2, ADDRESS, ADDRESS, 64), access, SPIN])
    await rig.engine.apply(engine.halt())  # until the first abort
    refused = nonzero(status=Status.BAD_CORE_ACCESS, has_pc=1, wqe_or_pc=8)
    for address in addresses:
        mapped = is_mapped(rig.config, address, stores)
        if mapped and address - argument in (SlotCommands.ACCEPT.offset, SlotCommands.POST.offset):
            continue  # as there is no subgraph
        await rig.engine.apply(EngineRegisters.RAM_WRITE.writes(address=rv.DATA + 64, word=address))
        await rig.abort()
        await rig.bench.cycles(10)
        assert rig.fault == ({} if mapped else refused), hex(address)


@cocotb.test
async def a_command_must_be_a_whole_word(dut):
    rig = await ScriptedRig(dut).start()
    port = rv.constant(ADDRESS, slot_command(0, SlotCommands.ARGUMENT))
    for size in (0, 1):
        await rig.load([*port, rv.store(size, 0, ADDRESS, 0), SPIN])
        await rig.abort()
        await rig.bench.cycles(10)
        assert rig.fault == nonzero(status=Status.BAD_CORE_ACCESS, has_pc=1, wqe_or_pc=8)


@cocotb.test
async def the_host_reaches_every_word_of_code_and_data_and_nothing_else(dut):
    rig = await ScriptedRig(dut).start()
    await rig.engine.apply(engine.halt())
    size = region_ram_bytes(rig.config.engine)
    addresses = {base ^ 1 << bit for base in (0, rv.DATA) for bit in range(32)}
    words = {}
    for address in sorted(addresses):
        write = EngineRegisters.RAM_WRITE.writes(address=address, word=rig.random.getrandbits(32))
        if address % 4 == 0 and address & ~rv.DATA < size:
            await rig.engine.apply(write)
            words[address] = write[-1][1].to_bytes(4, "little")
            continue
        for access in (write, EngineRegisters.RAM_READ.writes(address)):
            with pytest.raises(BusError):
                await rig.engine.apply(access)
    assert {address: await engine.read_ram(rig.engine, address, 4) for address in words} == words
    for word in (max(CoreCommand) + 1, *(1 << bit for bit in range(2, 32))):
        with pytest.raises(BusError):
            await rig.engine.bus.write(EngineRegisters.CORE.offset, word)
    await rig.load([SPIN])  # the next test's reset would start the random words


@cocotb.test
async def registers_allow_just_the_accesses_of_their_table(dut):
    rig = await ScriptedRig(dut).start()
    bus, table = rig.engine.bus, list(EngineRegisters.registers())
    commands = {
        EngineRegisters.CORE: CoreCommand.HALT,
        EngineRegisters.RAM_READ: rv.DATA + 0xAA8,
        EngineRegisters.RAM_WRITE: 0x1234_5678 << 32 | rv.DATA + 0x1554,
    }
    for register, value in commands.items():
        await rig.engine.apply(register.writes(value))
    before = {register: await rig.engine.read(register) for register in table}
    assert before == before | commands and before[EngineRegisters.STREAM_PACKETS] == 0
    known = {offset: register for register in table for offset in register.addresses}
    for offset in {*range(0, 0x150, 4), *(1 << bit for bit in range(BLOCK_BYTES.bit_length() - 1))}:
        if known.get(offset) not in commands:
            with pytest.raises(BusError):
                await bus.write(offset, 1)
        if offset not in known:
            with pytest.raises(BusError):
                await bus.read(offset)
    assert {register: await rig.engine.read(register) for register in table} == before


def one_bit_from_good(config):
    """A good WQE, a field, and the bits of it that each make the WQE bad."""
    sized = wqe(WRITE, mode=Mode.SIZED)
    for good, field, bits in [
        (wqe(SEND), "opcode", [0, *range(3, 8)]),
        (wqe(NOP), "flow", range(3, 8)),
        (wqe(NOP), "wqe_sync", range(16)),
        (wqe(NOP), "spare0", range(16)),
        (wqe(NOP), "spare1", range(8)),
        (wqe(NOP), "spare2", range(64)),
        (wqe(NOP), "mode", range(8)),
        (wqe(SEND, length=2**31), "length", range(31)),
        (sized | {"opcode": SET, "length": 2**31}, "length", range(0, 31, 3)),
        (wqe(SEND), "nic", range((config.nics - 1).bit_length(), 8)),
        (wqe(SEND), "qp", range((config.nic.qps - 1).bit_length(), 16)),
        (wqe(REDUCE, op=ReduceOp.COPY), "dtype", range(3, 8)),
        (sized, "dtype", range(3, 8)),
        (wqe(REDUCE), "op", range(2, 8)),
        (wqe(WAIT, compare=Compare.NE), "compare", range(2, 8)),
        *((wqe(REDUCE, count=2), name, range(2)) for name in ("source", "operand", "target")),
        *(
            (wqe(REDUCE, count=2, dtype=DType.INT32), name, range(2))
            for name in ("length", "value")
        ),
        (wqe(REDUCE, dtype=DType.FP16), "length", [0]),
        (wqe(REDUCE, count=32), "count", [*range(5), 6, 7]),
        (wqe(REDUCE, count=2), "place", range(1, 8)),
        (wqe(REDUCE, mode=Mode.ALTERNATE_SOURCE), "alternate", range(6)),
        (wqe(SET), "target", range(2)),
        (wqe(WAIT), "source", range(2)),
        (wqe(WRITE, mode=Mode.SIGNAL), "operand", range(3)),
        (wqe(WAIT, mode=Mode.SIGNAL, count=128), "count", range(8)),
        (wqe(WAIT, mode=Mode.SIGNAL, count=128, source=3072), "source", range(3, 10)),
        (sized | {"place": 255}, "count", range(8)),
        (sized | {"count": 255}, "place", range(8)),
    ]:
        yield from (good | {field: good.get(field, 0) ^ 1 << bit} for bit in bits)


@cocotb.test
async def one_wrong_bit_makes_a_wqe_bad(dut):
    rig = await ScriptedRig(dut).start()
    rig.link_launch.set(pack(Launch, number=1, valid=1))
    accept = command(0, SlotCommands.ACCEPT, 1)
    await rig.load([*SLEEP, *accept, *fetch(0, BLOCK, 0, 1), *SLEEP, *post(0, 0), SPIN])
    for bad in one_bit_from_good(rig.config):
        rig.store_wqes(BLOCK, [bad])
        rig.subgraphs.send(window=1)
        await rig.bench.until(lambda: rig.issued or int(dut.link_fault.value), timeout=200)
        assert rig.fault.get("status") == Status.BAD_WQE, bad
        if bad["opcode"] == SEND:
            named = rig.fault.get("nic", 0), rig.fault.get("qp", 0)
            assert named == (bad.get("nic", 0), bad.get("qp", 0))
        await rig.abort()


@pytest.mark.block
def test_commands():
    run_engine(__name__)
