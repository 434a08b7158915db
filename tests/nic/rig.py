"""What the NIC's cocotb tests share: the builds, a NIC cabled to itself, and a scapy peer."""

import functools
import struct
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from scapy.contrib.mac_control import MACControlClassBasedFlowControl as ClassPause
from scapy.contrib.roce import AETH, BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import ARP, Ether

from rtl.nic.nic import Nic
from rtl.spec.config import FPGA, MTIA300, NicConfig
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import Access
from rtl.spec.work import Status, Verb
from sim.testbench.bench import Bench
from sim.testbench.ethernet import Cable
from sim.testbench.launcher import parameters
from sim.testbench.memory import Bandwidth, Tier
from sim.testbench.nic import NicDriver
from tests.blocks import run_block


class Build(NamedTuple):
    config: NicConfig
    clock_hz: int
    extended: bool = False
    pause_input: bool = False


# The NIC of the board, that of the largest chip, and one as it is exported alone.
BUILDS = {
    "fpga": Build(FPGA.nic, FPGA.clock_hz, extended=True, pause_input=True),
    "mtia300": Build(MTIA300.nic, MTIA300.clock_hz, extended=True),
} | {f"width{width}": Build(replace(FPGA.nic, width=width), FPGA.clock_hz) for width in (16, 32)}

MESSAGE_VERBS = [Verb.SEND, Verb.SEND_IMM, Verb.WRITE, Verb.WRITE_IMM]
SETTINGS = [each for each in NicRegisters.registers() if each.access is Access.READ_WRITE]
PEER_MAC, PEER_IP, PEER_QPN = "02:00:00:00:00:02", "192.0.2.2", 0x77
RKEY, REGION, REGION_BYTES = 0x1234_5601, 0x7_0000_0000, 1 << 20
SOURCE, INBOX = 0x1_0000_0000, 0x2_0000_0000

SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_LAST_IMM, SEND_ONLY, SEND_ONLY_IMM = range(6)
WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_LAST_IMM, WRITE_ONLY, WRITE_ONLY_IMM = range(6, 12)
READ_REQUEST, ACKNOWLEDGE, SEND_LAST_INVALIDATE, SEND_ONLY_INVALIDATE = 0x0C, 0x11, 0x16, 0x17
ACK, RNR_NAK, NAK_SEQUENCE, NAK_INVALID, NAK_ACCESS, NAK_OPERATIONAL = 0x1F, 0x20, *range(96, 100)
PSN_MASK = 0xFF_FFFF
FIRST_UDP_PORT = 0xC000


@functools.cache
def design(name):
    options = BUILDS[name]._asdict()
    return Nic(options.pop("config"), **options)


def run(module, build, tests=None, *, power_up="random", **settings):
    """`power_up` is "ones", or any other name for a set of random bits."""
    settings["build"] = build
    run_block(design(build), "nic", module, tests=tests, parameters=settings, power_up=power_up)


def build():
    """Inside a cocotb test: what it runs on."""
    return BUILDS[parameters()["build"]]


def attach(bench, *, tiers=(), **settings):
    """Models on every port. Memory takes 150 ns, and the link is 800 Gb/s at most."""
    config, clock_hz, extended, pause_input = build()
    bench.dut.health_ending.value = 0
    if pause_input:
        bench.dut.rx_pause.value = 0
    return NicDriver(
        bench,
        config,
        gbit_per_s=min(800, config.width * 8 * clock_hz / 1e9),
        tiers=tiers or [Tier(latency=cycles(bench, 0.15))],
        extended=extended,
        **settings,
    )


async def set_up(nic, **port):
    await nic.configure(**port)
    await nic.register_region(RKEY, REGION, REGION_BYTES)


async def start(dut, *, port=None, **settings):
    """A configured NIC with one region."""
    nic = attach(Bench(dut, clock_hz=build().clock_hz), **settings)
    await nic.bench.start()
    await set_up(nic, **port or {})
    return nic


async def read_settings(nic):
    return {register: await nic.registers.read(register) for register in SETTINGS}


@dataclass
class Gate(Bandwidth):
    """Memory that moves no data until it is opened."""

    open: bool = False

    def take(self, cycle, count):
        return self.open


def cycles(bench, microseconds):
    return round(microseconds * bench.clock_hz / 1e6)


def microseconds(bench, cycles):
    return cycles / bench.clock_hz * 1e6


def lateness_us(nic):
    """How late a timer may be: two ticks, two timer scans, and a memory read."""
    return 2.1 + microseconds(nic.bench, 16 * nic.config.qps + nic.memory.tiers[0].latency + 100)


def loop_back(nic, *, microseconds=0.5, **settings):
    return Cable(nic.tx, nic.rx, latency=cycles(nic.bench, microseconds), **settings)


async def join(nic, a, b, *, psn=0, **settings):
    """Connects two QPs of a NIC that is looped back."""
    for qp, other in dict.fromkeys([(a, b), (b, a)]):
        await nic.connect(
            qp,
            peer_mac=nic.mac,
            peer_ipv4=nic.ipv4,
            peer_qpn=nic.qpn_base + other,
            send_psn=psn,
            receive_psn=psn,
            **settings,
        )


def statuses(completions):
    return [Status(completion.status) for completion in completions]


def reth(address, length, rkey=RKEY):
    return struct.pack(">QII", address, rkey, length)


def pause_frame(quanta, priority=3, *, others=0, source=PEER_MAC):
    """`others` is the time in the fields of the priorities that it does not name."""
    fields = {f"c{other}_pause_time": others for other in range(8)}
    fields |= {f"c{priority}_enabled": 1, f"c{priority}_pause_time": quanta}
    return bytes(Ether(src=source, dst="01:80:c2:00:00:01") / ClassPause(**fields))[:60]


def arp_request(address):
    question = ARP(hwsrc=PEER_MAC, psrc=PEER_IP, pdst=address)
    return Ether(src=PEER_MAC, dst="ff:ff:ff:ff:ff:ff") / question


def with_icrc(frame):
    """The frame with a right ICRC in its last four bytes, whatever its headers say."""
    covered = bytearray(frame[:-4])
    for variant in (15, 22, 24, 25, 40, 41, 46):
        covered[variant] = 0xFF
    return frame[:-4] + zlib.crc32(b"\xff" * 8 + covered[14:]).to_bytes(4, "little")


def opcode_of(frame):
    return frame[42] if frame[12:14] == b"\x08\x00" else None


def psn_of(frame):
    return int.from_bytes(frame[51:54], "big")


def qp_of(frame):
    """The QP that sent a frame, as its UDP port tells."""
    return int.from_bytes(frame[34:36], "big") - FIRST_UDP_PORT


class Peer:
    """The far end of one QP, whose packets scapy builds and parses."""

    def __init__(self, nic, qp=1, *, mac=PEER_MAC, ipv4=PEER_IP, qpn=PEER_QPN):
        self.nic = nic
        self.qp = qp
        self.mac, self.ipv4, self.qpn = mac, ipv4, qpn
        self.traffic_class = 26 << 2
        self._seen = len(nic.tx.frames)

    async def connect(self, **settings):
        defaults = {"peer_qpn": self.qpn, "mtu": 256, "timeout": 0}
        await self.nic.connect(
            self.qp, peer_mac=self.mac, peer_ipv4=self.ipv4, **defaults | settings
        )
        return self

    def packet(self, opcode, psn, body=b"", *, ip=None, udp=None, **bth):
        pad = -len(body) % 4
        fields = {"dqpn": self.nic.qpn_base + self.qp, "ackreq": 1, "padcount": pad} | bth
        return (
            Ether(src=self.mac, dst=self.nic.mac)
            / IP(**{"src": self.ipv4, "dst": self.nic.ipv4, "flags": "DF"} | (ip or {}))
            / UDP(**{"sport": 50000, "dport": 4791, "chksum": 0} | (udp or {}))
            / BTH(opcode=opcode, psn=psn & PSN_MASK, **fields)
            / (body + bytes(pad))
        )

    def expected(self, opcode, psn, body, *, ackreq=True):
        """The frame that the NIC should send to this peer, down to the last reserved bit."""
        pad = -len(body) % 4
        fields = {"dqpn": self.qpn, "ackreq": ackreq, "padcount": pad, "migreq": 1}
        return bytes(
            Ether(src=self.nic.mac, dst=self.mac)
            / IP(src=self.nic.ipv4, dst=self.ipv4, tos=self.traffic_class, id=0, flags="DF")
            / UDP(sport=FIRST_UDP_PORT + self.qp, dport=4791, chksum=0)
            / BTH(opcode=opcode, psn=psn & PSN_MASK, **fields)
            / (body + bytes(pad))
        ).ljust(60, b"\0")

    def send(self, *packet, **fields):
        self.nic.rx.send(bytes(self.packet(*packet, **fields)))

    def answer(self, syndrome, psn, **fields):
        self.send(ACKNOWLEDGE, psn, bytes(AETH(syndrome=syndrome)), **{"ackreq": 0} | fields)

    async def frames(self, count, timeout=20_000):
        """The next frames that the NIC sends."""
        sent, start = self.nic.tx.frames, self._seen
        await self.nic.bench.until(lambda: len(sent) >= start + count, timeout=timeout)
        self._seen += count
        return sent[start : start + count]

    async def psns(self, count, timeout=20_000):
        return [psn_of(frame) for frame in await self.frames(count, timeout)]

    async def reply(self):
        """The syndrome and PSN of the next frame, which must be an ACK or a NAK."""
        packet = Ether((await self.frames(1))[0])
        assert packet[BTH].opcode == ACKNOWLEDGE
        return packet[AETH].syndrome, packet[BTH].psn

    async def expect_silence(self, duration=None):
        await settle(self.nic, duration)
        assert len(self.nic.tx.frames) == self._seen


async def settle(nic, duration=None):
    """Lets all that has been sent to the NIC take its course."""
    await nic.bench.until(lambda: nic.rx.idle and nic.doorbell.idle)
    await nic.bench.cycles(duration or 300 + nic.memory.tiers[0].latency)


class Traffic:
    """Messages between QPs of a looped-back NIC, and a scoreboard that knows only the verbs."""

    def __init__(self, nic, *, receives_after=0):
        self.nic = nic
        self._receives_after = receives_after
        self._receives = []
        self._offset = 0
        self._queues = {}
        self._contents = {}
        self._first_write = len(nic.write_port.written)
        self._sends = []
        self._flags = {}

    def add(self, verb, sender, receiver, length, *, signals=False):
        nic, rng = self.nic, self.nic.bench.random
        source = SOURCE + self._offset + rng.randrange(64)
        writes = verb in (Verb.WRITE, Verb.WRITE_IMM)
        target = (REGION if writes else INBOX) + self._offset + rng.randrange(64)
        self._offset += length + 128
        self._contents[target] = rng.randbytes(length)
        nic.memory.write(source, self._contents[target])
        immediate = rng.getrandbits(32)
        if verb != Verb.WRITE:
            room = 0 if writes else length + rng.choice([0, 1, 5000])
            carried = immediate if verb in (Verb.SEND_IMM, Verb.WRITE_IMM) else None
            self._receives.append(
                (receiver, INBOX - 64 if writes else target, room, length, carried)
            )
        fields = {"remote_address": target, "rkey": RKEY, "immediate": immediate}
        if signals:
            flag = target + length + 16  # in the gap before the next message
            fields |= {"signals": 1, "flag_address": flag, "flag_rkey": RKEY}
            self._contents[flag] = immediate.to_bytes(4, "little")
            self._flags[flag] = range(target, target + length)
        self._sends.append((verb, sender, source, length, fields))

    def _post_receives(self):
        for qp, address, room, length, immediate in self._receives:
            tag = self.nic.post(Verb.RECV, qp, address, room)
            self._queues.setdefault((qp, True), []).append((tag, Verb.RECV, length, immediate))

    def post(self):
        if not self._receives_after:
            self._post_receives()
        for verb, sender, source, length, fields in self._sends:
            tag = self.nic.post(verb, sender, source, length, **fields)
            self._queues.setdefault((sender, False), []).append((tag, verb, length, None))

    async def check(self, timeout=100_000):
        """Sends the messages; each must complete once, in order, and write its bytes once."""
        nic = self.nic
        self.post()
        if self._receives_after:
            await nic.bench.cycles(self._receives_after)
            self._post_receives()
        seen = {}
        for done in await nic.poll(sum(map(len, self._queues.values())), timeout=timeout):
            assert done.status == Status.SUCCESS, done
            immediate = done.immediate if done.has_immediate else None
            record = (done.tag.entry, done.verb, done.length, immediate)
            seen.setdefault((done.qp, done.verb == Verb.RECV), []).append(record)
        assert seen == self._queues
        for target, data in self._contents.items():
            assert nic.memory.read(target, len(data)) == data
        written = nic.write_port.written[self._first_write :]
        assert sum(length for _, length in written) == sum(map(len, self._contents.values()))
        for flag, data in self._flags.items():
            assert [at for at, _ in written if at in data or at == flag][-1] == flag
