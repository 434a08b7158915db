"""What the port does besides RoCE: ARP, loopback, and dropping the rest."""

from ipaddress import IPv4Address

import cocotb
import pytest
from scapy.contrib.roce import BTH, CNPPadding
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    PEER_IP,
    PEER_MAC,
    REGION,
    SEND_ONLY,
    SOURCE,
    WRITE_ONLY,
    Peer,
    arp_request,
    pause_frame,
    reth,
    statuses,
)

ANOTHERS_ARP = {"hwsrc": "02:00:00:00:00:08", "psrc": "192.0.2.8", "pdst": "192.0.2.9"}
WRITE = reth(REGION, 4) + b"data"
# RC's responses to requests that the NIC never makes, and opcodes of UC, RD, UD and XRC.
OTHER_OPCODES = (0x0D, 0x0E, 0x0F, 0x10, 0x12, 0x2A, 0x2C, 0x4C, 0x64, 0xAC)


@cocotb.test
async def arp_requests_are_answered_even_under_a_pause(dut):
    nic = await rig.start(dut)
    nic.rx.send(pause_frame(0xFFFF))
    nic.rx.send(bytes(arp_request(nic.ipv4)))
    answer = ARP(op="is-at", hwsrc=nic.mac, psrc=nic.ipv4, hwdst=PEER_MAC, pdst=PEER_IP)
    expected = bytes(Ether(src=nic.mac, dst=PEER_MAC) / answer).ljust(60, b"\0")
    assert await Peer(nic).frames(1, timeout=50) == [expected]


@cocotb.test
async def the_host_can_read_who_asked_for_its_address(dut):
    nic = await rig.start(dut)
    assert await nic.registers.read(NicRegisters.ARP_SENDER_IPV4) == 0
    nic.rx.send(bytes(arp_request(nic.ipv4)))
    await Peer(nic).frames(1)
    nic.rx.send(bytes(Ether(dst="ff:ff:ff:ff:ff:ff", src=nic.mac) / ARP(**ANOTHERS_ARP)))
    await Peer(nic).expect_silence(50)
    assert await nic.registers.read(NicRegisters.ARP_SENDER_MAC) == int(
        PEER_MAC.replace(":", ""), 16
    )
    assert await nic.registers.read(NicRegisters.ARP_SENDER_IPV4) == int(IPv4Address(PEER_IP))


@cocotb.test
async def in_loopback_it_hears_only_itself(dut):
    nic = await rig.start(dut)
    message = bytes(range(256)) * 20
    await nic.registers.apply(NicRegisters.LOOPBACK.writes(1))
    await rig.join(nic, 2, 3)
    nic.memory.write(SOURCE, message)
    nic.post(Verb.RECV, 3, INBOX, len(message))
    nic.post(Verb.SEND, 2, SOURCE, len(message))
    for _ in range(40):
        nic.rx.send(bytes(arp_request(nic.ipv4)))
    assert statuses(await nic.poll(2)) == [Status.SUCCESS] * 2
    assert nic.memory.read(INBOX, len(message)) == message
    await Peer(nic).expect_silence(600)

    # This frame is under way when the link comes back, and no part of it may be seen.
    nic.rx.send(bytes(4000))
    await nic.registers.apply(NicRegisters.LOOPBACK.writes(0))
    nic.rx.send(bytes(arp_request(nic.ipv4)))
    await Peer(nic).frames(1)
    counters = await nic.counters()
    assert (counters["arp_replies_sent"], counters["retransmits"]) == (1, 0)
    assert counters["rx_other_frames"] == counters["rx_bad_length"] == 0


@cocotb.test
async def loopback_begins_only_between_frames(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(mtu=None)
    nic.post(Verb.SEND, peer.qp, SOURCE, nic.config.mtu)
    await nic.bench.until(lambda: dut.m_axis_tx_tvalid.value)
    nic.tx.stall = 0.8
    await nic.registers.apply(NicRegisters.LOOPBACK.writes(1))
    data = nic.memory.read(SOURCE, nic.config.mtu)
    assert await peer.frames(1) == [peer.expected(SEND_ONLY, 0, data)]

    nic.tx.stall = 1  # a looped port needs nothing of the link
    nic.post(Verb.SEND, peer.qp)
    await peer.expect_silence(150)
    assert await nic.registers.read(NicRegisters.RX_OTHER_FRAMES) == 1


def junk(peer):
    """Frames that must be dropped, by the counter that they step."""
    nic = peer.nic
    ethernet = Ether(src=PEER_MAC, dst=nic.mac)
    ip = IP(src=PEER_IP, dst=nic.ipv4)
    good = bytes(peer.packet(WRITE_ONLY, 0, WRITE))
    roce = ethernet / ip / UDP(sport=1, dport=4791, chksum=0)
    qpn = nic.qpn_base + peer.qp
    return {
        "rx_other_frames": [
            ethernet / ip / ICMP(),
            ethernet / IPv6(src="2001:db8::2", dst="2001:db8::1") / UDP(dport=4791) / WRITE,
            ethernet / Dot1Q() / Ether(good)[IP],
            arp_request("192.0.2.9"),
            pause_frame(0xFFFF, priority=2),
            b"\2\0\0\0\0\x09" + good[6:],
            peer.packet(WRITE_ONLY, 0, WRITE, ip={"dst": "192.0.2.9"}),
            peer.packet(WRITE_ONLY, 0, WRITE, ip={"flags": "MF"}),
            peer.packet(WRITE_ONLY, 0, WRITE, udp={"dport": 4790}),
        ],
        "rx_bad_length": [
            *(good[:length] for length in (1, 14, 41, 42, 64, len(good) - 1)),
            good + bytes(9000),
            peer.packet(SEND_ONLY, 0, bytes(nic.config.mtu + 24)),
            peer.packet(SEND_ONLY, 0, ip={"len": 0}),
            peer.packet(SEND_ONLY, 0, ip={"len": 0xFFFC}),
            roce / BTH(opcode=SEND_ONLY, dqpn=qpn) / b"nopad",
        ],
        "rx_bad_icrc": [good[:-4] + good[:-5:-1], good[:-5] + b"!" + good[-4:]],
        "rx_unsupported": [
            roce / BTH(opcode=0x81, becn=1, dqpn=qpn) / CNPPadding(),
            *(peer.packet(opcode, 0, WRITE) for opcode in OTHER_OPCODES),
            peer.packet(WRITE_ONLY, 0, WRITE, pkey=0),
            peer.packet(WRITE_ONLY, 0, WRITE, version=1),
            peer.packet(WRITE_ONLY, 0, WRITE, dqpn=nic.qpn_base - 1),
            peer.packet(WRITE_ONLY, 0, WRITE, dqpn=qpn + nic.config.qps),
            peer.packet(WRITE_ONLY, 0, WRITE, udp={"len": 8}),
            peer.packet(WRITE_ONLY, 0, WRITE[:12]),
            peer.packet(SEND_ONLY, 0, padcount=1),
            peer.packet(rig.ACKNOWLEDGE, 0),
            *(peer.packet(rig.ACKNOWLEDGE, 0, bytes([kind, 0, 0, 0])) for kind in (0x40, 0x9F)),
            peer.packet(rig.READ_REQUEST, 0, WRITE[:16], pkey=0),
        ],
        "rx_stray_requests": [
            peer.packet(WRITE_ONLY, 0, WRITE, ip={"src": "192.0.2.3"}),
            peer.packet(WRITE_ONLY, 0, WRITE, dqpn=qpn + 1),
        ],
    }


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3])
async def other_traffic_is_dropped_and_counted(dut, stall):
    nic = await rig.start(dut, stall=stall, port={"pause_round_trip_ns": None})
    peer = await Peer(nic).connect()
    nic.post(Verb.RECV, peer.qp, INBOX, 100)
    kinds = junk(peer)
    frames = [bytes(frame) for kind in kinds.values() for frame in kind]
    nic.bench.random.shuffle(frames)
    for frame in frames:
        nic.rx.send(frame)
    peer.send(WRITE_ONLY, 0, WRITE)

    assert await peer.reply() == (ACK, 0)
    assert nic.write_port.written == [(REGION, 4)]
    assert not nic.completions.received
    counters = await nic.counters()
    assert {name: counters[name] for name in kinds} == {k: len(v) for k, v in kinds.items()}


@cocotb.test
async def fields_that_the_network_or_a_vendor_may_change_are_ignored(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    variants = [
        {"ip": {"tos": 0x6B, "ttl": 1, "id": 77, "flags": 0}},
        {"udp": {"sport": 69, "chksum": 0x1234}},
        {"fecn": 1, "becn": 1, "resv6": 0x10, "migreq": 1, "solicited": 1},
        {"pkey": 0x7FFF},
    ]
    for psn, fields in enumerate(variants):
        peer.send(WRITE_ONLY, psn, WRITE, **fields)
        assert await peer.reply() == (ACK, psn)
    for psn, trailer in enumerate([2, 4, 70], len(variants)):
        nic.rx.send(bytes(peer.packet(WRITE_ONLY, psn, WRITE)) + b"\xff" * trailer)
        assert await peer.reply() == (ACK, psn)
    peer.send(WRITE_ONLY, 7, reth(REGION + 8, 1) + b"xPAD", padcount=3)
    assert await peer.reply() == (ACK, 7)
    assert nic.write_port.written[-1] == (REGION + 8, 1)


@cocotb.test
async def the_longest_frame_fits_even_with_its_fcs(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(mtu=None)
    nic.post(Verb.RECV, peer.qp)
    data = nic.bench.random.randbytes(nic.config.mtu)
    frame = bytes(peer.packet(rig.WRITE_ONLY_IMM, 0, reth(REGION, len(data)) + bytes(4) + data))
    nic.rx.send(frame + bytes(4 + nic.config.width))
    nic.rx.send(frame + bytes(4))
    assert await peer.reply() == (ACK, 0)
    assert nic.memory.read(REGION, len(data)) == data
    counters = await nic.counters()
    assert (counters["rx_bad_length"], counters["rx_packets"]) == (1, 1)


@pytest.mark.block
def test_port():
    rig.run(__name__, "fpga")


@pytest.mark.block
def test_port_at_full_width():
    rig.run(__name__, "mtia300", "arp|other_traffic|fields_that|longest_frame")
