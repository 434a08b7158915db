"""A reset in mid-run leaves nothing behind, whatever the NIC was doing."""

import cocotb
import pytest

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Verb
from sim.host import nic as host
from sim.testbench.launcher import parameters
from sim.testbench.memory import Bandwidth, Tier
from tests.nic import rig
from tests.nic.rig import INBOX, NAK_ACCESS, REGION, SOURCE, Peer, Traffic, reth

BUSY_QPS = 6
OLD_RKEY = rig.RKEY + 1


async def load(bench):
    """Sets every unit to work, with losses, RNR NAKs, pauses, a failure and a command."""
    rng = bench.random
    slow = Tier(latency=rng.choice([5, 200]), writes=Bandwidth(rng.choice([1, 64])))
    nic = rig.attach(bench, tiers=[slow], stall=rng.choice([0, 0.3]))
    await rig.set_up(nic)
    await nic.register_region(OLD_RKEY, REGION, 100)
    await nic.registers.apply(NicRegisters.PFC_XOFF.writes(rng.choice([2500, 10_000])))
    await nic.registers.apply(NicRegisters.PFC_XON.writes(2400))
    await nic.registers.apply(NicRegisters.LOOPBACK.writes(rng.random() < 0.2))
    await nic.registers.apply(NicRegisters.RETRY_FOREVER.writes(1))
    rig.loop_back(nic, microseconds=0.1, impair=lambda frame: [frame] * (rng.random() > 0.05))
    for qp in range(0, BUSY_QPS, 2):
        await rig.join(nic, qp, qp + 1, psn=rng.getrandbits(24), mtu=256, timeout=1)

    nic.post(Verb.SEND, 4, SOURCE, 10)  # for which there is no RECV
    nic.post(Verb.WRITE, 5, SOURCE, 10)  # with no key
    traffic = Traffic(nic)
    for _ in range(60):
        qp, verb = rng.randrange(4), rng.choice(rig.MESSAGE_VERBS)
        signals = verb == Verb.WRITE and rig.build().extended
        traffic.add(verb, qp, qp ^ 1, rng.choice([0, 40, 1500]), signals=signals)
    traffic.post()
    await bench.cycles(rng.randrange(1, 2000))
    nic.rx.send(bytes(rig.arp_request(nic.ipv4)))
    command = cocotb.start_soon(nic.registers.apply(host.reset_qp(rng.randrange(BUSY_QPS))))
    await bench.cycles(rng.randrange(1, 80))
    command.cancel()


async def transcript(bench):
    """Checks that the NIC is as new, and tells all that it then does with some fixed work."""
    began, dut = bench.cycle, bench.dut
    nic = rig.attach(bench)
    assert await rig.read_settings(nic) == {each: each.reset for each in rig.SETTINGS}
    assert await nic.registers.read(NicRegisters.ARP_SENDER_IPV4) == 0
    assert not any((await nic.counters()).values())
    for qp in range(BUSY_QPS):
        assert not any(vars(await nic.read_qp(qp)).values())
    assert (dut.health_status.value, dut.health_writing.value) == (0, 0)
    assert not (nic.tx.frames or nic.completions.received)
    assert not (nic.read_port.bytes_read or nic.write_port.written)

    await rig.set_up(nic)
    peer = await Peer(nic, 4).connect()
    peer.send(rig.WRITE_ONLY, 0, reth(REGION, 1, OLD_RKEY) + b"x")
    assert await peer.reply() == (NAK_ACCESS, 0)

    rig.loop_back(nic, microseconds=0.1)
    await rig.join(nic, 0, 1, mtu=256)
    messages = [bytes([number]) * 300 for number in range(4)]
    for number, data in enumerate(messages):
        nic.memory.write(SOURCE + 1000 * number, data)
        nic.post(Verb.RECV, number % 2, INBOX + 1000 * number, len(data))
        nic.post(Verb.SEND, 1 - number % 2, SOURCE + 1000 * number, len(data))
    done = await nic.poll(8)
    assert not any(completion.status for completion in done)
    assert [nic.memory.read(INBOX + 1000 * number, 300) for number in range(4)] == messages
    cycles = [cycle - began for cycle in nic.completions.cycles]
    return nic.tx.frames, nic.write_port.written, done, cycles, await nic.counters()


@cocotb.test
async def after_a_reset_under_load_it_works_as_new_to_the_cycle(dut):
    bench = (await rig.start(dut)).bench
    await bench.reset()
    as_new = await transcript(bench)
    for _ in range(parameters()["resets"]):
        await bench.reset()
        await load(bench)
        await bench.reset(cycles=bench.random.choice([1, 1, 4]))
        assert await transcript(bench) == as_new


@cocotb.test
async def a_reset_may_interrupt_the_clearing_of_the_tables(dut):
    bench = (await rig.start(dut)).bench
    await bench.reset()
    await load(bench)
    await bench.reset()
    rig.attach(bench)
    await bench.cycles(3)
    await bench.reset(cycles=1)
    await transcript(bench)


@pytest.mark.block
@pytest.mark.parametrize(("build", "resets"), [("fpga", 12), ("mtia300", 2)])
def test_reset(build, resets):
    rig.run(__name__, build, resets=resets)
