"""The control block, running one stream."""

import dataclasses

import cocotb
import pytest

from rtl.spec.control_registers import ABORT_WAIT_CYCLES, ControlRegisters, FaultReport, RunState
from rtl.spec.layout import pack
from rtl.spec.packet import (
    PACKET_ENTRY_BYTES,
    PACKET_MAGIC,
)
from rtl.spec.work import Status
from sim.host import control
from sim.host.control import Fault
from tests.control.rig import (
    CONFIG,
    COUNTER,
    RUN,
    Rig,
    counted_packet,
    descriptor,
    header,
    packet,
    run_on_control,
)


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.5])
async def packets_run_in_order_and_subgraphs_reach_their_engines(dut, stall):
    rig = await Rig(dut, stall).start()
    rng = rig.bench.random
    rig.engines[1].pace = 0.03
    run, expected = b"", []
    for index, size in enumerate([0, 1, 320, 0, 0, 7, 2, 1, 1, 0]):
        run += header(size)
        for number in range(size):
            fields = {
                "address": rng.getrandbits(58) << 6,
                "count": rng.getrandbits(32),
                "window": rng.choice([1, 37, CONFIG.engine_credits]),
                "engine": rng.randrange(CONFIG.engines),
            }
            run += descriptor(**fields)
            expected.append(fields | {"packet": index, "number": number})
    await rig.launch(run)
    await rig.bench.until(lambda: rig.interrupt.value)
    assert not any(engine.held for engine in rig.engines)
    assert (await rig.result()).state == RunState.DONE
    assert rig.started == expected
    assert rig.port.bytes_read == len(run)


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.5])
async def the_counter_gives_the_launch_its_number(dut, stall):
    """The longest run is still being read when the counter's turn comes."""
    rig = await Rig(dut, stall).start()
    top = 2**32 - 1
    for odd, even, number, size in [
        (0, 0, 1, 0),
        (1, 0, 2, 1),
        (1, 2, 3, 400),
        (0x1_0001, 0, 1, 20),
        (top - 2, top - 1, top, 2),
        (top, top - 1, 0, 3),
        (top, 0, 1, 0),
    ]:
        rig.set_counter(odd, even)
        run = counted_packet(*(descriptor(count=n, engine=n % 3) for n in range(size)))
        before = rig.port.bytes_read
        assert (await rig.run(run)).state == RunState.DONE
        assert rig.shown_launch() == {"number": number, "valid": 1, "pending": 0}
        assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == number
        assert [subgraph["count"] for subgraph in rig.started] == list(range(size))
        assert rig.port.bytes_read - before == len(run) + 8
    assert (await rig.run(packet())).state == RunState.DONE
    assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == 0


@cocotb.test
async def subgraphs_are_offered_while_the_counter_is_read(dut):
    rig = await Rig(dut, latency=100).start()
    await rig.launch(counted_packet(descriptor()))
    await rig.bench.until(lambda: rig.started)
    assert rig.shown_launch() == {"number": 0, "valid": 0, "pending": 1}
    assert (await rig.result()).state == RunState.DONE


@cocotb.test
async def the_counter_is_read_from_a_memory_whose_ready_waits_for_valid(dut):
    """AXI allows such a memory, so nothing may wait for `arready` before it asks."""
    rig = await Rig(dut).start()
    requests = rig.port._ar

    def stall_until_asked():
        requests.stall = 0 if requests.was_valid else 1

    rig.bench.each_cycle(stall_until_asked)
    rig.set_counter(1, 2)
    assert (await rig.run(counted_packet(descriptor()))).state == RunState.DONE
    assert rig.shown_launch() == {"number": 3, "valid": 1, "pending": 0}


@cocotb.test
async def a_counter_that_is_misplaced_or_unreadable_is_a_fault(dut):
    rig = await Rig(dut).start()
    rig.memory.broken = [range(COUNTER + 8, COUNTER + 16)]
    for run, fault in [
        (counted_packet(counter=COUNTER + 4), Fault(Status.BAD_PACKET, packet=0)),
        (packet() + counted_packet(), Fault(Status.BAD_PACKET, packet=1)),
        (counted_packet() + counted_packet(), Fault(Status.BAD_PACKET, packet=1)),
        (counted_packet(counter=COUNTER + 8) + packet(), Fault(Status.MEMORY_ERROR, packet=0)),
    ]:
        assert (await rig.run(run)).fault == fault
        await rig.abort_and_run_again()


@cocotb.test
async def the_interrupt_stays_until_acknowledged_and_cycles_count_up_to_it(dut):
    rig = await Rig(dut, latency=285).start()
    overheads = set()
    for run in (b"", packet(), packet(descriptor()) * 50):
        await rig.launch(run)
        began = rig.bench.cycle
        await rig.bench.until(lambda: rig.interrupt.value)
        taken = rig.bench.cycle - began
        await rig.bench.cycles(20)
        result = await rig.result()
        assert result.state == RunState.DONE
        if run:  # the empty run is over before the write to LAUNCH is answered
            overheads.add(result.cycles - taken)
        await rig.block.apply(control.acknowledge())
        assert not rig.interrupt.value
    assert len(overheads) == 1 and 0 <= overheads.pop() < 6
    assert taken < 285 + 50 * 20  # memory's latency is paid once, not for each packet


@cocotb.test
async def a_bad_packet_is_a_fault_once_the_packets_before_it_have_run(dut):
    rig = await Rig(dut).start()
    good = descriptor()
    for bad, subgraph in [
        (header(0, magic=PACKET_MAGIC ^ 1 << 31), None),
        (header(2) + good, None),  # runs past the end
        (header(1 << 31), None),
        (packet(good, descriptor(window=0)), 1),
        (packet(good, descriptor(window=CONFIG.engine_credits + 1)), 1),
        (packet(good, descriptor(window=0x201)), 1),
        (packet(good, descriptor(engine=CONFIG.engines), good), 1),
        (packet(descriptor(address=32), *[good] * 400), 0),
    ]:
        result = await rig.run(packet(good) + bad)
        assert result.fault == Fault(Status.BAD_PACKET, packet=1, subgraph=subgraph)
        assert len(rig.started) == 1 + (subgraph or 0)
        await rig.abort_and_run_again()

    for register in (ControlRegisters.RUN_ADDRESS, ControlRegisters.RUN_BYTES):
        await rig.block.apply(register.writes(8) + control.launch())
        assert (await rig.result()).fault == Fault(Status.BAD_PACKET, packet=0)
        await rig.abort_and_run_again()


@cocotb.test
async def a_memory_error_is_a_fault_at_the_entry_that_it_spoils(dut):
    rig = await Rig(dut).start()
    rig.memory.broken = [range(0x4_0000_0000, 0x4_0000_0001)]
    first = (0x4_0000_0000 - RUN) // PACKET_ENTRY_BYTES - 1
    result = await rig.run(packet(*[descriptor()] * 60))
    assert result.fault == Fault(Status.MEMORY_ERROR, packet=0, subgraph=first)
    await rig.abort_and_run_again()


@cocotb.test
async def the_first_fault_is_kept_until_an_abort(dut):
    rig = await Rig(dut).start()
    rig.engines[2].pace = 0
    await rig.launch(packet() + packet(*[descriptor(engine=2)] * 9))
    await rig.bench.cycles(100)
    flags = {"has_subgraph": 1, "has_wqe": 1, "has_qp": 1}
    place = {"subgraph": 3, "nic": 5, "qp": 77}
    rig.engines[2].fault.set(pack(FaultReport, status=12, wqe_or_pc=1 << 31, **flags, **place))
    await rig.bench.cycles(3)
    rig.engines[0].fault.set(pack(FaultReport, status=Status.FLUSHED))
    expected = Fault(Status.RETRY_EXCEEDED, packet=1, engine=2, wqe=1 << 31, **place)
    assert (await rig.result()).fault == expected
    await rig.block.apply(control.acknowledge() + control.launch())
    assert (await rig.result()).fault == expected
    await rig.abort_and_run_again()


@cocotb.test
@cocotb.parametrize(named=[False, True])
async def a_flush_on_one_engine_does_not_hide_why_its_qp_failed(dut, named):
    rig = await Rig(dut).start()
    rig.engines[2].pace = 0
    await rig.launch(packet(descriptor(engine=2)) + packet(descriptor(engine=0)), watchdog=500)
    await rig.bench.cycles(100)
    rig.nics[0].fail(Status.RETRY_EXCEEDED, qp=7)
    await rig.bench.cycles(4)
    assert dut.isolate.value
    rig.engines[2].pace = 1
    place = {"has_wqe": 1, "has_qp": 1, "qp": 7}
    rig.engines[0].fault.set(pack(FaultReport, status=Status.FLUSHED, wqe_or_pc=4, **place))
    await rig.bench.cycles(200)
    expected = Fault(Status.RETRY_EXCEEDED, packet=0, nic=0, qp=7)
    if named:
        rig.engines[1].fault.set(pack(FaultReport, status=expected.status, wqe_or_pc=9, **place))
        expected = dataclasses.replace(expected, engine=1, wqe=9)
    assert (await rig.result()).fault == expected
    assert len(rig.started) == 1
    rig.nics[0].status.set(Status.SUCCESS)
    await rig.abort_and_run_again()
    assert not dut.isolate.value


@cocotb.test
async def the_watchdog_counts_cycles_without_progress(dut):
    rig = await Rig(dut).start()
    rig.engines[0].pace = 0
    await rig.launch(packet(descriptor()), watchdog=0)
    await rig.bench.cycles(500)
    await rig.block.apply(control.launch())  # ignored
    result = await control.read_result(rig.block)
    assert result.state == RunState.RUNNING and result.cycles > 500
    await rig.block.apply(control.abort())

    await rig.launch(packet(descriptor()), watchdog=100)
    for _ in range(5):
        await rig.bench.cycles(90)
        rig.engines[1].progress.set(1)
        await rig.bench.cycles(1)
        rig.engines[1].progress.set(0)
    await rig.bench.cycles(99)
    assert not rig.interrupt.value
    await rig.bench.cycles(10)
    assert (await control.read_result(rig.block)).fault == Fault(Status.TIMED_OUT, packet=0)
    await rig.abort_and_run_again()


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.5])
async def an_abort_works_at_any_moment(dut, stall):
    rig = await Rig(dut, stall).start()
    descriptors = [descriptor(engine=n % 3) for n in range(40)]
    for delay in range(0, 60, 5):
        await rig.launch(packet(*descriptors))
        await rig.bench.cycles(delay + delay // 5)
        await rig.abort_and_run_again()
    for delay in range(10, 80):
        await rig.launch(counted_packet(*descriptors[:4]))
        await rig.bench.cycles(delay)
        await rig.abort_and_run_again()


@cocotb.test
async def an_abort_that_cannot_drain_frees_the_bus_and_holds_back_the_next_run(dut):
    rig = await Rig(dut).start()
    rig.engines[1].can_drain = False
    await rig.block.apply(control.abort())
    assert ABORT_WAIT_CYCLES < rig.bench.cycle < ABORT_WAIT_CYCLES + 20
    await rig.launch(packet(descriptor()))
    await rig.bench.cycles(100)
    assert (await control.read_result(rig.block)).draining and not rig.started
    rig.engines[1].can_drain = True
    assert (await rig.result()).state == RunState.DONE and len(rig.started) == 1


@cocotb.test
async def a_packet_waits_for_every_subgraph_of_full_engines(dut):
    rig = await Rig(dut).start()
    most = CONFIG.engine.subgraph_slots + 1  # one waits for a slot
    for engine in rig.engines:
        engine.room, engine.pace = most, 0
    subgraphs = [descriptor(engine=n % CONFIG.engines) for n in range(most * CONFIG.engines)]
    await rig.launch(packet(*subgraphs) + packet(descriptor()))
    await rig.bench.until(lambda: len(rig.started) == len(subgraphs))
    await rig.bench.cycles(20)
    for engine in rig.engines:
        engine.pace = 1
    assert (await rig.result()).state == RunState.DONE
    *firsts, last = rig.timed
    assert last["began"] == max(subgraph["ended"] for subgraph in firsts) + 9


@pytest.mark.block
def test_control():
    run_on_control(__name__)


@pytest.mark.parametrize(("address", "length"), [(8, 16), (16, 20), (0, 1 << 32), (-16, 16)])
def test_the_driver_refuses_a_run_that_the_registers_cannot_name(address, length):
    with pytest.raises(ValueError):
        control.prepare(address, length)
