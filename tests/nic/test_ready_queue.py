"""The queue of QPs that have something to send, at sizes that no build of the NIC has."""

import pytest

from rtl.nic.table import ReadyQueue
from tests.checking import checked
from tests.streams import get, put, simulate


@pytest.mark.parametrize("qps", [2, 4])
def test_every_qp_may_ask_at_once(qps):
    queue = ReadyQueue(qps, inputs=qps)

    def asking(qp):
        async def testbench(ctx):
            await put(ctx, queue.i[qp], [qp])

        return testbench

    async def serving(ctx):
        await ctx.tick().repeat(4 * qps)
        assert await get(ctx, queue.o, qps) == list(range(qps))

    simulate(checked(queue), serving, *map(asking, range(qps)), timeout=100)
