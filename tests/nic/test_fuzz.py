"""Hypothesis mutates frames into the receive path."""

import warnings

import cocotb
import pytest
from cocotb.task import bridge, resume
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import HypothesisSideeffectWarning

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.testbench.launcher import parameters
from tests.nic import rig
from tests.nic.rig import INBOX, REGION, RKEY, SOURCE, Peer, reth

REGION_BYTES = 700
RECEIVE_BYTES = 600
ALLOWED = [range(REGION, REGION + REGION_BYTES), range(INBOX, INBOX + RECEIVE_BYTES)]
FULL = bytes(range(256))
# Each fills its buffer to the last byte, so that a small slip is outside.
MESSAGES = [
    [(rig.SEND_FIRST, FULL), (rig.SEND_MIDDLE, FULL), (rig.SEND_LAST_IMM, bytes(4 + 88))],
    [
        (rig.WRITE_FIRST, reth(REGION, REGION_BYTES) + FULL),
        (rig.WRITE_MIDDLE, FULL),
        (rig.WRITE_LAST, bytes(188)),
    ],
    [(rig.WRITE_ONLY_IMM, reth(REGION + REGION_BYTES - 5, 5) + bytes(4 + 5))],
    [(rig.SEND_ONLY, b"")],
    [(rig.ACKNOWLEDGE, b"\x1f\0\0\0")],
    [(rig.ACKNOWLEDGE, b"\x60\0\0\0")],
]

PLACES = st.sampled_from([42, 42, 42, 43, 60, 61, 65, 68, 69]) | st.integers(0, 90)
MUTATIONS = st.fixed_dictionaries(
    {
        "frame": st.integers(0, 8),
        "flips": st.lists(
            st.tuples(PLACES, st.sampled_from([0, 1, 2, 4, 16, 128, 255])), min_size=1, max_size=2
        ),
        "growth": st.sampled_from([0] * 10 + [-330, -70, -8, -4, -4, -1, 1, 4, 4, 8, 256, 5000]),
        "mend": st.sampled_from([True, True, True, False]),
        "copies": st.sampled_from([1, 1, 1, 0, 2]),
    }
)


def mended(frame):
    """With the lengths and the ICRC that let a mutant past the first checks."""
    frame[16:18] = (len(frame) - 14).to_bytes(2, "big")
    frame[38:40] = (len(frame) - 34).to_bytes(2, "big")
    return rig.with_icrc(frame)


def mutate(frame, flips, growth, mend):
    frame = bytearray(frame)
    for place, bits in flips:
        frame[place % len(frame)] ^= bits
    frame = frame[: max(len(frame) + growth, 1)].ljust(len(frame) + growth, b"\x77")
    return bytes(mended(frame) if mend and len(frame) >= 58 else frame)


async def trial(victim, bystander, messages, mutations):
    nic = victim.nic
    await victim.connect()
    nic.write_port.written.clear()
    tags = {nic.post(Verb.RECV, victim.qp, INBOX, RECEIVE_BYTES) for _ in range(2)}
    tags.add(nic.post(Verb.SEND, victim.qp, SOURCE, 4))
    await nic.posted()

    frames, psn = [], 0
    for opcode, body in (packet for message in messages for packet in message):
        frames.append([bytes(victim.packet(opcode, psn * (opcode != rig.ACKNOWLEDGE), body))])
        psn += opcode != rig.ACKNOWLEDGE
    for change in mutations:
        copies = frames[change["frame"] % len(frames)]
        copies[:] = [
            mutate(frame, change["flips"], change["growth"], change["mend"]) for frame in copies
        ] * change["copies"]
    for frame in (frame for copies in frames for frame in copies):
        nic.rx.send(frame)

    # The bystander's peer has an address that no mutant can reach, so its QP must be untouched.
    expected = (await nic.read_qp(bystander.qp)).expected_psn
    good = nic.post(Verb.RECV, bystander.qp, INBOX, 4)
    await nic.posted()
    bystander.send(rig.SEND_ONLY, expected, b"good", ip={"src": "10.9.8.7"})
    await nic.bench.until(lambda: any(c.tag.entry == good for c in nic.completions.received[-4:]))
    assert nic.memory.read(INBOX, 4) == b"good"
    for address, length in nic.write_port.written:
        assert any(address in allowed and address + length <= allowed.stop for allowed in ALLOWED)

    state = (await nic.read_qp(victim.qp)).state
    await victim.connect()
    done = {completion.tag.entry: completion.status for completion in await nic.poll(4, timeout=1)}
    assert set(done) == {good, *tags}
    assert done[good] == Status.SUCCESS
    return state


@cocotb.test
async def mutants_neither_hang_it_nor_write_outside_a_buffer(dut):
    nic = await rig.start(dut)
    await nic.register_region(RKEY, REGION, REGION_BYTES)
    victim, bystander = Peer(nic, 1), Peer(nic, 0)
    await nic.connect(0, peer_mac=rig.PEER_MAC, peer_ipv4="10.9.8.7", peer_qpn=2)
    states = []
    # cocotb loads pytest's plugins but starts no session, so Hypothesis thinks it is too early.
    warnings.simplefilter("ignore", HypothesisSideeffectWarning)

    @settings(
        max_examples=parameters()["examples"],
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a failure leaves the NIC in no state for shrinking
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.lists(st.sampled_from(MESSAGES), min_size=1, max_size=3),
        st.lists(MUTATIONS, min_size=1, max_size=2),
    )
    def survives(messages, mutations):
        states.append(resume(trial)(victim, bystander, messages, mutations))

    await bridge(survives)()
    counters = await nic.counters()
    dut._log.info(f"{states.count(QpState.ERROR)} of {len(states)} trials failed their QP")
    assert set(states) == {QpState.READY, QpState.ERROR}
    reached = ("bad_icrc", "bad_length", "other_frames", "unsupported", "out_of_sequence")
    assert all(counters[f"rx_{name}"] for name in reached), counters


@pytest.mark.block
@pytest.mark.parametrize(("build", "examples"), [("fpga", 150), ("mtia300", 100)])
def test_fuzz(build, examples):
    rig.run(__name__, build, examples=examples)
