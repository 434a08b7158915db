"""The NIC moves data rightly, in frames that scapy agrees with."""

import cocotb
import pytest
from scapy.contrib.roce import AETH, BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from rtl.spec.work import Status, Verb
from sim.host import nic as host
from tests.nic import rig
from tests.nic.rig import INBOX, REGION, RKEY, SOURCE, Peer, Traffic, statuses

MESSAGE_VERBS = [Verb.SEND, Verb.SEND_IMM, Verb.WRITE, Verb.WRITE_IMM]


def assert_scapy_agrees(frame):
    """scapy fills in every length and checksum again, and must get the same bytes."""
    end = 14 + Ether(frame)[IP].len
    assert frame[end:] == bytes(max(60 - end, 0))
    packet = Ether(frame[:end])
    del packet[IP].len, packet[IP].chksum, packet[UDP].len, packet[BTH].icrc
    assert bytes(packet) == frame[:end]


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3])
async def messages_of_every_verb_length_and_alignment_arrive(dut, stall):
    nic = await rig.start(dut, stall=stall)
    rig.loop_back(nic)
    mtu, rng = nic.config.mtu, nic.bench.random
    await rig.join(nic, 0, nic.config.qps - 1, timeout=6)
    await rig.join(nic, 2, 5, mtu=256, psn=0xFF_FFE0, timeout=6)
    traffic = Traffic(nic)
    pairs = [(0, nic.config.qps - 1), (nic.config.qps - 1, 0), (2, 5), (5, 2)]
    for length in range(70):
        traffic.add(rng.choice(MESSAGE_VERBS), *rng.choice(pairs), length)
    for verb in MESSAGE_VERBS:
        for length in (0, mtu - 1, mtu, mtu + 1, 2 * mtu):
            traffic.add(verb, *rng.choice(pairs[:2]), length)
        for length in (255, 256, 257, 512, rng.randrange(4096, 5000)):
            traffic.add(verb, *rng.choice(pairs[2:]), length)
    await traffic.check()

    for frame in nic.tx.frames:
        if rig.opcode_of(frame) is not None:
            assert_scapy_agrees(frame)
    counters = await nic.counters()
    assert counters["tx_payload_bytes"] == counters["rx_payload_bytes"] > 0
    assert counters["retransmits"] == counters["rnr_naks_sent"] == counters["rx_overflows"] == 0


@pytest.mark.parametrize("chip", ["fpga", "mtia300"])
def test_nic(chip):
    rig.run(__name__, chip)
