"""The NIC takes either part in traffic that was recorded between two Linux Soft-RoCE hosts."""

import json
import zlib
from pathlib import Path

import cocotb
import pytest
from scapy.utils import RawPcapReader

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.testbench.launcher import parameters
from tests.nic import rig
from tests.nic.rig import NAK_INVALID, NAK_SEQUENCE, SOURCE, statuses

FOLDER = Path(__file__).with_name("softroce")
CASES = json.loads((FOLDER / "cases.json").read_text())
MACS = {"A": "02:00:00:00:00:01", "B": "02:00:00:00:00:02"}
VERBS_STATES = {3: QpState.READY, 6: QpState.ERROR}

# The narrow NIC has an MTU of 1,024, and the recorded timers last 80 ms and more.
LARGEST_MTU = rig.BUILDS[parameters().get("build", "mtia300")].config.mtu
RUNNABLE = [name for name, case in CASES.items() if case["mtu"] <= LARGEST_MTU]
WITHOUT_WAITS = [name for name in RUNNABLE if not any(w in name for w in ("rnr", "lost", "retry"))]


def frames_of(path):
    """Each frame, and which host sent it."""
    with RawPcapReader(str(path)) as reader:
        return [("A" if frame[11] == 1 else "B", frame) for frame, _ in reader]


async def start_as(dut, case, us, them):
    ours, theirs = case[us], case[them]
    base = ours["qpn"] - 3
    nic = await rig.start(dut, mac=MACS[us], ipv4=ours["ip"], qpn_base=base)
    await nic.connect(
        3,
        peer_mac=MACS[them],
        peer_ipv4=theirs["ip"],
        peer_qpn=theirs["qpn"],
        send_psn=ours["sq_psn"],
        receive_psn=theirs["sq_psn"],
        mtu=case["mtu"],
        timeout=case["timeout"],
        rnr_timer=case["min_rnr_timer"],
    )
    return nic


def transport_part(frame):
    """From the BTH to the pad, without the bits that a sender may choose."""
    body = bytearray(frame[42 : 14 + int.from_bytes(frame[16:18], "big") - 4])
    body[1] &= 0x3F  # solicited, MigReq
    body[8] &= 0x7F  # AckReq
    return bytes(body)


@cocotb.test
@cocotb.parametrize(name=[cocotb.Param(name, name) for name in RUNNABLE])
async def as_responder_it_leaves_the_recorded_memory_and_completions(dut, name):
    case = CASES[name]
    nic = await start_as(dut, case, "B", "A")
    address, length = case["B"]["va"], case["B"]["len"]
    nic.memory.write(address, b"\xee" * length)
    await nic.register_region(case["B"]["rkey"], address, length)
    at_b = FOLDER / f"{name}.at-B.pcap"
    frames = frames_of(at_b if at_b.exists() else FOLDER / f"{name}.pcap")
    requests = [frame for sender, frame in frames if sender == "A" and "retry" not in name]
    receives_come_before = len(requests) - 2 if name == "05_rnr_send" else 0

    ids = {}
    for index, frame in enumerate(requests):
        if index == receives_come_before:
            for receive in case["B_recvs"]:
                tag = nic.post(Verb.RECV, 3, address + receive["off"], receive["len"])
                ids[tag] = receive["wr_id"]
            await rig.settle(nic, 10)
        nic.rx.send(frame)
        if len(requests) < 20:  # so that no two replies merge
            await rig.settle(nic, nic.memory.tiers[0].latency + 150)
    done = await nic.poll(len(case["B_cqes"]))
    await rig.settle(nic, 600 + 10 * len(requests))

    assert zlib.crc32(nic.memory.read(address, length)) == case["B_end"]["mem_crc32"]
    assert (await nic.read_qp(3)).state == VERBS_STATES[case["B_end"]["qp_state"]]
    assert len(nic.completions.received) == len(done)
    for ours, theirs in zip(done, case["B_cqes"], strict=True):
        status = Status.LOCAL_LENGTH_ERROR if theirs["status"] == 2 else theirs["status"]
        assert (ids[ours.tag.entry], ours.status) == (theirs["wr_id"], status)
        assert ours.length == theirs.get("byte_len", 0)
        assert (ours.immediate if ours.has_immediate else None) == theirs.get("imm")

    replies = [bytearray(transport_part(frame)) for sender, frame in frames if sender == "B"]
    if "rnr" in name:
        replies = [reply for reply in replies if reply[12] != NAK_SEQUENCE]
    if name == "15_recv_too_small":
        replies[0][12] = NAK_INVALID
    assert [transport_part(frame) for frame in nic.tx.frames] == replies


@cocotb.test
@cocotb.parametrize(name=[cocotb.Param(name, name) for name in WITHOUT_WAITS])
async def as_requester_it_sends_the_recorded_packets(dut, name):
    case = CASES[name]
    nic = await start_as(dut, case, "A", "B")
    nic.memory.write(SOURCE, bytes(offset % 251 for offset in range(case["A"]["len"])))
    for send in case["A_sends"]:
        names = {"remote_address": "va", "rkey": "rkey", "immediate": "imm"}
        fields = {ours: send.get(theirs, 0) for ours, theirs in names.items()}
        nic.post(Verb[send["op"]], 3, SOURCE + send["src_off"], send["len"], **fields)

    peer = rig.Peer(nic)
    for sender, frame in frames_of(FOLDER / f"{name}.pcap"):
        if sender == "A":
            assert transport_part((await peer.frames(1))[0]) == transport_part(frame)
        else:
            nic.rx.send(frame)
    done = await nic.poll(len(case["A_cqes"]))
    assert statuses(done) == [completion["status"] for completion in case["A_cqes"]]
    await peer.expect_silence()


@pytest.mark.block
@pytest.mark.parametrize("build", ["fpga", "mtia300"])
def test_captures(build):
    rig.run(__name__, build)
