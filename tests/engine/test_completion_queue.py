"""The credits of the completion queue."""

import random

from rtl.engine.completion_queue import CompletionQueue
from tests.checking import checked
from tests.streams import get, put, simulate


def test_the_queue_has_room_for_all_that_it_admits():
    queue = CompletionQueue(credits=20, slots=3)
    rng = random.Random(1)

    async def subgraphs(ctx):
        admitted = []
        for _ in range(40):
            window = rng.choice([1, 2, 9, 10, 20])
            ctx.set(queue.reserve.payload, window)
            ctx.set(queue.reserve.valid, 1)
            while len(admitted) == 3 or sum(admitted) + window > 20:
                for _ in range(3):
                    assert not ctx.get(queue.reserve.ready)
                    await ctx.tick()
                ctx.set(queue.release.payload, admitted.pop(rng.randrange(len(admitted))))
                ctx.set(queue.release.valid, 1)
                await ctx.tick()
                ctx.set(queue.release.valid, 0)
            await put(ctx, queue.reserve, [window])
            admitted.append(window)

            # With nothing taken out, this would time out if the queue were too small.
            events = [{"entry": {"index": n}} for n in range(sum(admitted) + len(admitted))]
            await put(ctx, queue.i, events)
            taken = await get(ctx, queue.o, len(events))
            assert [event.entry.index for event in taken] == list(range(len(events)))

    simulate(checked(queue), subgraphs)
