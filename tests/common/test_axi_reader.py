import random

import pytest

from rtl.common.axi_reader import AxiReader
from rtl.common.buses import AxiResponse
from tests.common.cycles import Sink, Source, check_burst, payload_of, run, to_packets

BASE = (1 << 40) - 8192  # so that addresses carry into their high bits
SIZE = 32768


def read(dut, commands, *, rng, stall=0, latency=3, bad=range(0), interval=0):
    """Runs (address, length, lane) commands, checks what comes back, and returns its sink."""
    width = dut.axi.signature.width
    memory = rng.randbytes(SIZE)
    source = Source(dut.command, rng, stall)
    for index, (address, length, lane) in enumerate(commands):
        command = {"address": BASE + address, "length": length, "lane": lane, "user": index}
        source.queue.append((index * interval, command))
    ar, r = Sink(dut.axi.ar, rng, stall), Source(dut.axi.r, rng, stall / 4)
    sink = Sink(dut.data, rng, stall)
    fetched = []

    def serve(ctx, cycle):
        assert ctx.get(dut.axi.r.ready)
        while ar.taken:
            burst = ar.taken.pop()
            check_burst(burst, width)
            for beat in range(burst.len + 1):
                at = burst.addr - BASE + beat * width
                fetched.append(at)
                answer = {
                    "data": int.from_bytes(memory[at : at + width], "little"),
                    "resp": AxiResponse.SLVERR if at in bad else AxiResponse.OKAY,
                    "last": beat == burst.len,
                }
                r.queue.append((cycle + latency, answer))

    def finished():
        return sink.taken and sink.taken[-1].last and sink.taken[-1].user == len(commands) - 1

    run(dut, [source, ar, r, sink], until=finished, each_cycle=serve)

    needed = []
    for index, (packet, command) in enumerate(zip(to_packets(sink.taken), commands, strict=True)):
        address, length, lane = command
        beats = range(address - address % width, address + length, width)
        needed += beats
        assert payload_of(packet, lane, length, width) == memory[address : address + length]
        assert {beat.user for beat in packet} == {index}
        errors = [beat.error for beat in packet]
        assert errors == sorted(errors)
        assert errors[-1] == any(at in bad for at in beats)
    assert fetched == needed
    return sink


@pytest.mark.parametrize("stall", [0, 0.6])
@pytest.mark.parametrize(("width", "buffer_beats"), [(8, 8), (16, 64), (128, 256)])
def test_reads_exactly_the_beats_of_any_run_and_reports_errors(width, buffer_beats, stall):
    rng = random.Random(width)
    commands = [
        (rng.randrange(16384), rng.randint(1, width * rng.choice([1, 3, 50])), rng.randrange(width))
        for _ in range(40)
    ]
    commands += [(8191, 2, 0), (4096 - width, 3 * width, 1), (0, 1, width - 1)]
    dut = AxiReader(width, buffer_beats=buffer_beats, command_depth=4, length_bits=14, user=8)
    read(dut, commands, rng=rng, stall=stall, bad=range(4096, 4097))


def test_the_longest_length_fits_in_bursts_of_256_beats():
    dut = AxiReader(8, buffer_beats=2048, length_bits=12, user=1)
    read(dut, [(2047, 4095, 2)], rng=random.Random(1))


def test_latency_is_hidden_and_a_command_loses_at_most_a_cycle():
    rng = random.Random(2)
    commands = [(rng.randrange(8192), 32 * 64, rng.randrange(64)) for _ in range(30)]
    sink = read(AxiReader(64, user=8), commands, rng=rng, latency=285)
    assert sink.cycles[-1] - sink.cycles[0] <= 30 * (33 + 1)


def test_a_short_command_every_16_cycles_never_waits():
    commands = [(64 * index + 5, 64, 0) for index in range(64)]
    sink = read(AxiReader(64, user=8), commands, rng=random.Random(3), latency=285, interval=16)
    assert sink.cycles[-1] - sink.cycles[0] == 63 * 16
