"""Compiled programs on the RTL. One cluster runs them all, and is never reset."""

import itertools
import subprocess
import sys

import pytest

from hccl_compiler import Kind, compile_program
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import FLAG_BYTES, DType, ReduceOp
from sim.native.session import RtlOptions, RtlSession
from sim.reference.scoreboard import count_wrong, seeded_inputs
from tests.compiler.support import KIND_AND_ALGORITHM, collective, examples

RANKS = 3


@pytest.fixture(scope="module")
def session():
    with RtlSession(SLICE, RANKS, options=RtlOptions(memory_jitter=40)) as session:
        yield session


def run(session, stream, **options):
    cluster = session.cluster
    result = session.run(compile_program(stream, cluster.system, ranks=cluster.ranks, **options))
    assert result.wrong == 0
    assert result.retransmits == 0


@pytest.mark.parametrize(("kind", "algorithm"), KIND_AND_ALGORITHM)
def test_every_collective_and_algorithm_in_and_out_of_place(session, kind, algorithm):
    stream = [
        collective(kind, RANKS, 2503, root=1, dtype=DType.BF16),
        collective(kind, (2, 0, 1), 1031, op=ReduceOp.MAX, in_place=True, seed=1),
    ]
    run(session, stream, algorithm=algorithm, chunk_bytes=4096)


def test_every_ordered_pair_of_collectives(session):
    kinds = list(Kind)
    tour = []  # a de Bruijn sequence, in which each pair are neighbours once
    for index, first in enumerate(kinds):
        tour += [first, *(kind for later in kinds[index + 1 :] for kind in (first, later))]
    tour.append(tour[0])
    assert set(itertools.pairwise(tour)) == set(itertools.product(kinds, kinds))
    run(session, [collective(kind, RANKS, 9, root=i % RANKS) for i, kind in enumerate(tour)])


@pytest.mark.parametrize(
    "splits",
    [
        ((5, 7, 9), (0, 0, 0), (1, 2000, 3)),
        ((5, 0, 9), (4, 0, 2000), (1, 0, 3)),
        ((0, 0, 0), (0, 0, 0), (0, 0, 0)),
    ],
    ids=["empty row", "empty column", "all zeros"],
)
def test_all_to_all_v_with_nothing_to_send(session, splits):
    run(session, collective(Kind.ALL_TO_ALL_V, RANKS, splits=splits))


def test_a_subgroup_and_then_everyone(session):
    pair, everyone = collective(Kind.ALL_REDUCE, (2, 0), 3000), collective(Kind.ALL_GATHER, 3, 500)
    run(session, [pair, everyone])
    run(session, pair)
    run(session, everyone)


def test_hierarchical_collectives_on_uneven_racks():
    network = {"scale_up_nics": 0, "scale_out_nics": 1, "scale_out_latency_ns": 300, "rack_size": 3}
    system = override_system(SLICE, {"network": network})
    with RtlSession(system, 5) as session:
        run(session, [collective(kind, 5, 101, root=4) for kind in Kind], algorithm="hierarchical")


def test_one_element_on_many_ranks():
    with RtlSession(SLICE, 13) as session:
        for algorithm in ("auto", "halving_doubling"):
            run(session, collective(Kind.ALL_REDUCE, 13, 1), algorithm=algorithm)


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_GATHER])
def test_a_late_rank_causes_no_back_off_and_keeps_its_output(session, kind):
    program = compile_program(collective(kind, RANKS, 40_000), SLICE)
    cluster, driver, inputs = session.cluster, session.driver, seeded_inputs(program, 5)
    [operation] = program.operations
    stale = b"\xee" * 4 * operation.collective.output_count(2)

    async def scenario():
        await driver.load(program)
        driver.write_inputs(inputs)
        cluster.store(2, operation.outputs[2], stale)
        await driver.start([0, 1])
        await cluster.idle(15_000)
        assert cluster.load(2, operation.outputs[2], len(stale)).tobytes() == stale
        await driver.start([2])
        await driver.wait()
        return await driver.read_counters()

    counters = cluster.run(scenario())
    assert count_wrong(program, inputs, driver.read_outputs()) == 0
    assert sum(block["retransmits"] for block in counters.values()) == 0


def test_a_triggered_collective_waits_for_its_word_and_then_signals(session):
    program = compile_program(collective(Kind.ALL_REDUCE, RANKS, 100), SLICE, triggered=True)
    cluster, driver, inputs = session.cluster, session.driver, seeded_inputs(program, 6)
    [operation] = program.operations

    def signals():
        return [bool(cluster.load(r, operation.signal, FLAG_BYTES).any()) for r in range(RANKS)]

    async def scenario():
        await driver.load(program)
        await driver.start(range(RANKS))
        await cluster.idle(10_000)
        assert signals() == [False] * RANKS
        driver.write_inputs(inputs)
        await driver.wait()

    cluster.run(scenario())
    assert signals() == [True] * RANKS
    assert count_wrong(program, inputs, driver.read_outputs()) == 0


def test_the_manuals_hand_written_program_runs_under_cocotb(tmp_path):
    (tmp_path / "my_test.py").write_text(examples("algorithms.md")[1])
    done = subprocess.run(
        [sys.executable, "my_test.py"], cwd=tmp_path, capture_output=True, text=True, timeout=1800
    )
    assert "TESTS=1 PASS=1" in done.stdout, done.stdout + done.stderr
