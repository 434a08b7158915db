"""Programs that are launched again and again, with ranks that start late."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, HcclError, Kind, ProgramBuilder, compile_program, verify
from hccl_compiler.system import SLICE
from rtl.spec.registers import CONTROL_BASE, relocate
from rtl.spec.work import Status
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, Flow, Mode, Opcode
from sim import DeviceFault, Impairments, RtlOptions, RtlSession, run_program
from sim.host import control, setup
from sim.inputs._launches import Launches
from sim.reference._ledger import HELD_LAUNCHES, Ledger
from sim.reference.engine import run_reference
from sim.reference.scoreboard import seeded_inputs

RANKS = 3
COUNT = 250


def ring(*, dawdle=0, triggered=False):
    """A hand-written SendRecv. Rank 1 copies `dawdle` bytes before it looks at what has landed."""
    builder, size = ProgramBuilder(SLICE, RANKS), 4 * COUNT
    source, target = (builder.buffer(name, size).address for name in ("input", "output"))
    landing, idle = builder.buffer("landing", 2048), builder.buffer("idle", 2 * dawdle + 64)
    flags, counter = builder.launch_flags("flags", 2), builder.launch_counter()
    words = builder.buffer("words", 8, initial=b"").address
    trigger, signal = (words, words + 4) if triggered else (None, None)
    regions = builder.region(landing), builder.region(flags)
    pairs = [builder.connect(rank, (rank + 1) % RANKS) for rank in range(RANKS)]
    for rank in range(RANKS):
        wqes = builder.subgraph(rank)
        if triggered:
            wqes.wait(trigger, 1)
        for end, length, flag in ((pairs[rank][0], size, 0), (pairs[rank - 1][1], 0, 1)):
            flag = flags.address + flag * LAUNCH_FLAG_BYTES
            alternates = {"mode": Mode.ALTERNATE_TARGET, "alternate": 1024}
            wqes.write_and_signal(
                end, source, landing.address, length, regions[0], flag, regions[1], **alternates
            )
        wqes.wait_for_signals(flags.address, 2)
        if dawdle and rank == 1:
            wqes.copy(idle.address, idle.address + dawdle, dawdle, flow=Flow.FENCE)
        wqes.copy(target, landing.address, size, mode=Mode.ALTERNATE_SOURCE, alternate=1024)
        wqes.signal(counter)
        if triggered:
            wqes.set(signal, 1, flow=Flow.SYNC)
    collective = Collective(kind=Kind.SEND_RECV, group=range(RANKS), count=COUNT)
    builder.operation(collective, source, target, trigger=trigger, signal=signal)
    return builder.build()


def of_size(kind, size=1024, **fields):
    return Collective.of_size(kind, RANKS, size, **fields)


@pytest.fixture(scope="module")
def shared():
    with RtlSession(SLICE, RANKS) as session:
        yield session


@pytest.fixture
def session(shared):
    shared.cluster.impair(Impairments())
    return shared


@pytest.fixture
def impatient():
    with RtlSession(SLICE, RANKS, options=RtlOptions(patience_cycles=4000)) as session:
        yield session


@pytest.mark.parametrize("kind", Kind)
def test_every_collective_is_right_for_100_launches_with_skew_and_loss(kind):
    result = run_program(
        compile_program(of_size(kind), SLICE),
        seed=list(Kind).index(kind),
        repeat=100,
        skew_us=2,
        options=RtlOptions(impairments=Impairments(loss=0.01)),
    )
    assert (result.wrong, len(result.launch_cycles)) == (0, 100)
    assert result.retransmits > 0


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_TO_ALL, Kind.BROADCAST])
@pytest.mark.parametrize("in_place", [False, True])
def test_many_chunks_are_right_in_place_or_not(session, kind, in_place):
    collective = of_size(kind, 96 << 10, dtype="bf16", in_place=in_place)
    program = compile_program(collective, SLICE, chunk_bytes=1024)
    assert session.run(program, repeat=4, skew_us=3).wrong == 0


@pytest.mark.parametrize("triggered", [False, True])
def test_a_list_of_collectives_on_different_groups_is_right(session, triggered):
    collectives = [
        Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=300),
        Collective(kind=Kind.BROADCAST, group=(1, 2), count=300),
        Collective(kind=Kind.ALL_GATHER, group=(2, 1), count=100),
    ]
    program = compile_program(collectives, SLICE, triggered=triggered)
    assert session.run(program, repeat=4, skew_us=3).wrong == 0


def test_a_skew_that_outlasts_patience_and_watchdog_is_no_fault(impatient):
    program = ring()
    result = impatient.run(program, repeat=3, skew_us=30)
    assert result.wrong == 0
    assert max(result.launch_cycles) > 2 * setup.watchdog_cycles(program, 4000)


def test_a_watchdog_that_would_be_too_short_for_the_skew_is_turned_off():
    assert setup.watchdog_cycles(ring(), 4000, launches=3, skew_cycles=2**31) == 0


def test_a_program_that_does_not_alternate_is_caught(session):
    program = ring(dawdle=1 << 20)
    verify(program)
    wqes = program.wqes.copy()
    wqes["mode"] &= Mode.SIGNAL.value
    broken = replace(program, wqes=wqes)
    assert session.run(program, repeat=3).wrong == session.run(broken).wrong == 0
    assert session.run(broken, repeat=3).wrong > COUNT
    assert run_program(broken, engine="reference", repeat=50, skew_us=1).wrong > 0


@pytest.mark.parametrize("triggered", [False, True])
def test_between_launches_the_host_writes_only_inputs_and_triggers(session, monkeypatch, triggered):
    program, cluster = ring(triggered=triggered), session.cluster
    [operation], [(launch, _)] = program.operations, relocate(CONTROL_BASE, control.launch())
    [(acknowledge, _)] = relocate(CONTROL_BASE, control.acknowledge())
    written, inputs, call = [[] for _ in range(RANKS)], set(), cluster._call

    def spy(name, *arguments):
        if (name == "copy" and not arguments[-1]) or (name == "access" and arguments[-1]):
            rank, address = arguments[:2]
            written[rank].append((name, address))
            if (name, address) == ("access", launch):
                inputs.add(cluster.load(rank, operation.inputs[rank], 4 * COUNT).tobytes())
        call(name, *arguments)

    monkeypatch.setattr(cluster, "_call", spy)
    assert session.run(program, repeat=3, skew_us=1).wrong == 0
    words = [operation.inputs[0]]
    if triggered:
        words = [operation.trigger, operation.signal, *words, operation.trigger]
    between = [("access", acknowledge), *(("copy", word) for word in words), ("access", launch)]
    for writes in written:
        assert writes[writes.index(("access", launch)) + 1 :] == 2 * between + between[:1]
    assert len(inputs) == 3 * RANKS


def test_the_driver_keeps_the_count_of_launches_until_the_next_load(session):
    program, cluster, driver = ring(), session.cluster, session.driver

    def counter():
        return cluster.load(2, program.launch_counter, LAUNCH_FLAG_BYTES).view("<u4").tolist()

    cluster.run(driver.load(program))
    for seed in range(3):
        driver.write_inputs(seeded_inputs(program, seed))
        cluster.run(driver.launch())
    assert counter() == [3, 2]
    cluster.run(driver.load(program))
    assert counter() == [0, 0]


def test_a_rank_starts_again_within_a_few_cycles_and_warm_up_is_not_timed():
    single, result = run_program(ring()), run_program(ring(), repeat=3, warmup=2, trace=True)
    assert len(result.launch_cycles) == 3
    assert all(0 < cycles - single.cycles < 50 for cycles in result.launch_cycles)
    assert result.time_us == pytest.approx(np.mean(result.launch_times_us))
    assert result.counters["nic.tx_packets"] == 5 * single.counters["nic.tx_packets"]
    assert result.utilisation == pytest.approx(single.utilisation, rel=0.1)
    issued, completed = result.timeline
    assert 0 < issued.min() < completed.max() < single.cycles


def test_the_rtl_and_the_model_draw_the_same_delays_whatever_the_threads():
    def cycles(engine, seed=3, **options):
        options = RtlOptions(**options)
        found = run_program(ring(), engine=engine, seed=seed, repeat=4, skew_us=8, options=options)
        return found.launch_cycles

    on_rtl = cycles("rtl", threads=1)
    assert on_rtl == cycles("rtl", threads=2)
    assert on_rtl == pytest.approx(cycles("model"), abs=600)
    assert on_rtl != pytest.approx(cycles("model", seed=4), abs=600)


def test_a_stuck_launch_names_the_flags_that_are_missing(impatient, monkeypatch):
    program, driver = ring(), impatient.driver
    start = driver._start_rank

    async def all_but_one(rank, inputs):
        if (rank, driver._chips.launches[rank]) != (0, 1):
            await start(rank, inputs)

    monkeypatch.setattr(driver, "_start_rank", all_but_one)
    with pytest.raises(DeviceFault, match="stopped making progress") as caught:
        impatient.run(program, repeat=3)
    first, second = str(caught.value).splitlines()[1:]
    assert first.startswith("  rank 1 in launch 2") and first.endswith("; missing: 0]")
    assert "until launch 2 raises the 2 launch flags" in second and second.endswith("missing: 1]")
    monkeypatch.undo()
    assert impatient.run(program, repeat=2).wrong == 0


def test_a_fault_ends_the_launches_and_leaves_the_chips_usable(session):
    program = ring()
    wqes = program.wqes.copy()
    last_copy = np.flatnonzero(wqes["opcode"] == Opcode.REDUCE)[-1]
    wqes["mode"][last_copy] |= Mode.SIGNAL.value
    with pytest.raises(DeviceFault) as caught:
        session.run(replace(program, wqes=wqes), repeat=3, skew_us=1)
    assert caught.value.faults[2].status is Status.BAD_WQE
    assert session.run(program, repeat=2).wrong == 0


@pytest.mark.parametrize("engine", ["rtl", "reference", "model"])
def test_a_program_with_no_counter_may_start_late_but_only_once(engine):
    builder = ProgramBuilder(SLICE, RANKS)
    builder.subgraph(0).nop()
    with pytest.raises(HcclError, match=r"no launch counter.*compile it again"):
        run_program(builder.build(), engine=engine, warmup=1)
    result = run_program(builder.build(), engine=engine, skew_us=2)
    latest = Launches(skew_us=2).delays(builder.build(), 1).max()
    assert result.wrong == 0 if engine == "reference" else latest < result.cycles < latest + 1000


@pytest.mark.parametrize("engine", ["rtl", "reference"])
def test_memory_does_not_grow_with_the_launches(engine):
    program = compile_program(of_size(Kind.ALL_GATHER, 48 << 10), SLICE)

    def peak(repeat):
        tracemalloc.start()
        assert run_program(program, engine=engine, repeat=repeat).wrong == 0
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # fills the caches
    assert peak(12) < peak(4) + 2 * RANKS * (48 << 10)


def test_ranks_that_drift_far_apart_are_all_checked_in_bounded_memory():
    program, launches = ring(), 3 * HELD_LAUNCHES
    ledger = Ledger(program, lambda n: seeded_inputs(program, n), launches + 1, check=True)
    for rank in range(RANKS):
        for launch in range(launches):
            output = run_reference(program, seeded_inputs(program, launch))[0][rank].copy()
            output[launch] += 1
            ledger.add(launch, {(0, rank): output})
            assert len(ledger._held) <= HELD_LAUNCHES
    assert (ledger.wrong, ledger._held) == (RANKS * launches, {})
