"""The frame FIFOs of the export's options, between clocks that have nothing in common."""

from collections import Counter
from dataclasses import dataclass

import cocotb
import pytest
from cocotb.triggers import gather

from rtl.board._mac_ports import receive_beats, transmit_beats
from sim.testbench.bench import Bench
from tests.board.frames import Receiver, Sender
from tests.board.parts import FIFO_BEATS, NIC, ROUND_TRIP_BEATS, bench_on, rest, run

CLOCK_HZ = 100_000_000
MAC_HZ = {"fast": 310_000_000, "slow": 43_000_000}
PIPELINE_BEATS = 3  # those that are past the RAM while the reader stalls


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "empties")])
def test_frame_fifos(power_up, tests):
    run(__name__, tests=tests, power_up=power_up)


@dataclass(frozen=True)
class Ports:
    source: str
    sink: str
    capacity: int
    clock: str | None = None
    error: str | None = None
    pulses: str | None = None
    lossy: bool = False


FIFOS = {
    "receive": Ports(
        *("crossing_rx", "crossing_nic_rx", receive_beats(NIC, ROUND_TRIP_BEATS * NIC.width)),
        clock="crossing_mac_rx",
        error="s_axis_crossing_rx_tuser",
        pulses="crossing_mac_rx",
        lossy=True,
    ),
    "transmit": Ports("crossing_nic_tx", "crossing_tx", transmit_beats(NIC), "crossing_mac_tx"),
    "fifo": Ports("fifo_i", "fifo_o", FIFO_BEATS, "crossing_mac_tx", "fifo_error", "fifo"),
    "checked": Ports(
        *("checked_rx", "checked_nic_rx", transmit_beats(NIC)),
        error="s_axis_checked_rx_tuser",
        pulses="checked_mac_rx",
        lossy=True,
    ),
}
CROSSINGS = [(name, mac) for name in FIFOS if FIFOS[name].clock for mac in MAC_HZ]
EVERY_FIFO = [*CROSSINGS, ("checked", None)]


class Rig:
    """One FIFO, with a model at each end. The MAC writes to a lossy one, and reads any other."""

    def __init__(self, dut, name, mac):
        rest(dut)
        self.ports = ports = FIFOS[name]
        self.chip = Bench(dut, clock_hz=CLOCK_HZ)
        self.mac = bench_on(dut, ports.clock, MAC_HZ[mac]) if mac else self.chip
        self.writer, self.reader = (self.mac, self.chip) if ports.lossy else (self.chip, self.mac)
        self.slower = self.mac if mac == "slow" else self.chip
        self.random = self.chip.random
        self.good, self.received, self.drops = [], [], Counter()
        # A MAC that is faster than the NIC leaves enough gaps for nothing to overflow.
        self._gaps = 0.75 if ports.lossy and mac == "fast" else 0.2
        self._attach_writer()
        self._attach_reader()

    def _attach_writer(self):
        ports, bench = self.ports, self.writer
        self.sender = Sender(
            bench, ports.source, error=ports.error, waits=not ports.lossy, gaps=self._gaps
        )
        if ports.pulses:
            pulses = {kind: bench.dut[f"{ports.pulses}_{kind}"] for kind in ("bad", "overflow")}
            bench.each_cycle(lambda: self.drops.update(k for k in pulses if pulses[k].value))

    def _attach_reader(self):
        waits = not self.ports.lossy
        self.receiver = Receiver(
            self.reader, self.ports.sink, self.received, waits=waits, stall=0.3
        )

    async def start(self):
        await gather(*(bench.start() for bench in dict.fromkeys([self.chip, self.mac])))
        await self.settle()
        return self

    async def settle(self):
        """Long enough for a reset to end, or for a pointer to cross."""
        await self.slower.cycles(12)

    async def reset(self, side, cycles=1):
        await side.cycles(1)  # a reset is synchronous to its own clock
        await side.reset(cycles)
        if side is self.writer:
            self._attach_writer()
        if side is self.reader:
            self._attach_reader()

    def send(self, beats, *, is_bad=False):
        frame = self.random.randbytes(
            beats * self.sender.width - self.random.randrange(self.sender.width)
        )
        self.sender.send(frame, is_bad=is_bad)
        if not is_bad:
            self.good.append(frame)

    async def deliver_the_last(self):
        await self.slower.until(lambda: self.received[-1:] == self.good[-1:], timeout=5000)


@cocotb.test
@cocotb.parametrize((("name", "mac"), EVERY_FIFO))
async def good_frames_cross_whole_and_bad_ones_do_not(dut, name, mac):
    rig = await Rig(dut, name, mac).start()
    longest = 40 if rig.ports.lossy else rig.ports.capacity
    lengths = [longest, 1, 1, 1, 1, *(rig.random.randint(1, longest) for _ in range(25))]
    for index, beats in enumerate(lengths):
        rig.send(beats, is_bad=bool(rig.ports.error) and index % 3 == 1)
    await rig.deliver_the_last()
    assert rig.received == rig.good
    assert rig.drops == Counter(bad=len(lengths) - len(rig.good))


@cocotb.test
@cocotb.parametrize((("name", "mac"), [("receive", "fast"), ("checked", None)]))
async def a_full_fifo_drops_whole_frames_and_counts_them(dut, name, mac):
    rig = await Rig(dut, name, mac).start()
    rig.sender.gaps, capacity = 0, rig.ports.capacity

    async def overflows_among(*lengths, is_bad=False):
        before = rig.drops["overflow"]
        for beats in lengths:
            rig.send(beats, is_bad=is_bad)
        await rig.writer.until(lambda: rig.sender.idle)
        await rig.reader.cycles(capacity + 20)
        return rig.drops["overflow"] - before

    lost_at_full_rate = await overflows_among(*rig.random.choices(range(1, 41), k=60))
    assert lost_at_full_rate > 1 if mac == "fast" else lost_at_full_rate == 0
    assert await overflows_among(capacity + 3) == 1
    assert await overflows_among(capacity + 3, is_bad=True) == 0
    assert await overflows_among(capacity, 20) == 1
    assert await overflows_among(capacity) == 0
    remaining = iter(rig.good)
    assert all(frame in remaining for frame in rig.received) and rig.received[-1] == rig.good[-1]
    assert rig.drops == Counter(bad=1, overflow=len(rig.good) - len(rig.received))


@cocotb.test
async def a_mac_that_is_faster_than_the_nic_is_paused_in_time(dut):
    """The peer goes on for a round trip after each pause, and yet nothing is dropped."""
    rig = await Rig(dut, "receive", "fast").start()
    pauses = [False] * ROUND_TRIP_BEATS
    rig.mac.each_cycle(lambda: pauses.append(bool(dut.crossing_nic_rx_pause.value)))
    rig.sender.gaps, rig.sender.is_paused = 0, lambda: pauses[-ROUND_TRIP_BEATS]
    for _ in range(25):
        rig.send(40)
    await rig.deliver_the_last()
    assert rig.received == rig.good and any(pauses) and not pauses[-1]


@cocotb.test
@cocotb.parametrize(side=["writer", "reader"], mac=list(MAC_HZ))
async def a_reset_of_either_side_empties_a_fifo(dut, side, mac):
    rig = await Rig(dut, "transmit", mac).start()
    rig.receiver.stall = 1
    for _ in range(3):
        rig.send(10)
    await rig.writer.until(lambda: rig.sender.idle)
    await rig.settle()
    await rig.reset(getattr(rig, side))
    await rig.settle()
    rig.receiver.stall = 0
    rig.send(10)
    await rig.deliver_the_last()
    # A reader that goes on is owed an end to its frame, which repeats the beat before it.
    cut = [rig.good[0][: PIPELINE_BEATS * NIC.width]] if side == "writer" else []
    assert [frame[: -NIC.width] for frame in rig.received[:-1]] == cut


@cocotb.test
@cocotb.parametrize((("name", "mac"), EVERY_FIFO))
async def resets_at_any_moment_join_no_frames_and_invent_none(dut, name, mac):
    rig = await Rig(dut, name, mac).start()
    random, width = rig.random, rig.sender.width
    for _ in range(40):
        for _ in range(random.choice([0, 0, 1, 2])):
            rig.send(random.randint(3, 16), is_bad=bool(rig.ports.error) and rig.chip.chance(0.3))
        await rig.slower.cycles(random.randrange(30))
        await rig.reset(random.choice([rig.writer, rig.writer, rig.reader]), random.choice([1, 3]))
        if rig.chip.chance(0.7):  # or else the next reset may come before this one is over
            await rig.settle()
            rig.send(3)
            await rig.deliver_the_last()

    def is_from(frame, sent):
        is_cut_short = len(frame) > width and sent.startswith(frame[:-width])
        return frame == sent or is_cut_short

    remaining = iter(rig.good)
    for frame in rig.received:
        assert any(is_from(frame, sent) for sent in remaining), f"{frame.hex()} is out of place"
    assert len(rig.received) < len(rig.good)


@cocotb.test
async def a_fifo_whose_mac_has_no_clock_stays_empty_and_holds_up_nothing(dut):
    rig = Rig(dut, "transmit", "fast")
    await rig.chip.start()
    rig.mac.dut.rst.value = 0
    await rig.reset(rig.chip)
    await rig.settle()
    for _ in range(3):
        rig.send(rig.ports.capacity)
    await rig.chip.until(lambda: rig.sender.idle, timeout=1000)
    await rig.mac.start()
    await rig.settle()
    rig.send(10)
    await rig.deliver_the_last()
    assert rig.received == rig.good[-1:]
