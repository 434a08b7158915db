"""What the NMC's tests share: its builds, and a scoreboard."""

from collections import Counter
from dataclasses import asdict
from functools import cache
from itertools import pairwise

import numpy as np

from rtl.nmc.nmc import Nmc
from rtl.spec.config import FPGA, SLICE, NmcConfig
from rtl.spec.work import Reduction, Status
from rtl.spec.wqe import ELEMENT_BYTES, DType, ReduceOp
from sim.testbench.bench import Bench
from sim.testbench.launcher import parameters
from sim.testbench.memory import Memory, Tier
from sim.testbench.nmc import NmcDriver
from tests.blocks import run_block
from tests.nmc.operands import NUMBERS, expected, hard_operands, hard_pairs

CONFIGS = {
    "slice": SLICE.nmc,
    "fpga": FPGA.nmc,
    "least": NmcConfig(width=8, read_buffer_beats=32, queue_depth=2),
}
EXTENDED = ("slice", "least")
CONFIG = NmcConfig(**parameters())
FULL_SIZE = SLICE.nmc == CONFIG
ARITHMETIC = (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)
GUARD_BYTES = 256
HBM_LATENCY = 285
TILE = 16 * CONFIG.width


@cache
def _design(name):
    return Nmc(CONFIGS[name], extended=name in EXTENDED)


def run(name, module, **options):
    run_block(_design(name), "nmc", module, parameters=asdict(CONFIGS[name]), **options)


def driver(bench, memory=None, **options):
    extended = len(bench.dut.work_payload) > Reduction.as_shape().size
    return NmcDriver(bench, memory, extended=extended, **options)


class Scoreboard:
    """Lays buffers out between guard bytes, posts work on them, and checks all of them after."""

    def __init__(self, bench, memory, nmc):
        self.bench, self.memory, self.nmc = bench, memory, nmc
        self.random = bench.random
        self.rng = np.random.default_rng(bench.random.getrandbits(64))
        self.free = (1 << 48) - 20_000  # so that addresses carry into their high bits
        self.boundaries = []  # if there are any, each new buffer starts just before one
        self.contents = {}
        self.traffic = Counter()  # the bytes that each port should move

    def place(self, payload, alignment):
        """Returns an address that is a random multiple of `alignment`."""
        address = self.free + GUARD_BYTES + self.random.randrange(4096)
        if self.boundaries:
            address = self.boundaries.pop() - self.random.randint(1, CONFIG.width)
        address -= address % alignment
        self.free = address + len(payload) + GUARD_BYTES + alignment
        before, after = (self.random.randbytes(GUARD_BYTES // 2) for _ in range(2))
        self.contents[address] = (before, payload, after)
        self.memory.write(address - len(before), before + payload + after)
        return address

    def post(self, op, dtype, a, b=None, *, into=None):
        """Posts work on two arrays, `into` "a", "b" or a third buffer. Returns the addresses."""
        alignment = 1 if op == ReduceOp.COPY else ELEMENT_BYTES[dtype]
        at = {"a": self.place(a.tobytes(), alignment), "b": 0}
        if op != ReduceOp.COPY:
            at["b"] = self.place(b.tobytes(), alignment)
        at["s"] = at[into] if into else self.place(self.rng.bytes(a.nbytes), alignment)
        result = a if op == ReduceOp.COPY else expected(op, dtype, a, b)
        self.expect(at["s"], result)
        self.expect_traffic(at["s"], a.nbytes, [at["a"]], [] if op == ReduceOp.COPY else [at["b"]])
        self.nmc.post(op, dtype, length=a.nbytes, **at)
        return at

    def expect(self, address, result, offset=0):
        before, payload, after = self.contents[address]
        payload = payload[:offset] + result.tobytes() + payload[offset + result.nbytes :]
        self.contents[address] = (before, payload, after)

    def expect_traffic(self, s, length, through_a, through_b):
        """Each operand is read once, in whole beats: a tile at a time if there are many."""
        cuts = range(TILE - s % CONFIG.width, length, TILE) if len(through_a) > 1 else ()
        for begin, end in pairwise([0, *cuts, length]) if length else ():
            for port, addresses in (("a", through_a), ("b", through_b)):
                for at in addresses:
                    beats = (at + end - 1) // CONFIG.width - (at + begin) // CONFIG.width + 1
                    self.traffic[port] += beats * CONFIG.width
        self.traffic["s"] += length

    def check_traffic(self):
        nmc = self.nmc
        written = sum(length for _, length in nmc.s.written)
        assert Counter(a=nmc.a.bytes_read, b=nmc.b.bytes_read, s=written) == self.traffic

    def post_many(self, op, dtype, operands, *, place=0, into=None, gap=0, alignment=None):
        """Posts work on the rows of an array, `into` one of them or a buffer of its own.

        The strided rows are `gap` elements apart. Returns the rows' addresses, and the target's.
        """
        count, length = len(operands), operands[0].nbytes
        alignment = alignment or operands.itemsize
        stride = length + gap * operands.itemsize
        rows = np.delete(operands, place, axis=0)
        a = self.place(operands[place].tobytes(), alignment)
        b = self.place(
            b"".join(r.tobytes() + self.rng.bytes(stride - length) for r in rows), alignment
        )
        homes = [(b, index * stride) for index in range(count - 1)]
        homes.insert(place, (a, 0))
        s, offset = (
            (self.place(self.rng.bytes(length), alignment), 0) if into is None else homes[into]
        )
        self.expect(s, expected(op, dtype, *operands), offset)
        strided = [b + index * stride for index in range(count - 1)]
        self.expect_traffic(s + offset, length, [a, *strided[1:]], strided[:1])
        self.nmc.post(
            op,
            dtype,
            a=a,
            b=b,
            s=s + offset,
            length=length,
            count=count,
            place=place,
            stride=stride,
        )
        return [sum(home) for home in homes], s + offset

    def post_random_many(self, length, count, op=None, dtype=None, **options):
        op = self.random.choice([ReduceOp.SUM, *ARITHMETIC]) if op is None else op
        dtype = self.random.choice(list(NUMBERS)) if dtype is None else dtype
        operands = hard_operands(dtype, count, length // ELEMENT_BYTES[dtype], self.rng)
        options = {
            "place": self.random.randrange(count),
            "gap": self.random.randrange(70),
        } | options
        return self.post_many(op, dtype, operands, **options)

    def forget(self, address):
        """Only the guards of this buffer are defined."""
        before, payload, after = self.contents.pop(address)
        self.contents[address] = (before, b"", b"")
        self.contents[address + len(payload)] = (b"", b"", after)

    def post_random(self, length, op=None, *, in_place=False):
        op = self.random.choice(list(ReduceOp)) if op is None else op
        if op == ReduceOp.COPY:
            a = np.frombuffer(self.rng.bytes(length), np.uint8)
            return self.post(op, self.random.choice(list(DType)), a)
        dtype = self.random.choice(list(NUMBERS))
        a, b = hard_pairs(dtype, length // ELEMENT_BYTES[dtype], self.rng)
        return self.post(op, dtype, a, b, into=self.random.choice(["a", "b"]) if in_place else None)

    def post_mixture(self, count):
        for _ in range(count):
            length = self.random.randint(0, CONFIG.width * self.random.choice([0, 1, 1, 3, 3, 80]))
            self.post_random(length, in_place=self.random.random() < 0.4)

    def sinks(self):
        """The models of the channels that the NMC drives."""
        nmc = self.nmc
        return [nmc.a._ar, nmc.b._ar, nmc.s._aw, nmc.s._w, nmc.done.channel]

    def channels(self):
        return [*self.sinks(), self.nmc.a._r, self.nmc.b._r, self.nmc.s._b]

    def check_memory(self):
        for address, (before, payload, after) in self.contents.items():
            wanted = np.frombuffer(before + payload + after, np.uint8)
            found = np.frombuffer(self.memory.read(address - len(before), len(wanted)), np.uint8)
            wrong = np.flatnonzero(found != wanted) - len(before)
            assert not len(wrong), f"bytes {wrong} of the {len(payload)} at {address:#x} are wrong"

    async def finish(self):
        assert set(await self.nmc.finish()) == {Status.SUCCESS}
        self.check_memory()


def attach(bench, *, latency=20, stall=0):
    memory = Memory(bench, [Tier(latency=latency)], stall=stall, jitter=40 if stall else 0)
    return Scoreboard(bench, memory, driver(bench, memory, stall=stall))


async def start(dut, **options):
    board = attach(Bench(dut), **options)
    await board.bench.start()
    return board


async def reset(board, cycles=1, **options):
    """Resets the NMC where it stands. Returns a new scoreboard, with a memory of its own."""
    await board.bench.reset(cycles)
    return attach(board.bench, **options)


async def across_boundaries(dut, post):
    """The three buffers of what `post` gives lie anywhere, and each address carries as it grows."""
    board = await start(dut, latency=1)
    rng = board.random
    for turn in range(12):
        bits = [rng.randrange(12, 50) for _ in range(3)]
        board.boundaries = [(rng.getrandbits(64 - bit) | 1) << bit for bit in bits]
        if turn < 3:
            board.boundaries[turn] = 1 << 63
        post(board)
        await board.finish()
        board.contents.clear()


async def reset_under_load(dut, post):
    """Resets the NMC amid the work that `post` gives. It must forget it, and do more right."""
    board = await start(dut, stall=0.3)
    rng = board.random
    for _ in range(8):
        for _ in range(CONFIG.queue_depth + 1):
            post(board, rng.choice([1, 5, 70]) * CONFIG.width)
        board.memory.broken.append(rng.choice([range(0), range(1 << 64)]))
        rng.choice(board.channels()).stall = 1
        await board.bench.cycles(rng.randint(1, rng.choice([30, 150, 400])))

        board = await reset(board, rng.choice([1, 1, 3]), stall=0.3)
        tally = board.nmc.count_events()
        await board.bench.cycles(rng.choice([0, 30]))
        assert not tally and not any(sink.was_valid for sink in board.sinks())
        for beats in (1, 20):
            post(board, beats * CONFIG.width)
        await board.finish()
        assert len(board.nmc.done.received) == 2
