"""Hand-written programs, their memory images and their listings."""

import itertools
import struct

import pytest

from hccl_compiler import HcclError, ProgramBuilder, listing, traffic
from hccl_compiler.image import image
from hccl_compiler.program import GUARD_BYTES
from hccl_compiler.system import FPGA
from rtl.spec.wqe import Compare, DType, Flow, ReduceOp
from tests import relaunchable
from tests.compiler.support import racks_of


@pytest.fixture
def program():
    builder = ProgramBuilder(racks_of(2), 4)
    data = builder.buffer("data", 4096, offset=2)
    flag = builder.buffer("flag", 4, memory="sram", initial=b"")
    region = builder.region(data)
    near, _ = builder.connect(1, 0, nic=3)
    around, _ = builder.connect(1, 0, nic=8)
    far, _ = builder.connect(1, 2, nic=8)
    late = builder.subgraph(1, packet=5, engine=2, window=7)
    late.set(flag.address, 9)
    late.wait(flag.address, 3, Compare.LT, flow=Flow.FENCE | Flow.SYNC)
    early = builder.subgraph(1)
    sent = early.send(near, data.address, 100)
    early.write(around, data.address, data.address + 8, 20, region, immediate=5)
    early.write(far, data.address, data.address + 8, 3, region)
    early.recv(far, data.address + 200, 1000)
    early.reduce(data.address, data.address, 64, 6, DType.FP16, ReduceOp.MAX, after=sent)
    builder.subgraph(0).nop()
    builder.subgraph(3)
    return builder.build()


def test_an_image_holds_packets_and_then_wqes(program):
    loaded = image(program, 1)
    wqes = program.code_address + 64
    header = struct.pack("<4sIQ", b"WPK1", 1, 0)
    descriptors = struct.pack("<QIHBx", wqes, 5, 16, 0), struct.pack("<QIHBx", wqes + 320, 2, 7, 2)
    assert loaded.packet_bytes == 64
    assert loaded.data[:64] == header + descriptors[0] + header + descriptors[1]
    assert loaded.data[64:] == program.wqes[1:].tobytes()
    assert (loaded.wqe_address, loaded.first_wqe) == (wqes, 1)


def test_a_rank_with_no_work_has_an_empty_image(program):
    assert (image(program, 3).data, image(program, 3).packet_bytes) == (b"", 0)
    with pytest.raises(HcclError, match="no rank 4"):
        image(program, 4)


def test_buffers_and_code_keep_their_distance(program):
    spans = [(buffer.address, buffer.bytes) for buffer in program.buffers]
    spans.append((program.code_address, len(image(program, 1).data)))
    for (start, size), (following, _) in itertools.pairwise(sorted(spans)):
        assert start + size + 2 * GUARD_BYTES <= following


def test_traffic_is_counted_by_tier(program):
    sent = traffic(program)
    assert (sent.scale_up, sent.scale_out, sent.cross_rack) == (100, 23, 3)
    assert sent.by_nic == (0, 0, 0, 100, 0, 0, 0, 0, 23, 0)


def test_a_listing_names_buffers_peers_and_flow_control(program):
    assert listing(program, ranks=[1]).split("\n\n", 3)[3].splitlines() == [
        "rank 1, packet 0, subgraph 0: engine 0, window 16, WQEs 5",
        "     0  SEND      data+0 -> rank 0, 100 B, NIC 3 QP 0",
        "     1  WRITE_IMM data+0 -> rank 0 data+8, 20 B, NIC 8 QP 0, immediate 5",
        "     2  WRITE     data+0 -> rank 2 data+8, 3 B, NIC 8 QP 1",
        "     3  RECV      data+200 <- rank 2, 1,000 B, NIC 8 QP 1",
        "     4  REDUCE    data+0 = max(data+0, 0x40), 6 B of fp16  [after 0]",
        "",
        "rank 1, packet 5, subgraph 1: engine 2, window 7, WQEs 2",
        "     0  SET       flag+0 = 9",
        "     1  WAIT      flag+0 < 3  [fence, sync]",
    ]
    assert "... and 3 more" in listing(program, ranks=[1], limit=2)


def test_signals_operands_and_both_halves_are_listed_and_counted():
    assert listing(relaunchable.all_reduce(3), ranks=[1]).splitlines()[-5:] == [
        "     0  SET       signal launches+0",
        "     1  WRITE     data+0 -> rank 0 inbox+0|128, 64 B, NIC 0 QP 0, signal flags+0",
        "     2  WRITE     data+0 -> rank 2 inbox+64|192, 64 B, NIC 0 QP 1, signal flags+8",
        "     3  WAIT      2 signals from flags+0 on",
        "     4  REDUCE    out+0 = sum(2 from inbox+0|128 every 64 B, with data+0 in place 1), "
        "64 B of bf16",
    ]
    granted = relaunchable.broadcast(2)
    assert listing(granted, ranks=[1]).splitlines()[-2:] == [
        "     1  WRITE     signal rank 0 flags+16, NIC 0 QP 0",
        "     2  WAIT      signal at flags+0",
    ]
    assert traffic(granted).scale_up == 64 + 4 + 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda builder: builder.connect(0, 0), "cannot connect to itself"),
        (lambda builder: builder.connect(0, 2), "peer must be from 0 to 1"),
        (lambda builder: [builder.connect(0, 1) for _ in range(17)], "only 16 QPs"),
        (lambda builder: [builder.region(builder.buffer("x", 1)) for _ in range(9)], "only 8"),
        (lambda builder: builder.buffer("x", 1 << 20, memory="sram"), "x does not fit"),
        (lambda builder: builder.subgraph(0, engine=1), "engine must be from 0 to 0"),
        (lambda builder: builder.subgraph(0, window=0), "window must be from 1 to 256"),
        (lambda builder: builder.subgraph(0).nop(after=0), "cannot come after"),
        (lambda builder: builder.subgraph(0).nop(lenght=1), "no field 'lenght'"),
        (lambda builder: builder.subgraph(0).set(0, 1 << 32), "does not fit in a WQE"),
    ],
)
def test_what_the_system_cannot_hold_is_refused(mistake, message):
    with pytest.raises(HcclError, match=message):
        mistake(ProgramBuilder(FPGA, 2))
