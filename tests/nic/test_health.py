"""What the NIC tells the control block: the first QP that fails, and writes that may yet fail."""

import cocotb
import pytest

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from sim.testbench.memory import Tier
from tests.nic import rig
from tests.nic.rig import NAK_INVALID, REGION, WRITE_ONLY, Peer, reth

BROKEN = REGION + 0x1000


def health(dut):
    """The QP that has failed and the cause, or None."""
    status = Status(int(dut.health_status.value))
    return (int(dut.health_qp.value), status) if status else None


async def refuse_a_request(peer):
    peer.nic.post(Verb.SEND, peer.qp)
    await peer.frames(1)
    peer.answer(NAK_INVALID, 0)


async def post_an_unreadable_request(peer):
    peer.nic.post(Verb.SEND, peer.qp, BROKEN, 1)


async def post_an_unknown_verb(peer):
    peer.nic.post(Verb.RECV_WRITE_IMM, peer.qp)


async def write_with_a_wrong_key(peer):
    peer.send(WRITE_ONLY, 0, reth(REGION, 1, rkey=0) + b"x")


async def write_to_broken_memory(peer):
    peer.send(WRITE_ONLY, 0, reth(BROKEN, 1) + b"x")


async def overrun_a_receive(peer):
    peer.nic.post(Verb.RECV, peer.qp)
    await peer.nic.posted()
    peer.send(rig.SEND_ONLY, 0, b"x")


MISHAPS = {
    refuse_a_request: Status.REMOTE_INVALID_REQUEST,
    post_an_unreadable_request: Status.MEMORY_ERROR,
    post_an_unknown_verb: Status.BAD_WQE,
    write_with_a_wrong_key: Status.REMOTE_ACCESS_ERROR,
    write_to_broken_memory: Status.MEMORY_ERROR,
    overrun_a_receive: Status.LOCAL_LENGTH_ERROR,
}


async def fail(nic, qp, mishap):
    await mishap(await Peer(nic, qp).connect())
    await rig.settle(nic)
    assert (await nic.read_qp(qp)).state == QpState.ERROR


@cocotb.test
@cocotb.parametrize(mishap=[cocotb.Param(mishap, mishap.__name__) for mishap in MISHAPS])
async def the_first_failure_is_shown_until_its_qp_gets_a_command(dut, mishap):
    nic = await rig.start(dut)
    nic.memory.broken.append(range(BROKEN, BROKEN + 1))
    rng = nic.bench.random
    drawn = rng.randrange(nic.config.qps)
    for qp, command in ((drawn, host.fail_qp), (nic.config.qps - 1 - drawn, host.reset_qp)):
        await fail(nic, qp, mishap)
        assert health(dut) == (qp, MISHAPS[mishap])

        other = qp ^ 1 << rng.randrange(4)
        await fail(nic, other, rng.choice(list(MISHAPS)))
        await nic.registers.apply(command(other))
        nic.post(Verb.RECV, qp)  # to flush it is no command
        await rig.settle(nic, 100)
        assert health(dut) == (qp, MISHAPS[mishap])

        await nic.registers.apply(command(qp))
        assert health(dut) is None
        await rig.settle(nic, 150)
        assert health(dut) is None


@cocotb.test
async def what_the_host_does_to_a_qp_is_no_failure(dut):
    nic = await rig.start(dut)
    seen = set()
    nic.bench.each_cycle(lambda: seen.add(health(dut)))
    for command in (host.fail_qp, host.reset_qp):
        peer = await Peer(nic).connect()
        for _ in range(2):
            nic.post(Verb.SEND, peer.qp)
            nic.post(Verb.RECV, peer.qp)
            await nic.posted()
            await nic.registers.apply(command(peer.qp))
    await nic.poll(8)
    assert seen == {None}


@cocotb.test
@cocotb.parametrize(count=[1, 6, 16])
async def writing_covers_the_data_that_came_before_the_end(dut, count):
    nic = await rig.start(dut, tiers=[Tier(latency=700)])
    peer = await Peer(nic).connect()
    written = nic.write_port.written
    for first, ends in ((0, False), (2 * count, True)):
        written.clear()
        assert not dut.health_writing.value
        for psn in range(first, first + 2 * count):
            if psn == first + count:
                await rig.settle(nic, 100)
                assert dut.health_writing.value
                dut.health_ending.value = ends
            peer.send(WRITE_ONLY, psn, reth(REGION, 1) + b"x")

        await nic.bench.until(lambda: not dut.health_writing.value)
        assert len(written) == (count if ends else 2 * count)
        assert nic.bench.cycle - nic.memory.last_write < 20
    dut.health_ending.value = 0
    await nic.bench.cycles(5)
    assert dut.health_writing.value


@pytest.mark.block
def test_health():
    rig.run(__name__, "fpga")
