"""Models of what surrounds a board's core. The host's packets are built from the manual's words."""

import struct
from binascii import crc_hqx
from collections import defaultdict, deque

from rtl.common.buses import AXI_PAGE_BYTES, AxiResponse
from sim.testbench.bench import Bench, Driven
from sim.testbench.memory import Memory, Tier
from sim.testbench.streams import ChannelSink, ChannelSource
from tests.board.parts import MEMORY_BYTES, rest

READ, WRITE, FILL = range(3)
OKAY, REFUSED, MALFORMED = (bytes([status]) for status in range(3))
CHIP, BOARD, DRAM_CONTROLLER = 0x8000_0000, 0x8010_0000, 0x8010_1000
END, ESC = b"\xc0", b"\xdb"
WIDTH = 16


def framed(packet):
    packet += crc_hqx(packet, 0xFFFF).to_bytes(2, "big")
    return END + packet.replace(ESC, ESC + b"\xdd").replace(END, ESC + b"\xdc") + END


def request(tag, operation, count, address, words=b""):
    return framed(struct.pack("<BBHI", tag, operation, count, address) + words)


class Host:
    """The UART's side of the link. It sends a byte in every other cycle, which is the most."""

    def __init__(self, bench, stall):
        self.unsent, self._heard, self._bench = deque(), bytearray(), bench
        self._valid, self._byte = (
            Driven(bench.dut[f"core_uart_rx_{name}"]) for name in ("valid", "payload")
        )
        self.line = ChannelSink(
            bench, "core_uart_tx_", ["payload"], self._heard.append, stall=stall
        )
        bench.each_cycle(self._step)

    def _step(self):
        if self._valid.value:
            self._byte.set(self._bench.random.choice(END + ESC + b"\x00"))
            self._valid.set(0)
        elif self.unsent:
            self._byte.set(self.unsent.popleft())
            self._valid.set(1)

    async def exchange(self, sent, replies=1):
        """Gives all that has come back, once that has so many packets."""
        self.unsent += sent
        await self._bench.until(lambda: not self.unsent and self._heard.count(END) >= 2 * replies)
        heard = bytes(self._heard)
        self._heard.clear()
        return heard

    async def read(self, register):
        """Of the board's own."""
        heard = await self.exchange(request(0, READ, 1, BOARD + register.offset))
        word = heard.replace(ESC + b"\xdc", END).replace(ESC + b"\xdd", ESC)[2:6]
        assert heard == framed(b"\0" + word + OKAY)
        return int.from_bytes(word, "little")

    async def write(self, register, word):
        sent = request(0, WRITE, 1, BOARD + register.offset, word.to_bytes(4, "little"))
        assert await self.exchange(sent) == framed(b"\0" + OKAY)


class Dram:
    """The host's port. Like LiteDRAM, it takes a write's data only as it ends."""

    def __init__(self, bench, stall):
        self.contents = bytearray(MEMORY_BYTES)
        self._bench, self._command, self._cycles_left = bench, None, 0
        prefix = "core_host_memory_"
        self._data, self._mask = (bench.dut[f"{prefix}write_{name}"] for name in ("data", "mask"))
        self._done, self._read = (Driven(bench.dut[prefix + n]) for n in ("done", "read_data"))
        bench.each_cycle(self._step)
        ChannelSink(bench, prefix, ["write", "beat"], self._take, stall=stall)

    def _take(self, writes, beat):
        self._command, self._cycles_left = (writes, beat * WIDTH), self._bench.random.randint(1, 3)

    def _step(self):
        if self._done.value:
            self._read.set(self._bench.random.getrandbits(8 * WIDTH))
        self._done.set(self._cycles_left == 1)
        if self._cycles_left == 1:
            writes, at = self._command
            self._read.set(int.from_bytes(self.contents[at : at + WIDTH], "little"))
            data, mask = int(self._data.value).to_bytes(WIDTH, "little"), int(self._mask.value)
            for lane in range(WIDTH):
                if writes and mask >> lane & 1:
                    self.contents[at + lane] = data[lane]
        self._cycles_left = max(self._cycles_left - 1, 0)


class DramController:
    """LiteX's register bus, with a word at each index."""

    def __init__(self, bench):
        self.words = defaultdict(int)
        self._index, self._writes, self._word = (
            bench.dut[f"core_csr_{name}"] for name in ("index", "write", "write_data")
        )
        self._read = Driven(bench.dut["core_csr_read_data"])
        bench.each_cycle(self._step)

    def _step(self):
        index = int(self._index.value)
        self._read.set(self.words.get(index, 0))
        if self._writes.value:
            self.words[index] = int(self._word.value)


class ChipRegisters:
    """A word at each offset but `missing`."""

    missing = 0x100

    def __init__(self, bench, stall):
        self.words, self._offsets, self._data = {}, deque(), deque()
        prefix = "m_axil_chip_host_"
        ChannelSink(bench, prefix + "aw", ["addr"], self._offsets.append, stall=stall)
        ChannelSink(bench, prefix + "w", ["data", "strb"], self._take_data, stall=stall)
        ChannelSink(bench, prefix + "ar", ["addr"], self._read, stall=stall)
        bench.each_cycle(self._write)
        self._b = ChannelSource(bench, prefix + "b", ["resp"], stall=stall)
        self._r = ChannelSource(bench, prefix + "r", ["data", "resp"], stall=stall)

    def _response(self, offset):
        return (AxiResponse.SLVERR if offset == self.missing else AxiResponse.OKAY).value

    def _take_data(self, word, strobes):
        assert strobes == 0b1111
        self._data.append(word)

    def _read(self, offset):
        self._r.queue.append((self.words.get(offset, 0), self._response(offset)))

    def _write(self):
        if self._offsets and self._data:
            offset = self._offsets.popleft()
            self.words[offset] = self._data.popleft()
            self._b.queue.append((self._response(offset),))


class ChipMaster:
    """The chip's memory port, and behind the guard a memory that answers at any address."""

    def __init__(self, bench, stall):
        self.memory = Memory(bench, [Tier(latency=30)], stall=stall)
        self.memory.attach_read("core_memory")
        self.written = self.memory.attach_write("core_memory").written
        self._bench, self._beats, self._responses = bench, [], []
        prefix = "s_axi_chip_memory_"
        self._ar = ChannelSource(bench, prefix + "ar", ["addr", "len"], stall=stall)
        self._aw = ChannelSource(bench, prefix + "aw", ["addr", "len"], stall=stall)
        self._w = ChannelSource(bench, prefix + "w", ["data", "strb", "last"], stall=stall)
        fields = ["data", "resp", "last"]
        ChannelSink(bench, prefix + "r", fields, lambda *b: self._beats.append(b), stall=stall)
        ChannelSink(bench, prefix + "b", ["resp"], self._responses.append, stall=stall)

    def random_bursts(self, pages):
        """The bytes for a burst in each page, by address."""
        random = self._bench.random
        return {
            page * AXI_PAGE_BYTES: random.randbytes(WIDTH * random.randint(1, 5)) for page in pages
        }

    def begin_writes(self, bursts):
        for address, data in bursts.items():
            self._aw.queue.append((address, len(data) // WIDTH - 1))
            for at in range(0, len(data), WIDTH):
                word = int.from_bytes(data[at : at + WIDTH], "little")
                self._w.queue.append((word, 2**WIDTH - 1, at + WIDTH == len(data)))

    def begin_reads(self, bursts):
        self._ar.queue += [(address, len(data) // WIDTH - 1) for address, data in bursts.items()]

    async def write(self, bursts):
        """Gives the response to each."""
        self._responses.clear()
        self.begin_writes(bursts)
        await self._bench.until(lambda: len(self._responses) == len(bursts))
        return list(map(AxiResponse, self._responses))

    async def read(self, bursts):
        """Gives the bytes of each, or the error that all its beats have."""
        self._beats.clear()
        self.begin_reads(bursts)
        await self._bench.until(lambda: sum(last for *_, last in self._beats) == len(bursts))
        beats, results = iter(self._beats), []
        for data in bursts.values():
            words, responses, _ = zip(*(next(beats) for _ in data[::WIDTH]), strict=True)
            (response,) = set(map(AxiResponse, responses))
            read = b"".join(word.to_bytes(WIDTH, "little") for word in words)
            results.append(read if response is AxiResponse.OKAY else response)
        return results


def board_bench(dut):
    rest(dut)
    return Bench(dut, clock_hz=75_000_000)
