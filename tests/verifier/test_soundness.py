"""Random programs: one that the verifier passes must end the same way on every schedule."""

import random

import numpy as np

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from rtl.spec.wqe import Compare, DType, Flow
from sim.reference.engine import run_on_memories
from sim.reference.memory import RankMemory
from tests.verifier.programs import verdict


def random_program(seed):
    """Two ranks of two subgraphs, crowded onto so few words that most programs race or hang."""
    rng, builder = random.Random(seed), ProgramBuilder(SLICE, 2)
    data, flags = builder.buffer("data", 16), builder.buffer("flags", 8, initial=b"")
    numbers = builder.buffer("numbers", 12, initial=np.arange(3, dtype="<u4").tobytes())
    data_region, flag_region = builder.region(data), builder.region(flags)
    subgraphs = [
        [
            builder.subgraph(rank, packet=rng.choice([0, 0, lane]), window=rng.choice([1, 2, 8]))
            for lane in range(2)
        ]
        for rank in range(2)
    ]
    ends = [builder.connect(0, 1) for _ in range(2)]

    def word(buffer):
        return buffer.address + rng.randrange(0, buffer.bytes, 4)

    def flow(wqes):
        return {
            "flow": rng.choice([0, 0, 0, Flow.FENCE, Flow.SYNC, Flow.RX_SYNC]),
            "wqe_sync": rng.randint(0, len(wqes)),
        }

    for _ in range(rng.randint(2, 7)):
        rank, lane = rng.randrange(2), rng.randrange(2)
        near, far = subgraphs[rank][lane], subgraphs[1 - rank][lane]
        end, far_end = ends[lane][rank], ends[lane][1 - rank]
        action = rng.choice(["send", "write", "immediate", "reduce", "set", "raise"])
        if action == "send":
            near.send(end, word(data), 4, **flow(near))
        elif action in ("write", "immediate"):
            immediate = 0 if action == "immediate" else None
            near.write(
                end, word(data), word(data), 4, data_region, immediate=immediate, **flow(near)
            )
        elif action == "reduce":
            near.reduce(word(data), word(data), word(data), 4, DType.INT32, **flow(near))
        else:
            flag, value = word(flags), rng.randrange(3)
            if action == "set":
                near.set(flag, value, **flow(near))
            else:
                near.write(end, numbers.address + 4 * value, flag, 4, flag_region, **flow(near))
            waiter = rng.choice(subgraphs[rank if action == "set" else 1 - rank])
            waiter.wait(flag, value, rng.choice([Compare.GE, Compare.EQ, *Compare]), **flow(waiter))
        if action in ("send", "immediate"):
            far.recv(far_end, word(data), 4, **flow(far))
    return builder.build()


def final_memory(program, seed):
    data, flags, _ = program.buffers
    memories = [RankMemory(program) for _ in range(2)]
    for rank, memory in enumerate(memories):
        memory.write(data.address, random.Random(rank).randbytes(data.bytes))
    run_on_memories(program, memories, seed=seed)
    return b"".join(m.read(b.address, b.bytes).tobytes() for m in memories for b in (data, flags))


def test_a_program_that_passes_has_one_outcome():
    passed = 0
    for seed in range(1500):
        program = random_program(seed)
        if verdict(program) == "right":
            passed += 1
            assert len({final_memory(program, schedule) for schedule in range(12)}) == 1, seed
    assert 300 < passed < 1200
