"""What the NIC's cocotb tests share: the builds, a NIC cabled to itself, and a scapy peer."""

import functools
import struct
from dataclasses import replace

from scapy.contrib.roce import AETH, BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from rtl.export.ports import standard_ports
from rtl.nic.nic import Nic
from rtl.spec.config import FPGA, MTIA300, SLICE
from rtl.spec.work import Status, Verb
from sim.testbench._power_up import NO_INITIAL_VALUES, without_initial_values
from sim.testbench.bench import Bench
from sim.testbench.ethernet import Cable
from sim.testbench.launcher import build_verilog_testbench, parameters, run_testbench
from sim.testbench.memory import Tier
from sim.testbench.nic import NicDriver
from sim.tools.sources import verilog_files
from sim.tools.verilator import control_file
from tests.power_up import power_up_plusargs

CHIPS = {"fpga": FPGA, "slice": SLICE, "mtia300": MTIA300} | {
    f"width{width}": replace(FPGA, nic=replace(FPGA.nic, width=width)) for width in (16, 32)
}
PEER_MAC, PEER_IP, PEER_QPN = "02:00:00:00:00:02", "192.0.2.2", 0x77
RKEY, REGION, REGION_BYTES = 0x1234_5601, 0x7_0000_0000, 1 << 20
SOURCE, INBOX = 0x1_0000_0000, 0x2_0000_0000

SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_LAST_IMM, SEND_ONLY, SEND_ONLY_IMM = range(6)
WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_LAST_IMM, WRITE_ONLY, WRITE_ONLY_IMM = range(6, 12)
READ_REQUEST, ACKNOWLEDGE, SEND_LAST_INVALIDATE, SEND_ONLY_INVALIDATE = 0x0C, 0x11, 0x16, 0x17
ACK, RNR_NAK, NAK_SEQUENCE, NAK_INVALID, NAK_ACCESS, NAK_OPERATIONAL = 0x1F, 0x20, *range(96, 100)
PSN_MASK = 0xFF_FFFF


@functools.cache
def simulator(chip, extended=False):
    """The NIC with no initial value in any register or RAM, so that every test relies on reset."""
    nic = Nic(CHIPS[chip].nic, clock_hz=CHIPS[chip].clock_hz, extended=extended)
    files = without_initial_values(verilog_files(nic, "nic"))
    ports = ["clk", "rst", *(port.name for port in standard_ports(nic))]
    control = control_file(*(f'public_flat_rw -module "nic" -var "{port}"' for port in ports))
    return build_verilog_testbench("nic", files | {"control.vlt": control}, NO_INITIAL_VALUES)


def run(module, chip, tests=None, *, power_up="random", extended=False, **settings):
    """`power_up` is "ones", or any other name for a set of random bits."""
    run_testbench(
        simulator(chip, extended),
        module,
        tests=tests,
        parameters={"chip": chip, "extended": extended, **settings},
        plusargs=power_up_plusargs("ones" if power_up == "ones" else f"{module} {power_up}"),
    )


async def start(dut, *, stall=0, tiers=(), port=None, **settings):
    """A configured NIC with one region. Memory takes 150 ns, and the link is 800 Gb/s at most."""
    chip = CHIPS[parameters()["chip"]]
    bench = Bench(dut, clock_hz=chip.clock_hz)
    nic = NicDriver(
        bench,
        chip.nic,
        gbit_per_s=min(800, chip.nic.width * 8 * chip.clock_hz / 1e9),
        tiers=tiers or [Tier(latency=cycles(bench, 0.15))],
        stall=stall,
        extended=parameters()["extended"],
        **settings,
    )
    await bench.start()
    await nic.configure(**(port or {}))
    await nic.register_region(RKEY, REGION, REGION_BYTES)
    return nic


def cycles(bench, microseconds):
    return round(microseconds * bench.clock_hz / 1e6)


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


def expected_frame(nic, opcode, psn, body, *, ackreq=True):
    """What the NIC should send to a `Peer` from QP 1, down to the last reserved bit."""
    pad = -len(body) % 4
    return bytes(
        Ether(src=nic.mac, dst=PEER_MAC)
        / IP(src=nic.ipv4, dst=PEER_IP, tos=26 << 2, id=0, flags="DF")
        / UDP(sport=0xC001, dport=4791, chksum=0)
        / BTH(
            opcode=opcode, migreq=1, padcount=pad, dqpn=PEER_QPN, ackreq=ackreq, psn=psn & PSN_MASK
        )
        / (body + bytes(pad))
    )


def opcode_of(frame):
    return frame[42] if frame[12:14] == b"\x08\x00" else None


def psn_of(frame):
    return int.from_bytes(frame[51:54], "big")


class Peer:
    """The far end of one QP, whose packets scapy builds and parses."""

    def __init__(self, nic, qp=1):
        self.nic = nic
        self.qp = qp
        self._seen = len(nic.tx.frames)

    async def connect(self, **settings):
        defaults = {"peer_qpn": PEER_QPN, "mtu": 256, "timeout": 0}
        await self.nic.connect(self.qp, peer_mac=PEER_MAC, peer_ipv4=PEER_IP, **defaults | settings)
        return self

    def packet(self, opcode, psn, body=b"", *, ip=None, udp=None, **bth):
        pad = -len(body) % 4
        fields = {"dqpn": self.nic.qpn_base + self.qp, "ackreq": 1, "padcount": pad} | bth
        return (
            Ether(src=PEER_MAC, dst=self.nic.mac)
            / IP(**{"src": PEER_IP, "dst": self.nic.ipv4, "flags": "DF"} | (ip or {}))
            / UDP(**{"sport": 50000, "dport": 4791, "chksum": 0} | (udp or {}))
            / BTH(opcode=opcode, psn=psn & PSN_MASK, **fields)
            / (body + bytes(pad))
        )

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

    async def check(self, timeout=100_000):
        """Sends the messages; each must complete once, in order, and write its bytes once."""
        nic = self.nic
        if not self._receives_after:
            self._post_receives()
        for verb, sender, source, length, fields in self._sends:
            tag = nic.post(verb, sender, source, length, **fields)
            self._queues.setdefault((sender, False), []).append((tag, verb, length, None))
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
