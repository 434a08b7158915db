"""The control block's streams, semaphores and tasks."""

import itertools

import cocotb
import pytest

from rtl.spec.control_registers import ControlRegisters, FaultReport, RunState, StreamState
from rtl.spec.layout import pack
from rtl.spec.packet import COUNTER_AT_ZERO, STREAM_SHIFT, EntryKind
from rtl.spec.work import Status
from sim.host import control
from sim.host.control import Fault, Stream
from tests.control.random_streams import random_streams, run_random_streams
from tests.control.rig import (
    CONFIG,
    COUNTER,
    RUN,
    STREAM_STRIDE,
    Rig,
    counted_packet,
    descriptor,
    entry,
    header,
    mixed_packet,
    packet,
    run_on_control,
    stream_of,
    task,
    wait,
)


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.5])
async def each_packet_follows_its_stream_and_what_it_awaits(dut, stall):
    """The later launches show that semaphores start from zero."""
    rig = await Rig(dut, stall).start()
    rig.engines[1].pace = 0.05
    for packets, rig.grid.room in [(100, 4), (20, 1), (12, 4)]:
        plan = await run_random_streams(rig, packets)
        counts = [sum(p["stream"] == stream for p in plan) for stream in range(CONFIG.streams)]
        counts[0] = max(counts[0], 1)
        assert await control.read_streams(rig.block) == [
            Stream(number, StreamState.ENDED, count) for number, count in enumerate(counts)
        ]


@cocotb.test
async def a_held_stream_holds_up_no_other_and_says_what_it_waits_for(dut):
    """Each of the held streams has more packets behind it than its reader has room for."""
    rig = await Rig(dut).start()
    rig.engines[0].room = rig.grid.room = 0
    rest = packet() * 300
    starts = [
        rig.start_of(1, mixed_packet(task(7), descriptor(engine=1)) + rest),
        rig.start_of(2, packet() + mixed_packet(wait(3, 71)) + rest),
        rig.start_of(3, packet(descriptor(engine=2)) * 70),
    ]
    await rig.launch(mixed_packet(*starts) + packet() + packet(descriptor()) + rest, watchdog=1000)
    assert (await rig.result()).fault == Fault(Status.TIMED_OUT, packet=2)
    assert len(rig.started) == 71
    rig.engines[0].room = rig.grid.room = 4  # nothing that happens now may change the registers
    await rig.bench.cycles(100)
    assert await control.read_streams(rig.block) == [
        Stream(0, StreamState.RUNNING, 2),
        Stream(1, StreamState.COMPUTING, 0),
        Stream(2, StreamState.AWAITING, 1, awaited=3, count=71),
        Stream(3, StreamState.ENDED, 70),
    ]
    await rig.abort_and_run_again()
    assert (await control.read_streams(rig.block))[1:] == [
        Stream(number, StreamState.NOT_STARTED, 0) for number in (1, 2, 3)
    ]


@cocotb.test
async def a_malformed_entry_is_a_fault_that_names_its_stream(dut):
    rig = await Rig(dut).start()
    good = descriptor()

    def start(**fields):
        return entry(EntryKind.START, **{"engine": 2, "address": RUN} | fields)

    for stream, bad, subgraph in [
        (0, mixed_packet(entry(4)), None),
        (0, mixed_packet(entry(0x81)), None),
        (0, mixed_packet(start(engine=0)), None),
        (0, mixed_packet(start(engine=CONFIG.streams + 2)), None),
        (0, mixed_packet(start(), start()), None),
        (0, mixed_packet(start(address=RUN + 8)), None),
        (0, mixed_packet(start(count=8)), None),
        (0, mixed_packet(spare=COUNTER), None),
        (3, mixed_packet(start()), None),
    ]:
        runs = {0: b"", 3: b""} | {stream: packet(good) * 2 + bad}
        result = await rig.run(mixed_packet(rig.start_of(3, runs[3])) + runs[0])
        place = 2 if stream else 3
        assert result.fault == Fault(Status.BAD_PACKET, place, subgraph, stream=stream)
        await rig.abort_and_run_again()

    for first in (counted_packet(), mixed_packet(spare=COUNTER)):
        result = await rig.run(mixed_packet(rig.start_of(1, first)))
        assert result.fault == Fault(Status.BAD_PACKET, packet=0, stream=1)
        await rig.abort_and_run_again()

    rig.memory.broken = [range(0x1000, 0x1001)]
    rig.memory.write(0xFE0, packet() + mixed_packet(good))
    result = await rig.run(mixed_packet(start(address=0xFE0, count=48)))
    assert result.fault == Fault(Status.MEMORY_ERROR, packet=1, stream=2)


@cocotb.test
@cocotb.parametrize(stream=range(CONFIG.streams))
async def every_stream_checks_its_own_entries(dut, stream):
    rig = await Rig(dut, latency=1).start()
    good = descriptor()

    async def fault_of(run):
        """The stream takes a packet of one entry first."""
        if stream:
            run = mixed_packet(wait(0, 0)) + run
            return await rig.refusal_of(mixed_packet(rig.start_of(stream, run)))
        return await rig.refusal_of(mixed_packet(rig.start_of(1, b"")) + run)

    for bad, subgraph in [
        (header(0, magic=0), None),
        (header(2) + good, None),
        (counted_packet(), None),
        (packet(good, descriptor(address=1)), 1),
        (packet(descriptor(window=CONFIG.engine_credits + 1)), 0),
        (packet(descriptor(engine=CONFIG.engines)), 0),
        (mixed_packet(entry(4)), None),
        (mixed_packet(entry(EntryKind.START)), None),
        (mixed_packet(wait(CONFIG.streams, 0)), None),
        (mixed_packet(entry(EntryKind.AWAIT, address=1)), None),
        (mixed_packet(entry(EntryKind.AWAIT, window=1)), None),
        (mixed_packet(entry(EntryKind.TASK, engine=1)), None),
        (mixed_packet(task(0), good, task(1)), None),
        (mixed_packet(wait(0, 0), good, task(0), descriptor(window=0)), 1),
    ]:
        expected = Fault(Status.BAD_PACKET, 1, subgraph, stream=stream)
        assert await fault_of(bad) == expected

    # The burst after the stream's first cannot be read.
    address = RUN + stream * STREAM_STRIDE
    readable = -address % 256 // 16
    rig.memory.broken = [range(address + 16 * readable, address + 16 * readable + 1)]
    for run, place, subgraph in [
        (packet() * 20, readable - 1, None),
        (packet(*[good] * 20), 1, readable - 3),
    ]:
        assert await fault_of(run) == Fault(Status.MEMORY_ERROR, place, subgraph, stream=stream)


@cocotb.test
async def all_streams_may_wait_for_one_engine_while_they_read_ahead(dut):
    rig = await Rig(dut).start()
    widest = [descriptor(engine=n, window=CONFIG.engine_credits) for n in range(CONFIG.engines)]
    run = packet(*widest) + packet() * 70
    starts = [rig.start_of(stream, run) for stream in range(1, CONFIG.streams)]
    for engine in rig.engines:
        engine.room = engine.pace = 0
    await rig.launch(mixed_packet(*starts) + run)
    await rig.bench.cycles(600)
    for engine in rig.engines:
        engine.room = CONFIG.streams
        await rig.bench.cycles(20)
        engine.held.sort(key=stream_of)
        assert [stream_of(subgraph) for subgraph in engine.held] == [0, 1, 2, 3]
    for engine in rig.engines:
        engine.pace = 1  # so each stream hears from all of them in one cycle
    assert (await rig.result()).state == RunState.DONE


@cocotb.test
async def only_a_mixed_packet_has_kinds_and_it_may_name_any_counter(dut):
    rig = await Rig(dut).start()
    assert (await rig.run(packet(descriptor(spare=EntryKind.TASK)))).state == RunState.DONE
    assert len(rig.started) == 1 and not rig.grid.taken
    rig.set_counter(5, 4)
    rig.memory.write(0, (9 | 8 << 32).to_bytes(8, "little"))
    for spare, number in [(COUNTER, 6), (COUNTER_AT_ZERO, 10), (0, 0)]:
        assert (await rig.run(mixed_packet(task(0), spare=spare))).state == RunState.DONE
        assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == number
    assert (await rig.run(mixed_packet(spare=COUNTER + 1))).fault == Fault(Status.BAD_PACKET, 0)


@cocotb.test
async def the_fault_of_an_engine_or_a_task_names_its_stream_and_packet(dut):
    rig = await Rig(dut).start()
    for number, stream in itertools.product(range(CONFIG.engines), (1, 2, 3)):
        engine, subgraph = rig.engines[number], rig.bench.random.getrandbits(STREAM_SHIFT)
        engine.pace, run = 0, packet() * 3 + packet(descriptor(engine=number))
        await rig.launch(mixed_packet(rig.start_of(stream, run)))
        await rig.bench.until(lambda: rig.started)
        place = {"has_subgraph": 1, "subgraph": stream << STREAM_SHIFT | subgraph}
        engine.fault.set(pack(FaultReport, status=Status.BAD_WQE, **place))
        expected = Fault(Status.BAD_WQE, 3, subgraph, engine=number, stream=stream)
        assert (await rig.result()).fault == expected
        await rig.abort_and_run_again()

    rig.grid.failing = [2]
    tasks = b"".join(mixed_packet(task(number)) for number in range(3))
    for stream in (1, 2, 3):
        run = mixed_packet(rig.start_of(stream, tasks), wait(stream, 3), descriptor())
        assert (await rig.run(run)).fault == Fault(Status.TASK_FAILED, packet=2, stream=stream)
        assert not rig.started
        await rig.abort_and_run_again()
    assert (await rig.run(tasks)).fault == Fault(Status.TASK_FAILED, packet=2)


@cocotb.test
async def a_report_of_no_task_is_ignored(dut):
    rig = await Rig(dut).start()
    rig.grid.room = 0
    await rig.launch(mixed_packet(task(0)), watchdog=100)
    rig.grid.reports = [(stream, failed) for failed in (0, 1) for stream in range(16)] * 10
    assert (await rig.result()).fault == Fault(Status.TIMED_OUT, packet=0)
    assert rig.grid.reports  # so they were not taken for progress


@cocotb.test
async def a_task_may_end_in_the_cycle_in_which_it_is_taken(dut):
    rig = await Rig(dut).start()
    rig.grid.room = rig.grid.pace = 0
    await rig.launch(mixed_packet(task(0)), watchdog=100)
    await rig.bench.until(lambda: dut.grid_tasks_valid.value)
    rig.grid.room, rig.grid.reports = 1, [(0, False)]
    assert (await rig.result()).state == RunState.DONE


@cocotb.test
async def the_grid_may_hold_a_task_of_every_stream_and_end_them_in_any_order(dut):
    rig = await Rig(dut).start()
    rig.grid.pace = 0
    tasks = [(rig.bench.random.getrandbits(32), n, 2**64 - 1 - n) for n in range(CONFIG.streams)]
    first, *others = (task(number, argument) for number, _, argument in tasks)
    starts = [rig.start_of(n, mixed_packet(each)) for n, each in enumerate(others, 1)]
    await rig.launch(mixed_packet(*starts, first))
    await rig.bench.until(lambda: len(rig.grid.held) == CONFIG.streams)
    assert {(t["number"], t["stream"], t["argument"]) for t in rig.grid.held} == set(tasks)
    states = [StreamState.COMPUTING] * CONFIG.streams
    for stream in (2, 0, 3, 1):
        assert not rig.interrupt.value
        rig.grid.reports, states[stream] = [(stream, False)], StreamState.ENDED
        assert [each.state for each in await control.read_streams(rig.block)] == states
    assert (await rig.result()).state == RunState.DONE


@cocotb.test
async def handing_out_and_ending_a_task_are_progress(dut):
    rig = await Rig(dut).start()
    rig.grid.room = rig.grid.pace = rig.engines[0].pace = 0
    await rig.launch(mixed_packet(descriptor(), task(0)), watchdog=100)
    await rig.bench.cycles(100)
    rig.grid.room = 1
    await rig.bench.cycles(90)
    rig.grid.pace = 1
    await rig.bench.cycles(90)
    assert not rig.interrupt.value
    await rig.bench.cycles(20)
    assert rig.interrupt.value


@cocotb.test
async def an_abort_cancels_tasks_and_waits_for_them(dut):
    rig = await Rig(dut).start()
    rig.grid.room, rig.grid.pace = 1, 0
    starts = [rig.start_of(stream, mixed_packet(task(stream)) * 2) for stream in (1, 2, 3)]
    await rig.launch(mixed_packet(*starts))
    await rig.bench.cycles(150)
    assert not dut.grid_cancel.value
    abort = cocotb.start_soon(rig.block.apply(control.abort()))
    await rig.bench.cycles(100)
    assert dut.grid_cancel.value and not abort.done()
    rig.grid.pace, rig.grid.failing = 0.05, [1, 2, 3]
    await abort
    assert len(rig.grid.taken) == 3 and not rig.grid.held and not dut.grid_cancel.value
    assert (await control.read_result(rig.block)).state == RunState.IDLE


@cocotb.test
async def an_abort_stops_all_streams_at_any_moment(dut):
    rig = await Rig(dut, stall=0.2, latency=8).start()
    for delay in range(10, 100, 5):
        await rig.launch(random_streams(rig, 16)[0])
        await rig.bench.cycles(delay)
        await rig.block.apply(control.abort())
        assert not rig.grid.held and not dut.grid_tasks_valid.value
        await run_random_streams(rig, 4)


@cocotb.test
async def a_stream_offers_at_most_one_more_subgraph_after_an_abort(dut):
    """The abort comes in each cycle of a packet that the stream repeats."""
    rig = await Rig(dut, latency=1).start()
    run = mixed_packet(wait(0, 0), descriptor()) * 8
    rig.engines[0].pace = 1
    for stream, delay in itertools.product(range(CONFIG.streams), range(30, 46)):
        await rig.launch(mixed_packet(rig.start_of(stream, run)) if stream else run)
        await rig.bench.cycles(delay)
        abort = cocotb.start_soon(rig.block.apply(control.abort()))
        await rig.bench.until(lambda: dut.engines0_abort.value)
        before = len(rig.started)
        await abort
        assert 0 < before < 8 and len(rig.started) <= before + 1
    await run_random_streams(rig, 8)


@cocotb.test
async def the_streams_and_the_counter_share_a_memory_that_is_slow_to_take_reads(dut):
    rig = await Rig(dut, latency=1).start()
    rig.port._ar.stall = 0.95
    rig.set_counter(9, 8)
    run = packet() * 70 + packet(descriptor())
    starts = [rig.start_of(stream, run) for stream in range(1, CONFIG.streams)]
    for _ in range(2):
        assert (await rig.run(mixed_packet(*starts, spare=COUNTER) + run)).state == RunState.DONE
        assert sorted(map(stream_of, rig.started)) == [0, 1, 2, 3]
        assert rig.shown_launch()["number"] == 10


@cocotb.test
async def speed_of_streams_and_tasks(dut):
    """The figures of docs/engine.md. Each runs from one transfer or pulse to another."""
    rig = await Rig(dut, latency=285).start()
    for engine in rig.engines:
        engine.pace = 0.02

    async def run(packets):
        cycles = (await rig.run(packets)).cycles
        return [ends[-1] - cycles, *(rig.timed + rig.grid.taken)]

    ends, was_high = [], False

    def note_interrupt():
        nonlocal was_high
        if rig.interrupt.value and not was_high:
            ends.append(rig.bench.cycle)
        was_high = bool(rig.interrupt.value)

    rig.bench.each_cycle(note_interrupt)
    one, figures = descriptor(), {}
    launch, first, second = await run(packet(one) * 2)
    figures["launch to stream 0"] = first["began"] - launch
    figures["packet to packet"] = second["began"] - first["ended"]
    launch, first, second = await run(
        mixed_packet(rig.start_of(1, packet(one)), wait(1, 1), one, spare=COUNTER)
    )
    figures["launch to stream 1"] = first["began"] - launch
    figures["stream 1 to stream 0"] = second["began"] - first["ended"]
    side = rig.start_of(1, mixed_packet(wait(0, 2), one))
    _, _, first, second = await run(
        mixed_packet(side, rig.start_of(2, packet(one)), wait(2, 1)) + packet(one)
    )
    figures["stream 0 to stream 1"] = second["began"] - first["ended"]
    _, first, second, computed = await run(packet(one) + mixed_packet(task(0)) + packet(one))
    figures["packet to task"] = computed["began"] - first["ended"]
    figures["task to packet"] = second["began"] - computed["ended"]
    figures["packet to interrupt"] = ends[-1] - second["ended"]
    _, first, second = await run(mixed_packet(task(0)) * 2)
    figures["task to task"] = second["began"] - first["ended"]
    figures["task to interrupt"] = ends[-1] - second["ended"]
    assert figures == {
        "launch to stream 0": 299,
        "launch to stream 1": 598,
        "packet to packet": 9,
        "stream 1 to stream 0": 7,
        "stream 0 to stream 1": 8,
        "packet to task": 11,
        "task to packet": 9,
        "task to task": 11,
        "packet to interrupt": 4,
        "task to interrupt": 4,
    }


@pytest.mark.block
def test_streams():
    run_on_control(__name__)
