# amaranth: UnusedElaboratable=no
import random
from itertools import product

import pytest

from rtl.common.aligner import Aligner
from tests.common.cycles import Sink, Source, payload_of, run, to_beats, to_packets


def check_packets(width, cases, stall, rng):
    dut = Aligner(width, user=16)
    payloads = [rng.randbytes(length) for _, _, length in cases]
    beats = []
    for index, ((from_lane, to_lane, length), payload) in enumerate(
        zip(cases, payloads, strict=True)
    ):
        words = to_beats(payload, from_lane, width, rng)
        route = {"from_lane": from_lane, "to_lane": to_lane, "user": index}
        beats += [route | {"data": word} for word in words]
        beats[-1] |= {"last": 1, "last_lane": (from_lane + length - 1) % width}
    sink = Sink(dut.o, rng, stall)
    run(
        dut,
        [Source(dut.i, rng, stall, beats), sink],
        until=lambda: sink.taken and sink.taken[-1].last and sink.taken[-1].user == len(cases) - 1,
    )

    for index, (packet, (_, lane, length)) in enumerate(
        zip(to_packets(sink.taken), cases, strict=True)
    ):
        assert payload_of(packet, lane, length, width) == payloads[index]
        assert packet[-1].last_lane == (lane + length - 1) % width
        assert {beat.user for beat in packet} == {index}
    if not stall:
        assert sink.cycles[-1] <= len(beats) + len(cases) + 5


def test_every_pair_of_lanes_and_every_short_length():
    check_packets(8, list(product(range(8), range(8), range(1, 18))), 0, random.Random(1))


@pytest.mark.parametrize("stall", [0, 0.4])
@pytest.mark.parametrize("width", [8, 16, 32, 64, 128])
def test_random_packets_keep_their_bytes_and_lose_at_most_a_cycle(width, stall):
    rng = random.Random(width)
    cases = [
        (rng.randrange(width), rng.randrange(width), rng.randint(1, 4 * width)) for _ in range(60)
    ]
    check_packets(width, cases, stall, rng)


@pytest.mark.parametrize("width", [4, 24, 256])
def test_an_unsupported_width_is_refused(width):
    with pytest.raises(ValueError, match="width"):
        Aligner(width)
