"""The control block needs nothing of its power-up values, and one cycle of reset clears it."""

import cocotb
import pytest

from rtl.spec._identity import config_hash
from rtl.spec.control_registers import ControlRegisters, FaultReport
from rtl.spec.layout import pack
from rtl.spec.work import Status
from sim.host import control
from tests.control.random_streams import random_streams, run_random_streams
from tests.control.rig import CONFIG, COUNTER, Rig, run_on_control

CONSTANTS = {
    ControlRegisters.IDENTITY: config_hash(CONFIG) << 32 | 0x4D54_4941,
    ControlRegisters.CLOCK_HZ: 1_900_000_000,
    ControlRegisters.ENGINES: 3,
    ControlRegisters.NICS: 3,
    ControlRegisters.STREAMS: 4,
    ControlRegisters.HAS_GRID: 1,
}
"""Every other register is zero after a reset."""
QUIET_OUTPUTS = [
    *("interrupt", "isolate", "m_axi_read_arvalid", "grid_tasks_valid", "grid_cancel"),
    *(f"engines{n}_{name}" for n in range(3) for name in ("subgraphs_valid", "abort", "launch")),
    *(f"nics{n}_ending" for n in range(3)),
    "registers_response_valid",
]


async def is_as_new(rig):
    for _ in range(6):
        await rig.bench.cycles(1)
        assert [name for name in QUIET_OUTPUTS if int(rig.bench.dut[name].value)] == []
    for register in ControlRegisters.registers():
        assert await rig.block.read(register) == CONSTANTS.get(register, 0), register.name
    assert not rig.port.bytes_read and not rig.started and not rig.grid.taken
    rig.set_counter(6, 5)
    await run_random_streams(rig, 5)
    assert await rig.block.read(ControlRegisters.LAUNCH_NUMBER) == 7


@cocotb.test
async def it_works_from_power_up(dut):
    await is_as_new(await Rig(dut).start())


@cocotb.test
@cocotb.parametrize(trouble=["none", "engine", "qp", "counter", "abort"])
async def a_reset_at_any_moment_leaves_nothing_behind(dut, trouble):
    rig = await Rig(dut, stall=0.2, latency=8).start()
    rng = rig.bench.random
    for earliest in (0, 25, 50, 100):
        await rig.block.apply(ControlRegisters.SCRATCH.writes(2**32 - 1))
        rig.memory.broken = [range(COUNTER, COUNTER + 1)] if trouble == "counter" else []
        await rig.launch(random_streams(rig, 30)[0], watchdog=2**32 - 1)
        await rig.bench.cycles(earliest + rng.randrange(25))
        if trouble == "engine":
            report = rng.getrandbits(128) | pack(FaultReport, status=Status.BAD_WQE)
            rng.choice(rig.engines).fault.set(report)
        elif trouble == "qp":
            rng.choice(rig.nics).fail(Status.MEMORY_ERROR, qp=2**16 - 1)
        rig.engines[0].can_drain = False
        writes = control.abort() if trouble == "abort" else ControlRegisters.SCRATCH.writes(1)
        access = cocotb.start_soon(rig.block.apply(writes))
        await rig.bench.cycles(rng.randint(1, 12))
        access.cancel()
        await rig.reset(cycles=1)
        await is_as_new(rig)


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "power_up")])
def test_resets(power_up, tests):
    run_on_control(__name__, tests=tests, power_up=power_up)
