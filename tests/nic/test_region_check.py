"""The region check, against Python's unbounded integers."""

from itertools import product

from rtl.nic.region_check import RegionCheck
from tests.streams import simulate

TOP = 2**64


def test_it_admits_exactly_the_accesses_inside_the_region():
    check = RegionCheck()
    regions = [(0, 0), (0, 8), (2**32 - 4, 2**32 + 4), (TOP - 9, TOP - 1), (16, 8), (0, TOP - 1)]
    admitted = []

    async def testbench(ctx):
        for start, end in regions:
            addresses = {(edge + step) % TOP for edge in (start, end) for step in (-1, 0, 1)}
            for address, length, key in product(addresses, (1, 7, 8, 9, 2**32 - 1), (5, 5 + 2**31)):
                ctx.set(check.region, {"key": 5, "start": start, "end": end})
                ctx.set(check.access, {"rkey": key, "address": address, "length": length})
                await ctx.tick().repeat(2)
                admitted.append(ctx.get(check.admitted))
                assert admitted[-1] == (key == 5 and start <= address <= end - length)

    simulate(check, testbench)
    assert any(admitted)
