"""Reset is enough: the NIC does the same whatever its registers and RAMs held before.

Every other test of the NIC starts from random bits too. This one tries more of them, and compares
every byte that leaves. It is alone in its module, as only a simulation's first test sees power-up.
"""

import cocotb
import pytest
from cocotb.triggers import Timer
from scapy.contrib.roce import AETH

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from sim.testbench.bench import Bench
from tests.nic import rig
from tests.nic.rig import INBOX, REGION, RKEY, SOURCE, Peer, reth


@cocotb.test
async def nothing_depends_on_a_power_up_value(dut):
    await Timer(1, "ns")
    assert int(dut.m_axis_tx_tdata.value) != 0, "the simulator did not power up with junk"
    nic = rig.attach(Bench(dut, clock_hz=rig.build().clock_hz))
    await nic.bench.start()
    assert await nic.registers.read(NicRegisters.QP_RECEIVES) == 0  # the tables are still clearing
    assert not any((await nic.counters()).values())
    assert not any(vars(await nic.read_qp(nic.config.qps - 1)).values())

    await nic.configure()
    await nic.register_region(RKEY, REGION, 100)
    peer = await Peer(nic).connect()
    nic.memory.write(SOURCE + 3, b"hello")
    nic.post(Verb.RECV, peer.qp, INBOX + 5, 100)
    nic.post(Verb.SEND, peer.qp, SOURCE + 3, 5)
    nic.post(Verb.WRITE_IMM, peer.qp, SOURCE + 3, 4, remote_address=9, rkey=8, immediate=7)
    assert await peer.frames(2) == [
        peer.expected(rig.SEND_ONLY, 0, b"hello"),
        peer.expected(rig.WRITE_ONLY_IMM, 1, reth(9, 4, 8) + b"\0\0\0\7hell"),
    ]
    for psn, opcode, body, syndrome, msn in (
        (0, rig.SEND_ONLY, b"world", rig.ACK, 1),
        (1, rig.WRITE_ONLY, reth(REGION + 1, 3) + b"abc", rig.ACK, 2),
        (3, rig.SEND_ONLY, b"", rig.NAK_SEQUENCE, 2),
    ):
        peer.send(opcode, psn, body)
        reply = bytes(AETH(syndrome=syndrome, msn=msn))
        assert await peer.frames(1) == [
            peer.expected(rig.ACKNOWLEDGE, min(psn, 2), reply, ackreq=False)
        ]
    peer.answer(rig.ACK, 1)

    done = await nic.poll(3)
    assert [(c.tag.entry, c.status, c.verb, c.qp, c.length, c.immediate) for c in done] == [
        (0, Status.SUCCESS, Verb.RECV, 1, 5, 0),
        (1, Status.SUCCESS, Verb.SEND, 1, 5, 0),
        (2, Status.SUCCESS, Verb.WRITE_IMM, 1, 4, 0),
    ]
    assert nic.write_port.written == [(INBOX + 5, 5), (REGION + 1, 3)]
    assert nic.memory.read(INBOX + 5, 5) + nic.memory.read(REGION + 1, 3) == b"worldabc"
    if rig.build().extended:
        nic.post(Verb.WRITE, peer.qp, signals=1, flag_address=6, flag_rkey=5, immediate=4)
        flag = peer.expected(rig.WRITE_ONLY, 2, reth(6, 4, 5) + b"\4\0\0\0")
        assert await peer.frames(1) == [flag]
    await peer.expect_silence()


@pytest.mark.block
@pytest.mark.parametrize(
    ("build", "power_up"),
    [("fpga", "ones"), ("fpga", "a"), ("width16", "ones"), ("mtia300", "ones")],
)
def test_power_up(build, power_up):
    rig.run(__name__, build, power_up=power_up)
