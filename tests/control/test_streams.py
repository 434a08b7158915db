"""The control block's streams, semaphores and tasks."""

import cocotb

from rtl.spec.control_registers import ControlRegisters, FaultReport, RunState, StreamState
from rtl.spec.layout import pack
from rtl.spec.packet import COUNTER_AT_ZERO, STREAM_SHIFT, EntryKind
from rtl.spec.work import Status
from sim.host import control
from sim.host.control import Fault, Stream
from tests.control.rig import (
    CONFIG,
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
    task,
    wait,
)


def random_streams(rig, packets):
    """Gives a run, and for each packet its stream, its place, what it awaits and what it holds."""
    rng = rig.bench.random
    runs, plan = [[] for _ in range(CONFIG.streams)], []
    for number in range(packets):
        stream = rng.randrange(CONFIG.streams)
        awaited = rng.sample(plan[-6:], min(len(plan), rng.randrange(3)))
        engines = [rng.randrange(CONFIG.engines) for _ in range(rng.choice([0, 1, 2, 9]))]
        argument = rng.getrandbits(64) if not engines or rng.random() < 0.3 else None
        entries = [descriptor(engine=engine, count=number) for engine in engines]
        if argument is not None:
            entries.insert(rng.randint(0, len(entries)), task(number, argument))
        waits = [wait(other["stream"], other["place"] + 1) for other in awaited]
        place = len(runs[stream])
        earlier = [other for other in plan if other["stream"] == stream][-1:]
        plan.append(
            {"number": number, "stream": stream, "place": place, "after": awaited + earlier}
            | {"engines": engines, "argument": argument}
        )
        runs[stream].append(waits + entries)
    starts = [
        rig.start_of(stream, b"".join(mixed_packet(*entries) for entries in runs[stream]))
        for stream in range(1, CONFIG.streams)
    ]
    first, *rest = runs[0] or [[]]
    run = mixed_packet(*starts, *first, spare=COUNTER)
    return run + b"".join(mixed_packet(*entries) for entries in rest), plan


def check_streams(rig, plan):
    for planned in plan:
        number, stream = planned["number"], planned["stream"]
        subgraphs = [subgraph for subgraph in rig.timed if subgraph["count"] == number]
        tasks = [task for task in rig.grid.taken if task["number"] == number]
        top = stream << STREAM_SHIFT
        assert [(s["engine"], s["packet"], s["number"]) for s in subgraphs] == [
            (engine, top | planned["place"], top | place)
            for place, engine in enumerate(planned["engines"])
        ]
        expected = [] if planned["argument"] is None else [(stream, planned["argument"])]
        assert [(task["stream"], task["argument"]) for task in tasks] == expected
        planned["ended"] = max(work["ended"] for work in subgraphs + tasks)
        began = min(work["began"] for work in subgraphs + tasks)
        assert all(other["ended"] < began for other in planned["after"])


async def run_random_streams(rig, packets):
    run, plan = random_streams(rig, packets)
    await rig.launch(run)
    await rig.bench.until(lambda: rig.interrupt.value)
    assert not rig.grid.held and not any(engine.held for engine in rig.engines)
    assert (await rig.result()).state == RunState.DONE
    check_streams(rig, plan)
    return plan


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
        (3, mixed_packet(wait(CONFIG.streams, 0)), None),
        (3, mixed_packet(entry(EntryKind.AWAIT, address=1)), None),
        (3, mixed_packet(entry(EntryKind.AWAIT, window=1)), None),
        (3, mixed_packet(entry(EntryKind.TASK, engine=1)), None),
        (3, mixed_packet(task(0), good, task(1)), None),
        (3, mixed_packet(wait(0, 0), good, task(0), descriptor(window=0)), 1),
        (3, header(2) + good, None),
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
    rig.engines[1].pace = 0
    await rig.launch(mixed_packet(rig.start_of(2, packet() * 3 + packet(descriptor(engine=1)))))
    await rig.bench.until(lambda: rig.started)
    place = {"has_subgraph": 1, "subgraph": 2 << STREAM_SHIFT | 5}
    rig.engines[1].fault.set(pack(FaultReport, status=Status.BAD_WQE, **place))
    assert (await rig.result()).fault == Fault(Status.BAD_WQE, 3, 5, engine=1, stream=2)
    await rig.abort_and_run_again()

    rig.grid.failing = [2]
    tasks = b"".join(mixed_packet(task(number)) for number in range(3))
    run = mixed_packet(rig.start_of(1, tasks), wait(1, 3), descriptor())
    assert (await rig.run(run)).fault == Fault(Status.TASK_FAILED, packet=2, stream=1)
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


def test_streams():
    run_on_control(__name__)
