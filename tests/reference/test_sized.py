"""WQEs whose lengths come from a count in memory."""

import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from rtl.spec.wqe import ELEMENT_BYTES, GRANULE_BYTES, DType, Mode, Opcode, ReduceOp, sized_part
from sim.reference.engine import ProgramFaultError, run_on_memories
from sim.reference.memory import POISON, RankMemory

ROOM = 10 * GRANULE_BYTES


class Bench:
    """Two ranks, with zeros in `data` and poison in `out`."""

    def __init__(self):
        self.builder = builder = ProgramBuilder(SLICE, 2)
        builder.launch_counter()
        out, flag = builder.buffer("out", ROOM), builder.buffer("flag", 8, initial=b"")
        self.out, self.flag = out.address, flag.address
        self.regions = builder.region(out), builder.region(flag)
        self.data = builder.buffer("data", ROOM, initial=b"").address
        self.count = builder.buffer("count", 4).address
        self.link, _ = builder.connect(0, 1)
        self.wqes = builder.subgraph(0)

    def run(self, count, seed=None):
        program = self.builder.build()
        memories = [RankMemory(program) for _ in range(2)]
        memories[0].write(self.count, np.array([count], "<u4"))
        run_on_memories(program, memories, seed=seed)
        return memories

    def moved(self, memory):
        return np.flatnonzero(memory.read(self.out, ROOM) != POISON).tolist()

    def raised(self, memory):
        return memory.read(self.flag, 8).any()


def test_each_kind_acts_on_the_part_that_the_specification_gives():
    random, empty = np.random.default_rng(1), 0
    for case in range(150):
        b, dtype = Bench(), DType(random.choice(list(DType)))
        first = int(random.integers(256)) * (case % 3 > 0)
        length = int(random.integers(ROOM))
        sizing = {
            "count_address": b.count,
            "dtype": dtype,
            "skipped_granules": int(random.integers(3)),
            "first_slice": first,
            "omitted_slices": int(random.integers(256 - first)) * (case % 2),
        }
        b.wqes.copy(b.out, b.data, length, **sizing)
        b.wqes.signal(b.flag, length=length, **sizing)
        signal = {"mode": Mode.SIGNAL, "operand": b.flag, "value": b.regions[1].rkey}
        place = {"source": b.data, "target": b.out, "rkey": b.regions[0].rkey, "length": length}
        b.wqes.add(Opcode.WRITE, nic=b.link.nic, qp=b.link.qp, **place, **signal, **sizing)
        count = int(random.integers(ROOM // ELEMENT_BYTES[dtype])) if case % 10 else 2**32 - 1
        offset, size, _ = sized_part(b.builder.build().wqes[0], count, ELEMENT_BYTES[dtype])
        near, far = b.run(count, seed=case)
        assert b.moved(near) == b.moved(far) == list(range(offset, offset + size))
        assert (b.raised(near), b.raised(far)) == (size == 0, size > 0)
        empty += size == 0
    assert 20 < empty < 100


def test_the_count_is_read_when_the_wqe_issues():
    def lengths(**flow):
        b = Bench()
        b.wqes.set(b.count, 7)
        b.wqes.copy(b.out, b.data, 64, count_address=b.count, **flow)
        return {len(b.moved(b.run(3, seed)[0])) for seed in range(20)}

    assert lengths(after=0) == {7}
    assert lengths() == {3, 7}


def test_a_count_beyond_a_capped_range_is_a_fault():
    b = Bench()
    sizing = {"count_address": b.count, "dtype": DType.BF16, "skipped_granules": 1}
    b.wqes.copy(b.out, b.data, 64, mode=Mode.CAPPED, **sizing)
    assert len(b.moved(b.run(2080)[0])) == 64
    with pytest.raises(ProgramFaultError, match=r"WQE 0 .*OVER_CAPACITY.*2,081 .*room for 2,080"):
        b.run(2081)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"mode": Mode.CAPPED, "spare2": 0}, "capped, but not sized"),
        ({"mode": 0}, "spare field"),
        ({"spare1": 1}, "spare field"),
        ({"op": ReduceOp.SUM}, "only if it is a COPY"),
        ({"spare2": 2}, "misaligned"),
        ({"spare2": 4}, "reads out of bounds"),
        ({"opcode": Opcode.SET, "dtype": 99}, "unknown type"),
        ({"opcode": Opcode.SET, "length": 2**31 + 1}, "above the limit"),
        ({"opcode": Opcode.SEND}, "cannot have the mode"),
        ({"place": 200, "count": 56}, "has none"),
    ],
)
def test_bad_sizing_is_a_fault_even_if_the_count_is_zero(fields, reason):
    b = Bench()
    good = {"opcode": Opcode.REDUCE, "op": ReduceOp.COPY, "mode": Mode.SIZED, "spare2": b.count}
    b.wqes.add(source=b.data, target=b.out, **good | fields)
    with pytest.raises(ProgramFaultError, match=reason):
        b.run(0)
