"""A firmware's mistake that the hardware does not report stops a simulation, which names it."""

import cocotb
import pytest

from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import REGION_BYTES, Region, SlotCommands
from rtl.spec.wqe import Opcode
from sim.testbench.launcher import BenchFailure
from tests.engine import programs as rv
from tests.engine.rig import run_engine, wqe
from tests.engine.scripted import (
    ADDRESS,
    BLOCK,
    SLEEP,
    SPIN,
    WORD,
    ScriptedRig,
    command,
    fetch,
    post,
)

WINDOW = 2
REFETCH = fetch(0, BLOCK, 0, 16)
HEADER_LOADS = [rv.lui(ADDRESS, Region.HEADERS * REGION_BYTES >> 12)]
HEADER_LOADS += [rv.load(2, WORD, ADDRESS, 0)] * 40
IDLE = rv.addi(0, 0, 0)
TORN = "no WQE is posted while a fetch overwrites it"
MISTAKES = {
    "accepts only a subgraph that it has been offered": command(1, SlotCommands.ACCEPT, 1),
    "accepts into a free slot": command(0, SlotCommands.ACCEPT, 1),
    "a fetch is of one or more whole WQEs": fetch(0, BLOCK + 64, 0, 16),
    "issues from a live slot": fetch(1, BLOCK, 0, 1) + SLEEP + post(1, 0),
    TORN: REFETCH + [IDLE] * 3 + post(0, 0),  # the two cross, and never meet at one beat
    "no more WQEs in flight than its subgraphs have credits": post(0, 0) + post(0, 1) + post(0, 2),
    "finishes a live slot": command(1, SlotCommands.FINISH, WINDOW),
    "gives back only a slot and credits that were reserved": command(0, SlotCommands.FINISH, 3),
    "gives back all the credits that are still out": command(0, SlotCommands.FINISH, 1),
    "loads no header while a fetch overwrites it": REFETCH + HEADER_LOADS,
    "no more events than their credits and slots allow": fetch(0, BLOCK, 0, 1) * 8,
}
"""By the assertion's words: what firmware does once slot 0 has a subgraph, and its WQEs."""


async def start(dut):
    rig = await ScriptedRig(dut).start()
    rig.nics.delay = lambda request: None
    await rig.admit(0, BLOCK, [wqe(Opcode.SEND)] * 3, window=WINDOW)
    return rig


@cocotb.test
@cocotb.parametrize(number=range(len(MISTAKES)))
async def firmware_makes_a_mistake(dut, number):
    rig = await start(dut)
    await rig.load([*list(MISTAKES.values())[number], SPIN])
    await rig.bench.cycles(200)


@cocotb.test
async def firmware_posts_a_wqe_that_has_partly_arrived(dut):
    rig = await start(dut)
    rig.memory.tiers[1].reads.bytes_per_cycle = CONTROL_WIDTH / 100  # a beat in 100 cycles
    await rig.load([*REFETCH, *[IDLE] * 40, *post(0, 0), SPIN])
    await rig.bench.cycles(200)


def failed_expectation(tests, capfd):
    with pytest.raises(BenchFailure):
        run_engine(__name__, tests=tests)
    (line,) = (line for line in capfd.readouterr().out.splitlines() if "expectation failed" in line)
    return line


@pytest.mark.parametrize(("number", "words"), list(enumerate(MISTAKES)))
def test_an_assertion_names_the_rule_that_firmware_breaks(number, words, capfd):
    assert words in failed_expectation(f"number={number}$", capfd)


def test_a_wqe_stays_torn_while_memory_pauses(capfd):
    assert TORN in failed_expectation("partly_arrived", capfd)
