"""Every bit of every address, key, number and length reaches its place, and every carry ripples."""

import random
from ipaddress import IPv4Address

import cocotb
import pytest
from scapy.contrib.roce import AETH
from scapy.layers.l2 import ARP, Ether

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    NAK_ACCESS,
    NAK_INVALID,
    PSN_MASK,
    REGION,
    RKEY,
    SEND_FIRST,
    SOURCE,
    WRITE_FIRST,
    WRITE_MIDDLE,
    WRITE_ONLY,
    Peer,
    reth,
    statuses,
)

FULL = bytes(range(256))
with_patterns = cocotb.parametrize(seed=range(3), inverted=[False, True])


class Pattern:
    """Random values. Those of an `inverted` pattern are the complements of the plain one's."""

    def __init__(self, seed, inverted):
        self._random = random.Random(seed)
        self._inverted = inverted

    def number(self, bits):
        return self._random.getrandbits(bits) ^ self._inverted * (2**bits - 1)

    def bytes(self, count):
        return self.number(8 * count).to_bytes(count, "big")

    def mac(self):
        return self.bytes(6).hex(":")

    def ipv4(self):
        return str(IPv4Address(self.number(32)))


async def start(dut, pattern):
    """A NIC and a peer, all of whose addresses come from the pattern."""
    nic = await rig.start(dut, mac=pattern.mac(), ipv4=pattern.ipv4(), qpn_base=pattern.number(24))
    qp = pattern.number(16) % nic.config.qps
    peer = Peer(nic, qp, mac=pattern.mac(), ipv4=pattern.ipv4(), qpn=pattern.number(24))
    peer.traffic_class = pattern.number(8)
    await nic.registers.apply(NicRegisters.TRAFFIC_CLASS.writes(peer.traffic_class))
    return nic, peer


def post(peer, pattern, verb, address, length, **fields):
    """Returns the request's tag, which has all 24 bits in use."""
    tag = {"entry": pattern.number(16), "engine": pattern.number(8)}
    request = {"verb": verb, "qp": peer.qp, "local_address": address, "length": length}
    peer.nic.doorbell.send(tag=tag, **request, **fields)
    return tag


def tag_of(completion):
    return {"entry": completion.tag.entry, "engine": completion.tag.engine}


@cocotb.test
@with_patterns
async def every_field_of_a_request_reaches_the_wire(dut, seed, inverted):
    pattern = Pattern(seed, inverted)
    nic, peer = await start(dut, pattern)
    psn = pattern.number(24)
    await peer.connect(send_psn=psn)
    messages = [
        (Verb.SEND_IMM, [SEND_FIRST, rig.SEND_LAST_IMM]),
        (Verb.WRITE_IMM, [WRITE_FIRST, rig.WRITE_LAST_IMM]),
        (Verb.WRITE_IMM, [rig.WRITE_ONLY_IMM]),
    ]
    for verb, opcodes in messages:
        source, target, rkey, immediate = map(pattern.number, (64, 64, 32, 32))
        data = pattern.bytes(256 * (len(opcodes) - 1) + 1 + pattern.number(8))
        nic.memory.write(source, data)
        fields = {"remote_address": target, "rkey": rkey, "immediate": immediate}
        tag = post(peer, pattern, verb, source, len(data), **fields)
        for index, opcode in enumerate(opcodes):
            is_last = opcode == opcodes[-1]
            body = reth(target, len(data), rkey) if verb == Verb.WRITE_IMM and not index else b""
            body += immediate.to_bytes(4, "big") * is_last + data[256 * index :][:256]
            assert await peer.frames(1) == [
                peer.expected(opcode, psn + index, body, ackreq=is_last)
            ]
        report = await nic.read_qp(peer.qp)
        assert (report.unacked_psn, report.next_psn) == (psn, psn + len(opcodes))

        psn += len(opcodes)
        peer.answer(ACK, psn - 1)
        [done] = await nic.poll()
        assert (tag_of(done), done.status, done.verb, done.qp) == (tag, 0, verb, peer.qp)
        assert (done.length, done.has_immediate, done.immediate) == (len(data), 0, 0)

    if rig.build().extended:
        flag, rkey, value = map(pattern.number, (64, 32, 32))
        fields = {"signals": 1, "flag_address": flag, "flag_rkey": rkey, "immediate": value}
        post(peer, pattern, Verb.WRITE, 0, 0, **fields)
        body = reth(flag, 4, rkey) + value.to_bytes(4, "little")
        assert await peer.frames(1) == [peer.expected(WRITE_ONLY, psn, body)]


@cocotb.test
@with_patterns
async def every_field_of_a_packet_reaches_memory_and_the_completion(dut, seed, inverted):
    pattern = Pattern(seed, inverted)
    nic, peer = await start(dut, pattern)
    psn = pattern.number(24)
    await peer.connect(receive_psn=psn)
    messages = [
        [SEND_FIRST, rig.SEND_LAST_IMM],
        [WRITE_FIRST, rig.WRITE_LAST_IMM],
        [rig.WRITE_ONLY_IMM],
    ]
    for msn, opcodes in enumerate(messages, 1):
        writes = opcodes[0] != SEND_FIRST
        buffer, room, region, rkey, immediate = map(pattern.number, (64, 31, 64, 32, 32))
        data = pattern.bytes(256 * (len(opcodes) - 1) + 1 + pattern.number(8))
        tag = post(peer, pattern, Verb.RECV, buffer, room)
        await nic.register_region(rkey, region, len(data))
        for index, opcode in enumerate(opcodes):
            is_last = opcode == opcodes[-1]
            body = reth(region, len(data), rkey) if writes and not index else b""
            body += immediate.to_bytes(4, "big") * is_last + data[256 * index :][:256]
            peer.send(opcode, psn + index, body, ackreq=is_last)

        psn += len(opcodes)
        ack = bytes(AETH(syndrome=ACK, msn=msn))
        assert await peer.frames(1) == [peer.expected(rig.ACKNOWLEDGE, psn - 1, ack, ackreq=False)]
        [done] = await nic.poll()
        assert (tag_of(done), done.status, done.verb, done.qp) == (tag, 0, Verb.RECV, peer.qp)
        assert (done.length, done.has_immediate, done.immediate) == (len(data), 1, immediate)
        assert nic.memory.read(region if writes else buffer, len(data)) == data
        assert (await nic.read_qp(peer.qp)).expected_psn == psn

    nic.write_port.written.clear()
    for outside in (region - 1, region + 1):
        peer.send(WRITE_ONLY, psn, reth(outside, len(data), rkey) + data)
        assert await peer.reply() == (NAK_ACCESS, psn)
        await peer.connect(receive_psn=psn)
    assert not nic.write_port.written


@cocotb.test
@with_patterns
async def every_field_of_an_arp_request_is_answered(dut, seed, inverted):
    pattern = Pattern(seed, inverted)
    nic, peer = await start(dut, pattern)
    question = ARP(hwsrc=peer.mac, psrc=peer.ipv4, hwdst=pattern.mac(), pdst=nic.ipv4)
    nic.rx.send(bytes(Ether(src=pattern.mac(), dst=nic.mac) / question))
    answer = ARP(op="is-at", hwsrc=nic.mac, psrc=nic.ipv4, hwdst=peer.mac, pdst=peer.ipv4)
    assert await peer.frames(1) == [bytes(Ether(src=nic.mac, dst=peer.mac) / answer) + bytes(18)]
    mac = await nic.registers.read(NicRegisters.ARP_SENDER_MAC)
    ipv4 = await nic.registers.read(NicRegisters.ARP_SENDER_IPV4)
    assert (mac.to_bytes(6, "big").hex(":"), str(IPv4Address(ipv4))) == (peer.mac, peer.ipv4)


@cocotb.test
@cocotb.parametrize(ipv4=["255.255.255.255", "255.255.0.1", "0.0.0.1"])
async def the_ip_checksum_is_right_wherever_its_sum_carries(dut, ipv4):
    """The peer's address moves the checksum through zero, where the last carry comes and goes."""
    nic = await rig.start(dut, ipv4=ipv4)
    peer = Peer(nic, ipv4="255.255.0.0")
    checksum = int.from_bytes(peer.expected(rig.SEND_ONLY, 0, b"")[24:26], "big")
    for low_half in (checksum - 1, checksum, checksum + 1, 0xFFFF):
        peer.ipv4 = str(IPv4Address(0xFFFF_0000 + low_half))
        await peer.connect()
        nic.post(Verb.SEND, peer.qp)
        assert await peer.frames(1) == [peer.expected(rig.SEND_ONLY, 0, b"")]


@cocotb.test
async def a_message_may_cross_any_power_of_two_in_memory(dut):
    nic = await rig.start(dut)
    rig.loop_back(nic)
    await nic.register_region(RKEY, 0, 2**64 - 1)
    await rig.join(nic, 0, 1, mtu=256, timeout=0)
    length, rng = 260, nic.bench.random
    crossing = [2**bit - rng.randrange(1, 256) for bit in range(10, 64)]
    plain = [REGION + 512 * number for number in range(len(crossing))]
    for sources, targets in ((crossing, plain), (plain, crossing)):
        messages = [rng.randbytes(length) for _ in sources]
        for source, target, data in zip(sources, targets, messages, strict=True):
            nic.memory.write(source, data)
            nic.post(Verb.WRITE, 0, source, length, remote_address=target, rkey=RKEY)
        assert set(statuses(await nic.poll(len(messages)))) == {Status.SUCCESS}
        assert [nic.memory.read(target, length) for target in targets] == messages


@cocotb.test
async def a_message_may_cross_any_power_of_two_in_its_psns(dut):
    nic = await rig.start(dut)
    rig.loop_back(nic)
    for bit in range(1, 25):
        first = 2**bit - 1
        await rig.join(nic, 0, 0, psn=first, mtu=256)
        nic.post(Verb.WRITE, 0, SOURCE, 257, remote_address=REGION, rkey=RKEY)
        assert statuses(await nic.poll()) == [Status.SUCCESS]
        second, following = first + 1 & PSN_MASK, first + 2 & PSN_MASK
        assert [rig.psn_of(frame) for frame in nic.tx.frames[-3:]] == [first, second, second]
        report = await nic.read_qp(0)
        assert report.unacked_psn == report.next_psn == report.expected_psn == following
    assert len(nic.tx.frames) == 3 * 24


@cocotb.test
async def a_long_message_is_counted_and_acknowledged_to_its_end(dut):
    nic = await rig.start(dut)
    rig.loop_back(nic)
    await rig.join(nic, 0, 1, mtu=256)
    traffic, length = rig.Traffic(nic), 2**16 + 300
    traffic.add(Verb.SEND, 0, 1, length)
    await traffic.check()
    counters = await nic.counters()
    assert counters["tx_payload_bytes"] == counters["rx_payload_bytes"] == length
    assert (counters["tx_packets"], counters["acks_sent"]) == (258, 17)


@cocotb.test
async def no_bit_of_a_requests_length_is_lost(dut):
    """Without its top bit, each of these would end at its first packet."""
    nic = await rig.start(dut)
    for length in [*(2**bit + 1 for bit in range(9, 31)), 2**31]:
        peer = await Peer(nic).connect()
        nic.post(Verb.WRITE, peer.qp, SOURCE, length, remote_address=REGION, rkey=RKEY)
        first, second = await peer.frames(2)
        assert (rig.opcode_of(first), first[54:70]) == (WRITE_FIRST, reth(REGION, length))
        assert rig.opcode_of(second) == WRITE_MIDDLE
        peer.answer(ACK, 1)
        await rig.settle(nic, 60)
        await peer.connect()
        assert [(c.status, c.length) for c in await nic.poll()] == [(Status.FLUSHED, length)]
        await rig.settle(nic, 150)


@cocotb.test
async def no_bit_of_a_buffers_or_a_writes_length_is_lost(dut):
    nic = await rig.start(dut)
    peer = Peer(nic)
    for length in (2**bit for bit in range(9, 32)):
        await peer.connect()
        nic.post(Verb.RECV, peer.qp, INBOX, length)
        await nic.register_region(RKEY, REGION, length)
        peer.send(rig.SEND_ONLY, 0, b"fits", ackreq=0)
        peer.send(WRITE_FIRST, 1, reth(REGION, length) + FULL)
        assert await peer.reply() == (ACK, 1)
        assert statuses(await nic.poll()) == [Status.SUCCESS]
        peer.send(rig.WRITE_LAST, 2, b"too soon")
        assert await peer.reply() == (NAK_INVALID, 2)


@cocotb.test
async def every_bit_of_a_key_counts_and_every_slot_has_its_own_region(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    keys = [RKEY + slot for slot in range(nic.config.regions)]
    for slot, key in enumerate(keys):
        await nic.register_region(key, REGION + slot, 1)
    for slot, key in enumerate(keys):
        peer.send(WRITE_ONLY, slot, reth(REGION + slot, 1, key) + b"x")
        assert await peer.reply() == (ACK, slot)
    for bit in range(32):
        await peer.connect()
        peer.send(WRITE_ONLY, 0, reth(REGION, 1, RKEY ^ 1 << bit) + b"x")
        assert await peer.reply() == (NAK_ACCESS, 0)
    assert nic.write_port.written == [(REGION + slot, 1) for slot in range(len(keys))]


def flips(frame, *places):
    """The frame with each one bit flipped. A place is a range of bytes, or a byte and a mask."""
    for place in places:
        for at, mask in [(at, 0xFF) for at in place] if isinstance(place, range) else [place]:
            for bit in (1 << bit for bit in range(8) if mask >> bit & 1):
                yield frame[:at] + bytes([frame[at] ^ bit]) + frame[at + 1 :]


# For each counter, the bits of a RoCE frame which make it step if one is wrong.
HEADER_BITS = {
    NicRegisters.RX_OTHER_FRAMES: [
        range(6),  # the destination's MAC address
        range(12, 15),  # the Ethertype, and IP's version and header length
        (20, 0x3F),  # "more fragments" and the offset
        (21, 0xFF),
        (23, 0xFF),  # the protocol
        range(30, 34),  # the destination's IP address
        range(36, 38),  # the destination's port
    ],
    NicRegisters.RX_BAD_LENGTH: [range(16, 18)],  # IP's length
    NicRegisters.RX_UNSUPPORTED: [
        range(38, 40),  # UDP's length
        (42, 0xE0),  # the transport
        (43, 0x0F),  # its version
        (44, 0x7F),  # the P_Key
        (45, 0xFF),
        (47, 0xFF),  # the QP's number, where it names none
        (48, 0xFD),
    ],
    NicRegisters.RX_STRAY_REQUESTS: [
        range(26, 30),  # the source's IP address
        (49, 0x0F),  # the QP's number, where it names another
    ],
    # The NIC ignores these, so the frame is what it was.
    NicRegisters.RX_DUPLICATES: [
        range(6, 12),  # the source's MAC address
        (15, 0xFF),  # DSCP and ECN
        range(18, 20),  # the identification
        (20, 0xC0),  # a reserved flag, and "don't fragment"
        (22, 0xFF),  # the time to live
        range(24, 26),  # IP's checksum
        range(34, 36),  # the source's port
        range(40, 42),  # UDP's checksum
        (43, 0xC0),  # solicited, and MigReq
        (44, 0x80),  # full or limited membership
        (46, 0xFF),  # FECN and BECN
        (50, 0xFF),  # AckReq, and reserved bits
    ],
}


@cocotb.test
async def each_bit_of_a_header_is_checked_or_ignored_as_it_should_be(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(receive_psn=1)
    duplicate = bytes(peer.packet(WRITE_ONLY, 0, reth(REGION, 4) + b"data"))
    cases = [
        (counter, [rig.with_icrc(frame) for frame in flips(duplicate, *places)])
        for counter, places in HEADER_BITS.items()
    ]
    arp, pause = bytes(rig.arp_request(nic.ipv4)), rig.pause_frame(0xFFFF)
    cases += [
        (NicRegisters.RX_BAD_ICRC, [*flips(duplicate, range(42, 46), range(47, len(duplicate)))]),
        (NicRegisters.RX_OTHER_FRAMES, [*flips(arp, range(6), range(12, 22), range(38, 42))]),
        (NicRegisters.RX_OTHER_FRAMES, [*flips(pause, range(6), range(12, 16), (17, 1 << 3))]),
    ]
    for counter, frames in cases:
        before = await nic.registers.read(counter)
        for frame in frames:
            nic.rx.send(frame)
        await rig.settle(nic, 50 + 8 * len(frames))
        assert await nic.registers.read(counter) - before == len(frames), counter.name
    assert not nic.write_port.written


@pytest.mark.block
def test_fields():
    rig.run(__name__, "fpga")


@pytest.mark.block
def test_fields_at_full_width():
    rig.run(__name__, "mtia300", "every_field.*seed=0|each_bit_of_a_header")
