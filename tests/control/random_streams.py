"""Random runs of several streams, and the order that they must keep."""

from rtl.spec.control_registers import RunState
from rtl.spec.packet import STREAM_SHIFT
from tests.control.rig import CONFIG, COUNTER, descriptor, mixed_packet, task, wait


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
