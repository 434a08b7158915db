import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hccl_compiler import Kind, ProgramBuilder
from hccl_compiler.algorithms import algorithms_for
from hccl_compiler.show import traffic
from hccl_compiler.system import MTIA300, SLICE
from rtl.spec.wqe import SENDING_OPCODES, Flow, Mode
from sim.model.engine import run_model, simulate
from tests.model.support import LINK_BYTES_A_CYCLE, MIB, program_of

ONLY_SCALE_OUT = {"network.scale_up_nics": 0, "network.rack_size": 1}
examples = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@st.composite
def programs(draw):
    kind = draw(st.sampled_from([kind for kind in Kind if kind is not Kind.ALL_TO_ALL_V]))
    system = draw(st.sampled_from([SLICE, MTIA300]))
    changes = {"network.switch_buffer_bytes": draw(st.sampled_from([200_000, 1_000_000]))}
    if system is MTIA300:
        changes["network.rack_size"] = draw(st.sampled_from([2, 3, 16]))
    ranks, size = draw(st.integers(2, 9)), draw(st.integers(0, 1024)) << draw(st.integers(2, 16))
    algorithm = draw(st.sampled_from(algorithms_for(kind)))
    return program_of(kind, ranks, size, system, changes, algorithm=algorithm)


def sends_of(program):
    """The index, rank, peer, NIC and payload of every WQE that sends, with its launch flag."""
    peers = {(rank, nic, qp): peer for rank, peer, nic, qp, _ in program.connections.tolist()}
    ranks = np.repeat(program.subgraphs["rank"], program.subgraphs["count"]).tolist()
    rows = program.wqes[["opcode", "nic", "qp", "length", "mode"]].tolist()
    for index, (rank, (opcode, nic, qp, length, mode)) in enumerate(zip(ranks, rows, strict=True)):
        if opcode in SENDING_OPCODES:
            yield index, rank, peers[rank, nic, qp], nic, length + 4 * (mode & Mode.SIGNAL.value)


@examples
@given(programs(), st.sampled_from([1, 8]))
def test_bytes_are_conserved(program, train):
    run = simulate(program, train_packets=train)
    sent, received = np.zeros((2, *run.sent_bytes.shape), int)
    for _, rank, peer, nic, length in sends_of(program):
        sent[rank, nic] += length
        received[peer, nic] += length
    assert np.array_equal(run.sent_bytes, sent)
    assert np.array_equal(run.received_bytes, received)
    assert tuple(sent.sum(axis=0)) == traffic(program).by_nic
    assert np.array_equal(*run.wire_bytes.sum(axis=1))


@examples
@given(programs(), st.sampled_from([1, 8]))
def test_no_link_exceeds_its_rate(program, train):
    """Over the run, and from the first issue on a link to each completion."""
    run = simulate(program, trace=True, train_packets=train)
    assert run.wire_bytes.max() <= LINK_BYTES_A_CYCLE * run.result.cycles
    issued, completed = run.result.timeline
    links = {}
    for index, rank, peer, nic, length in sends_of(program):
        wire = length + 82 * max(1, -(-length // 4096))
        for link in (("from", rank, nic), ("to", peer, nic)):
            links.setdefault(link, []).append((completed[index], issued[index], wire))
    for messages in links.values():
        ends, starts, wire = np.array(sorted(messages)).T
        assert (np.cumsum(wire) <= LINK_BYTES_A_CYCLE * (ends - starts.min())).all()


@examples
@given(programs())
def test_every_wqe_runs_and_none_issues_early(program):
    result = run_model(program, trace=True)
    issued, completed = result.timeline
    assert ((issued > 0) & (issued <= completed) & (completed < result.cycles)).all()
    back = program.wqes["wqe_sync"].astype(int)
    held = np.flatnonzero(back)
    assert (issued[held] >= completed[held - back[held]]).all()
    for first, count in program.subgraphs[["first", "count"]].tolist():
        assert (np.diff(issued[first : first + count]) > 0).all()
    assert max(result.utilisation.values()) <= 1


@pytest.mark.parametrize(
    ("kind", "system", "fixed", "field", "value"),
    [
        (Kind.ALL_REDUCE, SLICE, {}, "network.link_gbit_per_s", 800),
        (Kind.ALL_GATHER, MTIA300, {}, "network.link_gbit_per_s", 800),
        (Kind.ALL_TO_ALL, MTIA300, {"network.rack_size": 4}, "network.link_gbit_per_s", 800),
        (Kind.GATHER, SLICE, {}, "network.link_gbit_per_s", 400),
        (Kind.ALL_TO_ALL, MTIA300, ONLY_SCALE_OUT, "network.scale_out_nics", 2),
        (Kind.ALL_REDUCE, MTIA300, {}, "memory.hbm.gb_per_s", 1000),
        (Kind.REDUCE_SCATTER, SLICE, {}, "chip.nmc.width", 16),
    ],
)
def test_halving_the_bottleneck_about_doubles_the_time(kind, system, fixed, field, value):
    fast, slow = (
        run_model(program_of(kind, 8, 256 * MIB, system, {**fixed, field: each})).cycles
        for each in (value, value // 2)
    )
    assert slow / fast == pytest.approx(2, rel=0.07)


def test_halving_what_is_not_the_bottleneck_changes_little():
    fast, slow = (
        run_model(program_of(Kind.ALL_GATHER, 4, 64 * MIB, changes={"memory.hbm.gb_per_s": rate}))
        for rate in (5000, 2500)
    )
    assert slow.cycles == pytest.approx(fast.cycles, rel=0.01)
    assert fast.bottleneck == "scale-up links"


@pytest.mark.parametrize("senders", [1, 3, 7])
def test_an_incast_shares_one_port(senders):
    builder = ProgramBuilder(SLICE, senders + 1)
    data = builder.buffer("data", 16 * MIB)
    region = builder.region(data)
    for rank in range(1, senders + 1):
        end, _ = builder.connect(rank, 0)
        builder.subgraph(rank).write(end, data.address, data.address, data.bytes, region)
    result = run_model(builder.build(), trace=True)
    assert 96 < senders * data.bytes / result.time_us / 1e3 < 98.04
    assert result.timeline[1].min() > 0.9 * result.cycles


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_TO_ALL])
def test_long_trains_give_nearly_the_time_of_single_packets(kind):
    program = program_of(kind, 8, 512 * MIB, MTIA300, {"network.rack_size": 4})
    exact, quick = (simulate(program, train_packets=train) for train in (1, 16))
    assert quick.result.cycles == pytest.approx(exact.result.cycles, rel=0.02)
    assert quick.events < exact.events / 4


def test_a_window_of_one_is_as_slow_as_fences():
    def cycles(window, flow):
        builder = ProgramBuilder(SLICE, 1)
        flag = builder.buffer("flag", 4).address
        wqes = builder.subgraph(0, window=window)
        for _ in range(100):
            wqes.set(flag, 1, flow=flow)
        return run_model(builder.build()).cycles

    serial = [cycles(1, 0), cycles(256, Flow.FENCE), cycles(256, Flow.SYNC)]
    assert min(serial) > 100 * 285 > 3 * cycles(256, 0)
    assert max(serial) < 1.1 * min(serial)
