"""Every message is delivered exactly once, whatever the link does to its packets."""

import cocotb
import pytest

from rtl.spec.work import Verb
from tests.nic import rig
from tests.nic.rig import NAK_SEQUENCE, RNR_NAK, Traffic


def corrupt(frame, rng):
    """Flips a bit that the ICRC covers, or one of the ICRC."""
    end = 14 + int.from_bytes(frame[16:18], "big")
    damaged = bytearray(frame)
    damaged[rng.choice([42, 43, *range(47, end)])] ^= 1 << rng.randrange(8)
    return bytes(damaged)


HARMS = {
    "drop": lambda frame, rng: [],
    "duplicate": lambda frame, rng: [frame, frame],
    "corrupt": lambda frame, rng: [corrupt(frame, rng)],
}


async def exchange(nic, cable, harms, *, late_receives=False):
    """Three messages across the PSN wrap. `harms` says what befalls which frames, by number."""
    await rig.join(nic, 0, 1, psn=0xFF_FFFD, mtu=256, timeout=1)
    frames = []

    def impair(frame):
        frames.append(frame)
        harm = harms.get(len(frames) - 1)
        return HARMS[harm](frame, nic.bench.random) if harm else [frame]

    cable.impair = impair
    traffic = Traffic(nic, receives_after=500 if late_receives else 0)
    traffic.add(Verb.SEND_IMM, 0, 1, 515)
    traffic.add(Verb.WRITE, 0, 1, 30)
    traffic.add(Verb.WRITE_IMM, 0, 1, 257)
    completed = len(nic.completions.received)
    await traffic.check()
    await nic.bench.until(lambda: nic.rx.idle and nic.bench.cycle > nic.tx.cycles[-1] + 150)
    assert len(nic.completions.received) == completed + 5
    return frames


def syndromes(frames):
    return {frame[54] for frame in frames if rig.opcode_of(frame) == rig.ACKNOWLEDGE}


@cocotb.test
@cocotb.parametrize(first=["nothing", "gap", "last_ack", "no_receive"])
async def harming_any_one_frame_changes_nothing(dut, first):
    """A `first` mishap brings NAKs and retransmissions, which are then harmed in their turn."""
    nic = await rig.start(dut)
    cable = rig.loop_back(nic)
    clean = await exchange(nic, cable, {})
    earlier = {"gap": {1: "drop"}, "last_ack": {len(clean) - 1: "drop"}}.get(first, {})
    late = first == "no_receive"
    frames = await exchange(nic, cable, earlier, late_receives=late)
    assert (NAK_SEQUENCE in syndromes(frames)) == (first == "gap")
    assert (RNR_NAK | 1 in syndromes(frames)) == late
    assert (len(frames) > len(clean)) == (first != "nothing")

    for number in range(max(earlier, default=-1) + 1, len(frames)):
        for harm in HARMS:
            harmed = await exchange(nic, cable, earlier | {number: harm}, late_receives=late)
            assert len(harmed) > number
    assert (await nic.counters())["rx_bad_icrc"] > 0


@cocotb.test
@cocotb.parametrize(stall=[0, 0.2])
async def many_qps_survive_loss_duplication_reordering_and_corruption(dut, stall):
    nic = await rig.start(dut, stall=stall)
    rng, held = nic.bench.random, []

    def impair(frame):
        if rig.opcode_of(frame) is None:  # a PFC frame, which crosses no switch
            return [frame]
        harm = rng.choices([*HARMS, "delay", None], [4, 2, 1, 2, 91])[0]
        if harm == "delay":
            held.append(frame)
            return []
        arriving = HARMS[harm](frame, rng) if harm else [frame]
        return [*arriving, held.pop()] if held and rng.random() < 0.2 else arriving

    rig.loop_back(nic, impair=impair)
    for qp in range(0, 8, 2):
        await rig.join(nic, qp, qp + 1, psn=0xFF_FFE8, mtu=256, timeout=1)
    traffic = Traffic(nic)
    for _ in range(120):
        qp = rng.randrange(8)
        traffic.add(rng.choice(rig.MESSAGE_VERBS), qp, qp ^ 1, rng.choice([0, 60, 700, 4200]))
    await traffic.check(timeout=400_000)
    counters = await nic.counters()
    assert counters["tx_payload_bytes"] == counters["rx_payload_bytes"]
    assert counters["sequence_naks_sent"] > 10
    assert counters["rx_duplicates"] > 10


@pytest.mark.block
def test_loss():
    rig.run(__name__, "fpga")


@pytest.mark.block
def test_loss_at_full_width():
    rig.run(__name__, "mtia300", "many_qps.*stall=0$")
