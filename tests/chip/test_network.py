import random
from functools import partial

import pytest

from rtl.chip.network import Network
from rtl.spec.config import ChipConfig
from tests.streams import get, put, simulate

CONFIG = ChipConfig(engines=3, chiplets=2, nics_per_chiplet=2)


@pytest.mark.parametrize("stall", [0, 0.6])
def test_any_engine_reaches_any_nic_in_order_and_hears_back(stall):
    network = Network(CONFIG)
    rng = random.Random(1)
    requests = [(engine, n, rng.randrange(4)) for engine in range(3) for n in range(30)]

    async def post(engine, ctx):
        mine = [
            {"nic": nic, "request": {"tag": {"entry": n}}} for e, n, nic in requests if e == engine
        ]
        await put(ctx, network.from_engines[engine], mine, stall=stall, seed=engine)

    async def serve(chiplet, ctx):
        expected = [request for request in requests if request[2] // 2 == chiplet]
        got = await get(ctx, network.to_chiplets[chiplet], len(expected), stall=stall)
        seen = [(r.request.tag.engine, r.request.tag.entry, r.nic) for r in got]
        assert sorted(seen, key=lambda request: request[0]) == expected
        outcomes = [{"tag": {"engine": engine, "entry": n}} for engine, n, _ in seen]
        await put(ctx, network.from_chiplets[chiplet], outcomes, stall=stall)

    async def collect(engine, ctx):
        got = await get(ctx, network.to_engines[engine], 30, stall=stall)
        assert sorted(outcome.tag.entry for outcome in got) == list(range(30))

    engines = [partial(job, engine) for job in (post, collect) for engine in range(3)]
    simulate(network, *engines, partial(serve, 0), partial(serve, 1))
