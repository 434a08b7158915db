"""The control block as the `fpga` chip has it: with one stream, and no grid port."""

import dataclasses

import cocotb
import pytest

from rtl.control.control import Control
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.packet import EntryKind
from rtl.spec.work import Status
from sim.host.control import Fault
from tests.blocks import run_block
from tests.control.rig import CONFIG, COUNTER, Rig, descriptor, entry, mixed_packet, task, wait


@cocotb.test
async def it_refuses_tasks_and_other_streams_and_runs_all_else(dut):
    rig = await Rig(dut, stall=0.3).start()
    rig.set_counter(3, 2)
    first = mixed_packet(descriptor(engine=2), spare=COUNTER)
    for refused, status in [
        (task(0), Status.NO_GRID),
        (entry(EntryKind.START, engine=1), Status.BAD_PACKET),
        (wait(1, 0), Status.BAD_PACKET),
    ]:
        assert await rig.refusal_of(first + mixed_packet(refused)) == Fault(status, packet=1)
    result = await rig.run(first + mixed_packet(wait(0, 1), descriptor(engine=1)))
    assert result.state == RunState.DONE
    assert [subgraph["engine"] for subgraph in rig.started] == [2, 1]
    assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == 4
    assert await rig.block.read(ControlRegisters.HAS_GRID) == 0


@pytest.mark.block
def test_without_a_grid():
    run_block(Control(dataclasses.replace(CONFIG, streams=1), extended=True), "control", __name__)
