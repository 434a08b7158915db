"""The NIC's RTL and a live Linux Soft-RoCE exchange messages. Run it with `make interop`."""

import cocotb
import pytest

from rtl.spec.work import Verb
from sim.testbench.launcher import parameters
from tests.interop import debian
from tests.interop.link import Link, syndrome_of
from tests.nic import rig
from tests.nic.rig import ACKNOWLEDGE, NAK_ACCESS, NAK_INVALID, NAK_SEQUENCE, RNR_NAK

VERBS = [Verb.SEND, Verb.SEND_IMM, Verb.WRITE, Verb.WRITE_IMM]


async def connect(dut, *, mtu=256, **settings):
    nic = await rig.start(dut)
    return await Link(nic).connect(mtu=mtu or nic.config.mtu, **settings)


def syndromes(end):
    return [syndrome_of(frame) for frame in end.frames]


def requests(end):
    return [frame for frame in end.frames if rig.opcode_of(frame) not in (None, ACKNOWLEDGE)]


@cocotb.test
async def linux_finds_the_nic_by_arp(dut):
    link = await connect(dut)
    assert (await link.nic.counters())["arp_replies_sent"] > 0
    await link.transfer(link.theirs, Verb.SEND, 1)
    await link.check()
    assert requests(link.theirs)[0][:6].hex(":") == link.nic.mac


@cocotb.test
@cocotb.parametrize(mtu=[256, cocotb.Param(None, "largest")])
async def every_verb_crosses_both_ways_with_every_pad(dut, mtu):
    link = await connect(dut, mtu=mtu)
    mtu = mtu or link.nic.config.mtu
    for index, verb in enumerate(VERBS):
        for length in (0, 4 + index, 2 * mtu + 1 + index):
            await link.transfer(link.ours, verb, length)
            await link.transfer(link.theirs, verb, length)
    await link.transfer(link.ours, Verb.SEND, mtu)
    await link.transfer(link.theirs, Verb.SEND, mtu)
    await link.check()
    for end in (link.ours, link.theirs):
        assert {rig.opcode_of(frame) for frame in requests(end)} == set(range(12))
    assert (await link.nic.counters())["retransmits"] == 0


@cocotb.test
async def a_message_longer_than_linuxs_window_crosses_both_ways(dut):
    link = await connect(dut)
    await link.transfer(link.theirs, Verb.WRITE_IMM, 150 * 256 + 3)
    await link.transfer(link.ours, Verb.WRITE_IMM, 150 * 256 + 1)
    await link.check()


@cocotb.test
@cocotb.parametrize(verb=[Verb.SEND_IMM, Verb.WRITE_IMM], lost=[0, 3])
async def a_packet_dropped_each_way_at_the_psn_wrap_is_sent_again(dut, verb, lost):
    our_psn, their_psn = rig.PSN_MASK - 1, rig.PSN_MASK - 3
    link = await connect(dut, our_psn=our_psn, their_psn=their_psn)
    for end, psn in ((link.ours, our_psn), (link.theirs, their_psn)):
        end.losses.append((psn + lost) & rig.PSN_MASK)
        await link.transfer(end, verb, 5 * 256 + 77)
        await link.transfer(end, Verb.SEND, 301)
    await link.check()
    assert NAK_SEQUENCE in syndromes(link.ours)
    assert NAK_SEQUENCE in syndromes(link.theirs)
    assert (await link.nic.counters())["retransmits"] > 0


@cocotb.test
async def the_nics_timer_makes_up_for_a_lost_last_packet(dut):
    code = {"fpga": 5, "mtia300": 1}[parameters()["build"]]  # each over 10,000 cycles
    link = await connect(dut, timeout=code)
    link.ours.losses.append(2)
    await link.transfer(link.ours, Verb.SEND, 2 * 256 + 9)
    await link.nic.bench.until(lambda: len(requests(link.ours)) > 3)
    await link.check()
    assert (await link.nic.counters())["timeouts"] == 1


@cocotb.test
async def the_nic_waits_for_linux_to_post_a_receive(dut):
    link = await connect(dut)
    post_receive = await link.transfer(link.ours, Verb.SEND, 256 + 99, late=True)
    await link.until(lambda: RNR_NAK | 1 in syndromes(link.theirs))
    await post_receive()
    await link.check()


@cocotb.test
async def linux_waits_for_the_nic_to_get_a_receive(dut):
    link = await connect(dut, rnr_timer=27)
    post_receive = await link.transfer(link.theirs, Verb.SEND, 256 + 99, late=True)
    await link.until(lambda: RNR_NAK | 27 in syndromes(link.ours))
    await post_receive()
    await link.check()


@cocotb.test
@cocotb.parametrize(sender=["ours", "theirs"])
async def a_wrong_key_is_refused_and_reported(dut, sender):
    link = await connect(dut)
    await link.transfer(getattr(link, sender), Verb.WRITE, 300)
    await link.write_with_wrong_key(getattr(link, sender), 300)
    await link.check()
    assert NAK_ACCESS in syndromes(link.ours) + syndromes(link.theirs)


@cocotb.test
@cocotb.parametrize(verb=["read", "send_with_invalidate"])
async def linux_is_told_of_a_request_that_the_nic_lacks(dut, verb):
    link = await connect(dut)
    await link.transfer(link.theirs, Verb.WRITE, 300)
    await link.request_unsupported(verb, 22)
    await link.check()
    assert syndromes(link.ours)[-1] == NAK_INVALID


@cocotb.test(skip=not parameters().get("extended"))
async def linux_takes_the_data_and_the_flag_of_a_write_that_signals(dut):
    link = await connect(dut, our_psn=rig.PSN_MASK - 1)
    link.ours.losses.append(1)  # the first flag, so that Linux's NAK names it
    for length in (2 * 256 + 3, 0, 5):
        await link.write_and_signal(length)
    await link.check()
    assert NAK_SEQUENCE in syndromes(link.theirs)
    assert {rig.psn_of(frame) for frame in requests(link.ours)} == {
        psn & rig.PSN_MASK for psn in range(-2, 5)
    }


@pytest.mark.parametrize("chip", ["fpga", "mtia300"])
def test_softroce(chip):
    debian.qemu_command()  # before the long build, as it may refuse this machine
    rig.run(__name__, chip)
