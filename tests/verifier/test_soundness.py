"""Random programs: one that the verifier passes must end the same way on every schedule."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import HcclError, compile_graph
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from rtl.spec.wqe import Compare, DType, Flow, Opcode
from sim.make._graphs import random_graph
from sim.reference.engine import run_launches, run_on_memories
from sim.reference.memory import RankMemory
from sim.reference.scoreboard import count_wrong, seeded_inputs
from tests.verifier.programs import edited, verdict, without


def random_program(seed):
    """Two ranks of two subgraphs, crowded onto so few words that most programs race or hang."""
    rng, builder = random.Random(seed), ProgramBuilder(SLICE, 2)
    data, flags = builder.buffer("data", 16), builder.buffer("flags", 8, initial=b"")
    numbers = builder.buffer("numbers", 12, initial=np.arange(3, dtype="<u4").tobytes())
    data_region, flag_region = builder.region(data), builder.region(flags)
    subgraphs = [
        [
            builder.subgraph(
                rank,
                packet=rng.choice([0, 0, lane] if seed % 3 else [lane]),
                window=rng.choice([1, 2, 8]),
            )
            for lane in range(2)
        ]
        for rank in range(2)
    ]
    ends = [builder.connect(0, 1) for _ in range(2)]
    for rank in range(2) if seed % 3 == 0 else ():  # a stream for each packet
        waiting = rng.choice([0, 1, None])
        for packet, stream in enumerate(rng.sample(range(4), 2)):
            builder.packet(rank, packet, stream=stream, after=[1 - packet] * (packet == waiting))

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


def mutant_of(program, rng):
    """With less order, or with two streams' packets or two WQEs' memory mixed up."""
    wqes, waits = program.wqes, program.dependencies
    row, other = (rng.randrange(len(wqes)) for _ in range(2))
    match rng.randrange(6):
        case 0 if len(waits):
            return replace(program, dependencies=np.delete(waits, rng.randrange(len(waits))))
        case 1:
            packet, stream = (
                rng.randrange(len(program.packets)),
                rng.randrange(len(program.streams)),
            )
            return edited(program, "packets", packet, stream=stream)
        case 2:
            return without(program, rng.choice(np.flatnonzero(wqes["opcode"] == Opcode.WAIT)))
        case 3 if len(held := np.flatnonzero(wqes["flow"] | wqes["wqe_sync"])):
            return edited(program, "wqes", rng.choice(held), flow=0, wqe_sync=0)
    fields = rng.choice([["source"], ["target", "rkey"], ["qp"]])
    return edited(program, "wqes", row, **{field: wqes[field][other] for field in fields})


def fails_when_shuffled(program, seed):
    """Each launch has other data, and so other splits."""
    inputs = [seeded_inputs(program, 3 * seed + launch) for launch in range(3)]
    try:
        results = zip(inputs, run_launches(program, inputs, seed=seed), strict=True)
        return any(count_wrong(program, *tensors) for tensors in results)
    except HcclError:
        return True


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_graph_that_passes_is_right_launch_after_launch(seed):
    program, rng = compile_graph(random_graph(SLICE, seed)), random.Random(seed)
    assert verdict(program, no_rnr=True, same_bits=True) == "right"
    mutants = [mutant_of(program, rng) for _ in range(10)]
    passed = [mutant for mutant in mutants if verdict(mutant) == "right"]
    assert len(passed) < len(mutants)
    assert not any(fails_when_shuffled(mutant, seed) for mutant in passed)
