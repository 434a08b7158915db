"""What the port does besides RoCE: ARP, PFC, and dropping the rest."""

from ipaddress import IPv4Address
from itertools import pairwise

import cocotb
from scapy.contrib.mac_control import MACControlClassBasedFlowControl as ClassPause
from scapy.contrib.roce import BTH, CNPPadding
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from sim.testbench.ethernet import bytes_per_cycle, wire_bytes
from sim.testbench.memory import Bandwidth, Tier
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
    reth,
    statuses,
)

PFC_MAC = "01:80:c2:00:00:01"
ANOTHERS_ARP = {"hwsrc": "02:00:00:00:00:08", "psrc": "192.0.2.8", "pdst": "192.0.2.9"}
WRITE = reth(REGION, 4) + b"data"
# RC's responses to requests that the NIC never makes, and opcodes of UC, RD, UD and XRC.
OTHER_OPCODES = (0x0D, 0x0E, 0x0F, 0x10, 0x12, 0x2A, 0x2C, 0x4C, 0x64, 0xAC)


def pause_frame(quanta, priority=3):
    fields = {f"c{priority}_enabled": 1, f"c{priority}_pause_time": quanta}
    return bytes(Ether(src=PEER_MAC, dst=PFC_MAC) / ClassPause(**fields))


def pause_time(frame):
    """Of a PFC frame from the NIC, for priority 3; None for any other frame."""
    if frame[12:14] != b"\x88\x08":
        return None
    quanta = Ether(frame)[ClassPause].c3_pause_time
    assert frame == pause_frame(quanta)[:6] + frame[6:12] + pause_frame(quanta)[12:60]
    return quanta


def quantum_cycles(nic):
    return 64 / bytes_per_cycle(nic.bench, nic.gbit_per_s)


def arp_request(address):
    return Ether(src=PEER_MAC, dst="ff:ff:ff:ff:ff:ff") / ARP(
        hwsrc=PEER_MAC, psrc=PEER_IP, pdst=address
    )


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
async def a_pause_lasts_its_quanta_or_until_released(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    for quanta in (round(1000 / quantum_cycles(nic)), 0xFFFF):
        nic.rx.send(pause_frame(quanta))
        paused = nic.bench.cycle
        nic.post(Verb.SEND, peer.qp, SOURCE, 1)
        if quanta == 0xFFFF:
            await nic.bench.cycles(1000)
            nic.rx.send(pause_frame(0))
        await peer.frames(1)
        assert 1000 <= nic.tx.cycles[-1] - paused < 1050


@cocotb.test
async def the_ack_timer_holds_during_a_pause(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(timeout=1, retries=0)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await peer.frames(1)
    nic.rx.send(pause_frame(0xFFFF))
    await nic.bench.cycles(rig.cycles(nic.bench, 40))
    assert not nic.completions.received
    nic.rx.send(pause_frame(0))
    assert statuses(await nic.poll()) == [Status.RETRY_EXCEEDED]


@cocotb.test
async def it_keeps_receiving_while_its_acks_are_paused(dut):
    """Otherwise two NICs that paused each other would wait for ever."""
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.rx.send(pause_frame(0xFFFF))
    for psn in range(150):
        peer.send(WRITE_ONLY, psn, WRITE)
    await nic.bench.until(lambda: len(nic.write_port.written) == 150)
    nic.rx.send(pause_frame(0))
    await rig.settle(nic)
    assert len(nic.tx.frames) < 40
    assert rig.psn_of(nic.tx.frames[-1]) == 149


class Gate(Bandwidth):
    open = False

    def take(self, cycle, count):
        return self.open


async def flood(nic, frame, *, pauses):
    """Repeats a frame as fast as link and port allow, as a switch 0.5 us away."""
    delay, rate = rig.cycles(nic.bench, 0.5), bytes_per_cycle(nic.bench, nic.gbit_per_s)
    now, sent = nic.bench.cycle, 0
    heard, paused_until = 0, 0
    while heard < pauses or not nic.rx.idle:
        assert nic.bench.cycle < 30_000
        while heard < len(nic.tx.frames) and nic.tx.cycles[heard] + delay <= nic.bench.cycle:
            if (quanta := pause_time(nic.tx.frames[heard])) is not None:
                paused_until = nic.bench.cycle + quanta * quantum_cycles(nic)
            heard += 1
        if nic.bench.cycle < paused_until:
            now = max(now, nic.bench.cycle)
        elif now <= nic.bench.cycle + 1:
            now += max(wire_bytes(frame) / rate, -(-len(frame) // nic.config.width))
            nic.rx.send(frame, now + delay)
            sent += 1
        await nic.bench.cycles(1)
    return sent


@cocotb.test
@cocotb.parametrize(payload=[8, 1024])
async def pfc_loses_nothing_when_memory_stops(dut, payload):
    """8 bytes make a frame of 66, which wastes the most of a wide buffer."""
    gate = Gate()
    nic = await rig.start(dut, tiers=[Tier(latency=20, writes=gate)])
    await nic.registers.apply(NicRegisters.PFC_PAUSE_TIME.writes(round(600 / quantum_cycles(nic))))
    peer = await Peer(nic).connect(mtu=1024)
    for psn in range(2):  # all else queues behind these
        peer.send(WRITE_ONLY, psn, WRITE, ackreq=0)
    await rig.settle(nic)
    duplicate = bytes(peer.packet(SEND_ONLY, 0, bytes(payload)))
    sent = await flood(nic, duplicate, pauses=8)

    times = [(pause_time(f), cycle) for f, cycle in zip(nic.tx.frames, nic.tx.cycles, strict=True)]
    assert all(quanta for quanta, _ in times)
    assert all(200 < b - a < 400 for (_, a), (_, b) in pairwise(times))
    counters = await nic.counters()
    assert counters["rx_pausing_cycles"] > 2000
    assert (counters["rx_overflows"], counters["rx_packets"]) == (0, sent + 2)

    gate.open = True
    await nic.bench.until(lambda: pause_time(nic.tx.frames[-1]) == 0)


@cocotb.test
async def without_pfc_an_overflow_drops_whole_packets_and_is_recovered(dut):
    slow = Tier(latency=20, writes=Bandwidth(2))
    nic = await rig.start(dut, tiers=[slow], port={"pause_round_trip_ns": None})
    rig.loop_back(nic)
    await rig.join(nic, 0, 1, timeout=5)
    traffic = rig.Traffic(nic)
    traffic.add(Verb.WRITE, 0, 1, 2 * nic.config.rx_buffer_bytes)
    await traffic.check(timeout=200_000)
    assert (await nic.counters())["rx_overflows"] > 0


def test_port():
    rig.run(__name__, "fpga")


def test_port_at_full_width():
    rig.run(__name__, "mtia300", "arp|other_traffic|fields_that|pause_lasts|pfc_loses")
