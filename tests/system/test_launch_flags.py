"""Two whole chips run a hand-written program again and again, each at its own pace."""

import random

import numpy as np
import pytest

from hccl_compiler import ProgramBuilder
from hccl_compiler.system import SLICE
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.registers import CONTROL_BASE
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, DType, Mode
from sim.host import control
from sim.host.bus import Block
from sim.native.session import RtlSession

LAUNCHES = 6
ELEMENTS = 256
BYTES = 4 * ELEMENTS


def exchange_and_add():
    """Each rank has two vectors. It adds its own first one to both of its peer's."""
    builder = ProgramBuilder(SLICE, 2)
    own, total = builder.buffer("own", 2 * BYTES), builder.buffer("total", BYTES)
    landing, flags = builder.buffer("landing", 4 * BYTES), builder.launch_flags("flags", 2)
    regions = builder.region(landing), builder.region(flags)
    for rank, end in enumerate(builder.connect(0, 1)):
        graph = builder.subgraph(rank)
        for n in range(2):
            places = own.address + n * BYTES, landing.address + n * BYTES
            flag = flags.address + n * LAUNCH_FLAG_BYTES
            alternation = {"mode": Mode.ALTERNATE_TARGET, "alternate": 2 * BYTES}
            graph.write_and_signal(end, *places, BYTES, regions[0], flag, regions[1], **alternation)
        graph.signal(builder.launch_counter())
        graph.wait_for_signals(flags.address, 2)
        alternation = {"mode": Mode.ALTERNATE_OPERAND, "alternate": 2 * BYTES}
        operands = {"count": 3, "place": rank, "stride": BYTES, **alternation}
        graph.reduce(total.address, own.address, landing.address, BYTES, DType.INT32, **operands)
    return builder.build(), own.address, total.address


@pytest.mark.parametrize("last", [0, 2**32 - 3], ids=["from the start", "through the wrap"])
def test_each_rank_launches_again_as_soon_as_it_likes(last):
    program, own, total = exchange_and_add()
    inputs = np.random.default_rng(1).integers(-(10**6), 10**6, (LAUNCHES, 2, 2, ELEMENTS), "i4")
    rng = random.Random(last)
    with RtlSession(SLICE, 2) as session:
        cluster = session.cluster
        cluster.run(session.driver.load(program))
        leads = set()
        started = [0, 0]

        async def host(rank):
            block = Block(cluster.bus(rank), CONTROL_BASE)
            if last:
                cluster.store(rank, program.launch_counter, np.array([last, last - 1], "<u4"))
            for launch, vectors in enumerate(inputs):
                late = cluster.cycle + (launch // 2 % 2 == rank) * rng.randrange(4000, 8000)
                while cluster.cycle < late:
                    await block.read(ControlRegisters.STATE)  # lets the other host run
                cluster.store(rank, own, vectors[rank])
                await block.apply(control.launch())
                started[rank] += 1
                leads.add(started[0] - started[1])
                while (state := await block.read(ControlRegisters.STATE)) == RunState.RUNNING:
                    pass
                assert state == RunState.DONE
                assert (
                    await block.read(ControlRegisters.LAUNCH_NUMBER) == (last + launch + 1) % 2**32
                )
                expected = vectors[rank, 0] + vectors[1 - rank].sum(0)
                assert np.array_equal(cluster.load(rank, total, BYTES).view("i4"), expected)

        cluster.run(cluster.together(map(host, range(2))))
    assert leads == {-1, 0, 1}
