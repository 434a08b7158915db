"""One compiled AllToAllv serves any counts, launch after launch."""


import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    Program,
    compile_program,
    load_system,
    override_system,
)
from hccl_compiler._binding import sample_splits
from hccl_compiler.passes._dynamic_parts import cut_slots
from sim.reference.dtypes import NUMPY_DTYPE
from sim.reference.engine import run_launches

SLICE, FPGA, MTIA300 = map(load_system, ("slice", "fpga", "mtia300"))
# Slow links make every part of a slot small.
SLOW = override_system(MTIA300, {"network.link_gbit_per_s": 8})
RACKS = override_system(SLOW, {"network.rack_size": 3})
FLAT = override_system(SLOW, {"network.scale_up_nics": 0})
FEW_ENGINES = override_system(SLOW, {"chip.engines": 3})

CASES = {
    "one member": (MTIA300, (2,), 100_003, "bf16"),
    "no room": (MTIA300, range(3), 0, "fp32"),
    "one element": (SLICE, range(2), 1, "fp8_e4m3"),
    "slice": (SLICE, (4, 0, 3), 50_001, "bf16"),
    "fpga": (FPGA, range(4), 3001, "int32"),
    "every part": (SLOW, (5, 1, 2, 0), 700_001, "uint8"),
    "more members than engines": (FEW_ENGINES, range(7), 40_001, "fp16"),
    "racks": (RACKS, (6, 0, 3, 1, 4, 2), 30_011, "uint8"),
    "only scale-out NICs": (FLAT, range(3), 30_011, "uint8"),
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
