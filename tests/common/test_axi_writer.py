import random

import pytest

from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AxiResponse
from tests.common.cycles import Sink, Source, check_burst, run, to_beats

BASE = (1 << 40) - 8192  # so that addresses carry into their high bits


def write(dut, commands, *, rng, stall=0, data_stall=None, latency=3, bad=range(0)):
    """Runs (address, length, lane) commands and checks them; returns the W and done sinks."""
    width = dut.axi.signature.width
    source = Source(dut.command, rng, stall)
    data = Source(dut.data, rng, stall if data_stall is None else data_stall)
    expected, ends = [], []
    for index, (address, length, lane) in enumerate(commands):
        command = {"address": BASE + address, "length": length, "lane": lane, "user": index}
        source.queue.append((0, command))
        payload = rng.randbytes(length)
        if length:
            data.queue += [(0, {"data": word}) for word in to_beats(payload, lane, width, rng)]
        expected += enumerate(payload, address)
        ends.append(len(expected))
    aw, w = Sink(dut.axi.aw, rng, stall), Sink(dut.axi.w, rng, stall)
    b, done = Source(dut.axi.b, rng, stall), Sink(dut.done, rng, stall * 1.5)
    written, bytes_by_burst = [], [0]
    used = 0

    def serve(ctx, cycle):
        nonlocal used
        assert ctx.get(dut.axi.b.ready)
        if w.taken and not w.taken[-1].last and w.cycles[-1] != cycle:
            assert w.offer is not None, "a burst started before all its data was there"
        if done.cycles and done.cycles[-1] == cycle:
            assert bytes_by_burst[-1 - len(b.queue)] >= ends[len(done.taken) - 1]
        while aw.taken and len(w.taken) > used + aw.taken[0].len:
            burst = aw.taken.pop(0)
            check_burst(burst, width)
            first, failed = burst.addr - BASE, False
            for index, beat in enumerate(w.taken[used : used + burst.len + 1]):
                assert beat.last == (index == burst.len) and beat.strb
                at = first + index * width
                failed |= at in bad
                for lane, byte in enumerate(beat.data.to_bytes(width, "little")):
                    if beat.strb >> lane & 1:
                        written.append((at + lane, byte))
            used += burst.len + 1
            bytes_by_burst.append(len(written))
            response = AxiResponse.DECERR if failed else AxiResponse.OKAY
            b.queue.append((cycle + latency, {"resp": response}))

    ends_of_streams = [source, data, aw, w, b, done]
    run(dut, ends_of_streams, until=lambda: len(done.taken) == len(commands), each_cycle=serve)

    assert written == expected
    assert not data.queue
    for index, (report, (address, length, _)) in enumerate(zip(done.taken, commands, strict=True)):
        beats = range(address - address % width, address + length, width) if length else ()
        assert (report.user, report.error) == (index, any(at in bad for at in beats))
    return w, done


def random_commands(rng, width):
    commands = [
        (
            rng.randrange(16384),
            rng.randint(0, width * rng.choice([0, 1, 3, 40])),
            rng.randrange(width),
        )
        for _ in range(50)
    ]
    return [*commands, (8191, 2, 0), (4096 - width, 40 * width, 1), (4096, 0, 0), (0, 1, width - 1)]


@pytest.mark.parametrize("stall", [0, 0.6])
@pytest.mark.parametrize(("width", "buffer_beats"), [(8, 16), (16, 32), (128, 128)])
def test_writes_exactly_the_bytes_of_any_run_and_reports_in_order(width, buffer_beats, stall):
    rng = random.Random(width)
    dut = AxiWriter(width, buffer_beats=buffer_beats, burst_depth=4, length_bits=14, user=8)
    write(dut, random_commands(rng, width), rng=rng, stall=stall, bad=range(4096, 4097))


def test_data_that_is_already_aligned_needs_no_aligner():
    rng = random.Random(1)
    commands = [(address, length, address % 16) for address, length, _ in random_commands(rng, 16)]
    write(AxiWriter(16, user=8, realign=False), commands, rng=rng, stall=0.3)


def test_slow_data_leaves_no_gap_inside_a_burst():
    write(AxiWriter(8, user=1), [(3, 900, 6)], rng=random.Random(2), data_stall=0.8)


@pytest.mark.parametrize("beats", [4, 64])
def test_latency_is_hidden_and_a_command_loses_at_most_a_cycle(beats):
    rng = random.Random(3)
    count = 1024 // beats // 2
    commands = [(rng.randrange(8192), beats * 64, rng.randrange(64)) for _ in range(count)]
    w, done = write(AxiWriter(64, burst_depth=128, user=8), commands, rng=rng, latency=285)
    assert w.cycles[-1] <= count * (beats + 2) + 32 + 16  # a burst is stored before it starts
    assert done.cycles[-1] <= w.cycles[-1] + 285 + 8
