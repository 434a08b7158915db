"""An engine that holds subgraphs of several streams at once."""

import cocotb
import pytest

from rtl.spec.control_registers import RunState
from rtl.spec.packet import DESCRIPTOR_DTYPE, PACKET_HEADER_DTYPE, STREAM_PACKET_MAGIC, EntryKind
from rtl.spec.wqe import WQE_DTYPE, Opcode
from sim.host import control
from tests.engine.rig import FLAGS, PACKETS, WQES, Rig, record, run_engine

HELD_AT = {0: 1, 1: 3, 2: 4, 3: 2}
"""By stream, the packet that waits for a flag."""


def packet(*entries):
    header = record(PACKET_HEADER_DTYPE, magic=STREAM_PACKET_MAGIC, subgraphs=len(entries))
    return header + b"".join(record(DESCRIPTOR_DTYPE, **entry) for entry in entries)


def stream_of(rig, stream):
    """Packets of empty subgraphs, which end as soon as they start, and one that also waits."""
    address = WQES + 128 * stream
    wait = record(WQE_DTYPE, opcode=Opcode.WAIT, source=FLAGS + 4 * stream, value=1)
    rig.memory.write(address, wait + record(WQE_DTYPE, opcode=Opcode.NOP))
    empty = {"address": address, "window": 1}
    return packet(empty) * HELD_AT[stream] + packet(*[empty] * stream, empty | {"count": 2})


@cocotb.test
async def each_subgraph_keeps_its_stream_and_packet(dut):
    rig = await Rig(dut, latency=4).start()
    starts = []
    for stream in (1, 2, 3):
        rig.memory.write(address := PACKETS + 0x1000 * stream, run := stream_of(rig, stream))
        starts.append(
            {"spare": EntryKind.START, "engine": stream, "address": address, "count": len(run)}
        )
    rig.memory.write(PACKETS, run := packet(*starts) + stream_of(rig, 0))
    await rig.control.apply(control.prepare(PACKETS, len(run), 20_000) + control.launch())
    await rig.bench.until(lambda: len(rig.issued) == len(HELD_AT))

    held = HELD_AT | {0: HELD_AT[0] + 1}
    assert str((await rig.waiting())[1]).startswith("stream 1, packet 3, subgraph 1 is held by a W")
    for stream in (1, 0, 3, 2):
        found = [(w.stream, w.packet, w.subgraph) for w in await rig.waiting()]
        assert found == [(number, at, number) for number, at in held.items()]
        assert not dut.interrupt.value
        rig.set_flag(FLAGS + 4 * stream, 1)
        last = (stream << 28 | held.pop(stream), stream << 28 | stream, 1)
        await rig.bench.until(lambda last=last: last in rig.completed, timeout=1000)
        await rig.bench.cycles(100)
    assert (await rig.result()).state == RunState.DONE


@pytest.mark.block
def test_streams():
    run_engine(__name__, "slice")
