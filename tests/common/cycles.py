"""Stream ends that a test steps a cycle at a time in Amaranth's simulator."""

from collections import deque

from amaranth import Value
from amaranth.sim import Simulator

from tests.checking import checked


class Source:
    """Offers the payloads in `queue`, each no sooner than its cycle."""

    def __init__(self, channel, rng, stall, payloads=()):
        self.channel, self.rng, self.stall = channel, rng, stall
        self.queue = deque((0, payload) for payload in payloads)
        self.offering = False

    def drive(self, ctx, cycle):
        if not self.offering:
            due = bool(self.queue) and self.queue[0][0] <= cycle
            self.offering = due and self.rng.random() >= self.stall
            ctx.set(self.channel.valid, self.offering)
            if self.offering:
                ctx.set(self.channel.payload, self.queue[0][1])

    def sample(self, ctx, cycle):
        if self.offering and ctx.get(self.channel.ready):
            self.queue.popleft()
            self.offering = False


class Sink:
    """Collects payloads and their cycles, and checks that an offer holds until it is taken."""

    def __init__(self, channel, rng, stall):
        self.channel, self.rng, self.stall = channel, rng, stall
        self.taken, self.cycles = [], []
        self.offer = None

    def drive(self, ctx, cycle):
        self.ready = self.rng.random() >= self.stall
        ctx.set(self.channel.ready, self.ready)

    def sample(self, ctx, cycle):
        offer = ctx.get(Value.cast(self.channel.payload)) if ctx.get(self.channel.valid) else None
        assert self.offer in (None, offer), "an offer changed before it was taken"
        self.offer = None if self.ready else offer
        if offer is not None and self.ready:
            self.taken.append(self.channel.payload.shape().from_bits(offer))
            self.cycles.append(cycle)


def run(dut, ends, *, until, each_cycle=None, limit=20_000):
    async def bench(ctx):
        for cycle in range(limit):
            for end in ends:
                end.drive(ctx, cycle)
            for end in ends:
                end.sample(ctx, cycle)
            if each_cycle:
                each_cycle(ctx, cycle)
            if until():
                return
            await ctx.tick()
        raise AssertionError(f"not finished after {limit} cycles")

    simulator = Simulator(checked(dut))
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()


def to_beats(payload, lane, width, rng):
    """`payload` as beats, starting at `lane`, with noise around it."""
    padded = rng.randbytes(lane) + payload + rng.randbytes(-(lane + len(payload)) % width)
    return [
        int.from_bytes(padded[at : at + width], "little") for at in range(0, len(padded), width)
    ]


def to_packets(beats):
    packets = [[]]
    for beat in beats:
        packets[-1].append(beat)
        if beat.last:
            packets.append([])
    return packets[:-1]


def payload_of(packet, lane, length, width):
    assert len(packet) == -(-(lane + length) // width)
    return b"".join(beat.data.to_bytes(width, "little") for beat in packet)[lane : lane + length]


def check_burst(burst, width):
    assert burst.addr % width == 0
    assert burst.addr % 4096 + (burst.len + 1) * width <= 4096
