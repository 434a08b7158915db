from functools import partial

import pytest

from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage
from tests.checking import checked
from tests.streams import get, put, simulate

BUFFERS = {
    "stage": lambda: Stage(8),
    "skid": lambda: SkidBuffer(8),
    "fifo": lambda: Fifo(8, depth=5),
}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(("gaps", "stalls"), [(0, 0), (0.5, 0), (0, 0.7), (0.4, 0.4)])
def test_buffers_keep_every_item_in_order(kind, gaps, stalls):
    buffer = BUFFERS[kind]()
    items = list(range(200))

    async def send(ctx):
        await put(ctx, buffer.i, items, stall=gaps)

    async def receive(ctx):
        assert await get(ctx, buffer.o, len(items), stall=stalls) == items

    cycles = simulate(checked(buffer), send, receive)
    assert gaps or stalls or cycles <= len(items) + 3


@pytest.mark.parametrize("inputs", [1, 3])
@pytest.mark.parametrize("stall", [0, 0.6])
def test_arbiter_takes_turns_and_loses_nothing(inputs, stall):
    arbiter = Arbiter(8, inputs=inputs)
    each = 20

    async def send(index, ctx):
        await put(ctx, arbiter.i[index], range(index, each * inputs, inputs))

    async def receive(ctx):
        received = await get(ctx, arbiter.o, each * inputs, stall=stall)
        rounds = [sorted(received[n : n + inputs]) for n in range(0, len(received), inputs)]
        assert [item for turn in rounds for item in turn] == list(range(each * inputs))

    simulate(checked(arbiter), receive, *(partial(send, index) for index in range(inputs)))
