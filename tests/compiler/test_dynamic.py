"""One compiled AllToAllv serves any counts, launch after launch."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    Graph,
    HcclError,
    Opcode,
    Program,
    bind,
    compile_graph,
    compile_program,
    listing,
    load_system,
    override_system,
    traffic,
    verify,
)
from hccl_compiler._binding import sample_splits
from hccl_compiler.passes._dynamic_parts import Way, cut_slots
from sim.model.engine import simulate
from sim.reference.dtypes import NUMPY_DTYPE
from sim.reference.engine import ProgramFaultError, run_launches, run_reference

SLICE, FPGA, MTIA300 = map(load_system, ("slice", "fpga", "mtia300"))
# Slow links make every part of a slot small.
SLOW = override_system(MTIA300, {"network.link_gbit_per_s": 16})
RACKS = override_system(SLOW, {"network.rack_size": 3})
FLAT = override_system(SLOW, {"network.scale_up_nics": 0})
FEW_ENGINES = override_system(SLOW, {"chip.engines": 2})

CASES = {
    "one member": (MTIA300, (2,), 100_003, "bf16"),
    "no room": (MTIA300, range(3), 0, "fp32"),
    "one element": (SLICE, range(2), 1, "fp8_e4m3"),
    "slice": (SLICE, (4, 0, 3), 50_001, "bf16"),
    "fpga": (FPGA, range(4), 3001, "int32"),
    "every part": (SLOW, (3, 1, 0), 200_001, "uint8"),
    "more members than engines": (FEW_ENGINES, range(5), 10_001, "fp16"),
    "racks": (RACKS, (6, 0, 3, 1, 4), 12_011, "uint8"),
    "only scale-out NICs": (FLAT, range(3), 12_011, "uint8"),
}


def compiled(system, group, capacity, dtype="uint8") -> Program:
    collective = Collective(kind="all_to_all_v", group=group, capacity=capacity, dtype=dtype)
    return compile_program(collective, system)


def inputs_for(program: Program, splits, seed: int = 0):
    """The tensors "input" and "counts"."""
    collective = program.operations[0].collective
    size = collective.input_count(0) * collective.element_bytes
    random, dtype = np.random.default_rng(seed), NUMPY_DTYPE[collective.dtype]
    members = [collective.group.index(rank) for rank in program.tensors[0].ranks]
    data = [np.frombuffer(random.bytes(size), dtype) for _ in members]
    return [data, [np.array(splits[member], np.int32) for member in members]]


def assert_exchanged(program: Program, outputs) -> None:
    collective = program.operations[0].collective
    rows = [program.tensors[0].ranks.index(rank) for rank in collective.group]
    sent, counts, arrived, received = (np.array(each)[rows] for each in outputs)
    assert np.array_equal(received, counts.T)
    shape = collective.members, collective.members, collective.capacity * collective.element_bytes
    is_filled = np.arange(shape[2]) < counts[:, :, None] * collective.element_bytes
    expected = np.where(is_filled, sent.view(np.uint8).reshape(shape), 0).transpose(1, 0, 2)
    assert np.array_equal(arrived.view(np.uint8).reshape(shape), expected)


def around_the_cuts(program: Program, seed: int):
    collective = program.operations[0].collective
    slot, members = collective.capacity * collective.element_bytes, collective.members
    parts = cut_slots(program.system, np.array(collective.group), slot, room=1 << 30)
    cuts = np.array([0, slot, *(part.start for part in parts)]) // collective.element_bytes
    near = np.clip(cuts[:, None] + [-1, 0, 1], 0, collective.capacity)
    return np.random.default_rng(seed).choice(near.ravel(), (members, members))


@pytest.mark.parametrize("case", CASES)
def test_each_launch_has_other_counts(case):
    program = compiled(*CASES[case])
    empty, full, uniform, mixed = (each[0] for each in sample_splits(program, 1))
    launches = [full, empty, uniform, around_the_cuts(program, 1), mixed]
    inputs = [inputs_for(program, splits, seed) for seed, splits in enumerate(launches)]
    outputs = list(run_launches(program, inputs, seed=1))
    assert len(outputs) == len(launches)
    for each in outputs:
        assert_exchanged(program, each)


@pytest.mark.parametrize("case", CASES)
def test_the_verifier_proves_it(case):
    program = compiled(*CASES[case])
    verify(program, splits=around_the_cuts(program, 2))


def test_one_case_has_every_way():
    system, group, capacity, _ = CASES["every part"]
    parts = cut_slots(system, np.array(group), capacity, room=1 << 30)
    assert {part.way for part in parts} == set(Way)
    assert len(parts[-1].nics) == system.network.nics


def test_more_peers_than_one_wait_takes():
    program = compiled(override_system(SLICE, {"chip.nic.qps": 256}), range(130), 1)
    assert program.wqes["count"][program.wqes["opcode"] == Opcode.WAIT].max() <= 128
    splits = np.random.default_rng(1).integers(0, 2, (130, 130))
    assert simulate(program, splits=splits).result.cycles


@pytest.mark.parametrize("case", ["no room", "one element", "slice", "every part"])
@pytest.mark.parametrize(("receiver", "excess"), [(0, 1), (1, 1), (1, 2**31)])
def test_a_count_over_capacity_faults_on_the_sender(case, receiver, excess):
    program = compiled(*CASES[case])
    collective = program.operations[0].collective
    splits = np.zeros((collective.members,) * 2, np.uint32)
    splits[0, receiver] = collective.capacity + excess
    with pytest.raises(ProgramFaultError, match=f"(?i)rank {collective.group[0]}.*capacity"):
        run_reference(program, inputs_for(program, splits.view(np.int32)), seed=1)


def test_only_real_bytes_cross_the_wire():
    program, pairs = compiled(MTIA300, range(4), 1 << 22), 12
    splits = sample_splits(program, 1)[2][0]
    payload = splits.sum() - splits.trace()
    assert payload < sum(traffic(program, splits).by_nic) < payload + 200 * pairs
    always, full = traffic(program), traffic(program, np.full((4, 4), 1 << 22))
    assert always == replace(traffic(bind(program, 0 * splits)), dynamic=always.dynamic)
    assert sum(always.by_nic) + always.dynamic == sum(full.by_nic)


@pytest.fixture(scope="module")
def rack() -> Program:
    return compiled(MTIA300, range(16), 1 << 20)


@pytest.mark.parametrize("case", ["one message", "even", "hot sender", "Zipf"])
def test_it_takes_little_longer_than_a_static_one(rack, case):
    splits = np.zeros((16, 16), int)
    if case == "one message":
        splits[2, 1] = 16
    elif case == "even":
        splits[:] = 1 << 17
    elif case == "hot sender":
        splits[3] = 1 << 20
    else:
        splits[:] = [np.roll((1 << 17) // np.arange(1, 17), 5 * row) for row in range(16)]
    static = Collective(kind="all_to_all_v", group=range(16), splits=splits, dtype="uint8")
    cycles = simulate(compile_program(static, MTIA300, algorithm="direct")).result.cycles
    assert simulate(rack, splits=splits).result.cycles <= 1.1 * cycles + MTIA300.cycles(1000)


@pytest.mark.parametrize(
    ("system", "ranks", "message"),
    [
        (FPGA, 18, "needs at least 17 QPs on one NIC, and a NIC of fpga has 16"),
        (override_system(SLICE, {"network.rack_size": 2}), 3, "has no scale-out NIC"),
        (override_system(SLICE, {"chip.nic.qps": 4096}), 3000, "WQEs, and the limit is"),
    ],
)
def test_refusals(system, ranks, message):
    with pytest.raises(HcclError, match=message):
        compiled(system, range(ranks), 100_000)


def test_the_listing_shows_streams_tasks_tensors_and_sized_wqes():
    graph = Graph(SLICE, 2)
    slots, counts = graph.input("x", 2000, "bf16"), graph.tensor("c", 2, "int32")
    graph.compute("route", reads=[slots], writes=[counts], time_us=1, stream="compute")
    graph.dynamic_all_to_all_v(slots, counts, name="y", counts_name="r", stream="comm")
    text = listing(compile_graph(graph))
    for expected in (
        "y: all_to_all_v by direct, ranks 0 to 1, room for 1,000 x bf16 a pair\n",
        "route: 1,900 cycles, reads x, writes c\n",
        "y: 2,000 x bf16, ranks 0 to 1, slots filled by r\n",
        "the counts add from 0 to 4,000\n",
        "rank 0, packet 0: stream 0 (compute)\n        TASK      0 (route)\n",
        "AWAIT     packet 0, until the semaphore of stream 0 (compute) is 1\n\nrank 0",
        "sized, NIC 0 QP 0 (c+4 x bf16, bytes 0 to 2,000, capped)\n",
    ):
        assert expected in text
