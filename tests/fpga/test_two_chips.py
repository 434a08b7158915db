"""Two exported `fpga` chips, driven as a board's host would drive them.

On Verilator no register or RAM has an initial value, but for the firmware in its code RAM.
"""

import itertools
import os
import shutil
from pathlib import Path

import cocotb
import pytest
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from hccl_compiler import Collective, compile_program
from hccl_compiler.program_file import save_program
from hccl_compiler.system import FPGA
from hccl_compiler.system_file import override_system
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.engine_registers import EngineRegisters
from rtl.spec.firmware import REGION_BYTES, Region, region_ram_bytes
from rtl.spec.nic_registers import NicRegisters, QpState
from rtl.spec.registers import engine_base, nic_base
from rtl.spec.work import Status
from sim.cli.export import image
from sim.host import control, engine, nic
from sim.host.bus import Block, BusError
from sim.testbench._power_up import NO_INITIAL_VALUES, without_initial_values
from sim.testbench.launcher import build_verilog_testbench, run_testbench
from sim.tools.process import run_logged
from tests.fpga.boards import IMAGES, ends_with, launch, load, pair_of_chips, start, sums_are_right
from tests.fpga.tools import export, icarus_programs, mtia
from tests.power_up import power_up_plusargs

RELEASED = Path(__file__).parents[1] / "compatibility/fb85160"
SCRATCH = range(0x1000, 0x1010)  # where the peer's data starts to land, in each program here
GENERATIONS = ("all_reduce", "generation 1", "generation 2")
STATED_ANSWER_CYCLES = 33_100  # in docs/integration.md


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = export(tmp_path_factory.mktemp("pair"), "--system", "fpga")
    (folder / "pair.v").write_text(pair_of_chips((folder / "mtia.v").read_text()))
    near = override_system(FPGA, {"network.switch_buffer_bytes": 8192})  # a short ACK timeout
    for name, size, algorithm in (("all_reduce", 4 * 555, "ring"), ("broadcast", 64, "direct")):
        program = compile_program(Collective.of_size(name, 2, size), near, algorithm=algorithm)
        save_program(program, folder / f"{name}.hccl")
        for rank in range(2):
            image(folder / f"{name}.hccl", folder / name / str(rank), rank)
    for rank in "01":
        options = ("--rank", rank, "--generation", 1, "-o", folder / "generation 1" / rank)
        assert mtia("image", folder / "all_reduce.hccl", *options).returncode == 0
        image(folder / "all_reduce.hccl", folder / "generation 2" / rank, int(rank), generation=2)
        shutil.copytree(RELEASED / f"image-rank{rank}", folder / "released" / rank)
    return folder


@pytest.fixture
def simulator(folder, monkeypatch):
    monkeypatch.setenv(IMAGES, str(folder))
    names = [*(folder / "mtia.f").read_text().split(), "pair.v", "mtia.vlt"]
    files = without_initial_values({name: (folder / name).read_text() for name in names})
    files["ports.vlt"] = '`verilator_config\npublic_flat_rw -module "pair" -var "*"\n'
    quick_build = ("-MAKEFLAGS", "OPT_FAST=-O0")  # the runs are shorter than the build
    return build_verilog_testbench("pair", files, [*NO_INITIAL_VALUES, *quick_build])


def test_everything_on_verilator(simulator):
    run_testbench(simulator, __name__, plusargs=power_up_plusargs("random"))


@pytest.mark.parametrize("power_up", ["ones", "other random bits"])
def test_reset_is_enough(simulator, power_up):
    tests = "gives_the_sum|does_not_pass_for_done"
    assert (
        run_testbench(simulator, __name__, tests=tests, plusargs=power_up_plusargs(power_up)) == 4
    )


def test_all_reduce_on_icarus(folder, monkeypatch):
    monkeypatch.setenv(IMAGES, str(folder))
    monkeypatch.setenv("PATH", str(icarus_programs()), prepend=os.pathsep)
    (folder / "timescale.f").write_text("+timescale+1ns/1ps\n")
    command = "iverilog -g2005 -s pair -o sim.vvp -f timescale.f -f mtia.f pair.v"
    run_logged(command.split(), log=folder / "icarus.log")
    results = get_runner("icarus").test(
        test_module=__name__,
        hdl_toplevel="pair",
        hdl_toplevel_lang="verilog",
        build_dir=folder,
        test_filter="gives_the_sum",
        seed=1,
    )
    assert get_results(results) == (1, 0)


async def refused(access):
    try:
        await access
    except BusError:
        return True
    return False


@cocotb.test
async def all_reduce_gives_the_sum_on_both_chips(dut):
    await sums_are_right(await start(dut, "all_reduce", stall=0.2))


@cocotb.test
async def later_launches_need_only_new_inputs(dut):
    """Each chip in turn starts a launch long before the other has even stored its input."""
    boards = await start(dut, "all_reduce")
    assert all("launch_counter" in board.image for board in boards)
    await sums_are_right(boards)
    for number, in_turn in ((2, boards), (3, boards[::-1])):
        for board in in_turn:
            board.store_new_input()
            await launch([board])
            await board.bench.cycles(1500)
        for board in boards:
            await ends_with(board, boards[0].input + boards[1].input)
            assert await Block(board).read(ControlRegisters.LAUNCH_NUMBER) == number


@cocotb.test
async def released_images_still_run(dut):
    await sums_are_right(await start(dut, "released"))


@cocotb.test
async def boards_restarted_in_turn_ignore_the_aborted_run(dut):
    """Rank 1 still retries the aborted run when rank 0 has been set up again."""
    first, second = boards = await start(dut, "all_reduce")
    await launch(boards)
    await first.bench.cycles(300)
    await first.reset()
    await first.load("generation 1")
    stale = len(second.tx.frames)
    await first.bench.cycles(4000)
    assert len(second.tx.frames) > stale
    await second.reset()
    await second.load("generation 1")
    await sums_are_right(boards)


async def moments_of_a_run(boards, count):
    """Times a run. Gives a random cycle from each of `count` equal parts of it."""
    await sums_are_right(boards)
    cycles = await Block(boards[0]).read(ControlRegisters.CYCLES)
    rng = boards[0].bench.random
    return [int((part + rng.random()) * cycles / count) for part in range(count)]


async def launch_again(boards, *, for_cycles):
    for board in boards:
        board.store_new_input()
    await launch(boards)
    await boards[0].bench.cycles(for_cycles)


@cocotb.test
async def both_chips_may_be_reset_at_any_moment_of_a_collective(dut):
    """The resets last one cycle, and need not come together."""
    boards = await start(dut, GENERATIONS[0], stall=0.1)
    images, rng = itertools.islice(itertools.cycle(GENERATIONS), 1, None), boards[0].bench.random
    for moment in await moments_of_a_run(boards, 3):
        await launch_again(boards, for_cycles=moment)
        for board in rng.sample(boards, 2):
            await board.reset(cycles=1)
            await board.bench.cycles(rng.randrange(30))
        for board in boards:
            assert not board.irq.value
            assert await Block(board).read(ControlRegisters.STATE) == RunState.IDLE
        await load(boards, next(images))
        await sums_are_right(boards)


@cocotb.test
async def a_chip_whose_peer_is_reset_is_not_done_over_wrong_data(dut):
    """The peer comes back at once, with new inputs, and runs while the other's old QP is live."""
    boards = await start(dut, GENERATIONS[0], stall=0.1)
    images, states = itertools.islice(itertools.cycle(GENERATIONS), 1, None), []
    watchdog = ControlRegisters.WATCHDOG.writes(1500)
    early, late = await moments_of_a_run(boards, 2)
    for turn, moment in enumerate([early, late, 2 * late + 100]):
        victim, survivor = boards[turn % 2], boards[1 - turn % 2]
        await survivor.apply(watchdog)
        await launch_again(boards, for_cycles=moment)
        total = victim.input + survivor.input
        await victim.reset(cycles=1)
        await victim.load(next(images))
        await victim.apply(watchdog + victim.image["launch"])

        assert (await victim.result()).state == RunState.FAULTED
        states.append((await survivor.result()).state)
        if states[-1] == RunState.DONE:  # it had all that it needed
            await ends_with(survivor, total)
        for board in boards:
            await board.recover()
        await load(boards, next(images))
        await sums_are_right(boards)
    assert (states[0], states[-1]) == (RunState.FAULTED, RunState.DONE)


@cocotb.test
async def a_write_error_is_named_though_it_flushes_other_work(dut):
    boards = await start(dut, "released")
    boards[0].memory.unwritable = SCRATCH
    await launch(boards)
    here, there = [(await board.result()).fault for board in boards]
    assert (here.status, here.nic, here.qp) == (Status.MEMORY_ERROR, 0, 0)
    assert there.status == Status.REMOTE_OPERATION_ERROR


@cocotb.test
@cocotb.parametrize(error_comes=["soon", "late", "early"])
async def a_flag_behind_a_failed_write_does_not_pass_for_done(dut, error_comes):
    """The receiver only waits, so no completion brings it the error. That may come after the flag
    has been acted on, or before the launch."""
    root, receiver = await start(dut, "broadcast")
    responses = receiver.axi.write_if.b_channel
    receiver.memory.unwritable = SCRATCH
    responses.queue_occupancy_limit = -1
    responses.pause = error_comes == "late"
    await launch([root])
    if error_comes == "early":
        await root.result()
    await launch([receiver])
    if error_comes == "late":
        await root.bench.cycles(1200)
        responses.pause = False
    result = await receiver.result()
    assert (result.state, result.fault.status) == (RunState.FAULTED, Status.MEMORY_ERROR)


@cocotb.test
async def a_read_error_is_named_at_its_wqe(dut):
    boards = await start(dut, "released")
    boards[0].memory.unreadable = boards[0].span("input")[2048:]
    await launch(boards)
    fault = (await boards[0].result()).fault
    assert (fault.status, fault.wqe) == (Status.MEMORY_ERROR, 2)


@cocotb.test
async def the_host_is_answered_when_memory_stops(dut):
    board, _ = boards = await start(dut, "released")
    block = Block(board, nic_base(0))
    board.axi.write_if.b_channel.pause = True
    await board.apply(ControlRegisters.WATCHDOG.writes(1000))
    await launch(boards)
    assert (await board.result()).fault.status == Status.TIMED_OUT

    began = board.bench.cycle
    assert await refused(block.apply(nic.fail_qp(0)))
    assert await refused(block.apply(NicRegisters.QP_INDEX.writes(1)))  # the command still uses it
    assert await block.read(NicRegisters.QP_INDEX) == 0
    assert board.bench.cycle - began < STATED_ANSWER_CYCLES

    board.axi.write_if.b_channel.pause = False
    await board.bench.cycles(1000)
    assert (await nic.read_qp(block, 0)).state == QpState.ERROR
    await board.apply(control.abort())
    assert not (await control.read_result(Block(board))).draining


@cocotb.test
async def a_stalled_ethernet_port_holds_up_no_recovery(dut):
    board, _ = boards = await start(dut, "released")
    board.tx._channel.stall = 1
    await board.apply(ControlRegisters.WATCHDOG.writes(1000))
    await launch(boards)
    assert (await board.result()).fault.status == Status.TIMED_OUT
    began = board.bench.cycle
    await Block(board, nic_base(0)).apply(nic.fail_qp(0))
    await board.apply(control.abort())
    assert board.bench.cycle - began < 1000


@cocotb.test
async def an_access_outside_a_window_is_refused_and_changes_nothing(dut):
    board, _ = await start(dut)
    block, size = Block(board, engine_base(0)), region_ram_bytes(FPGA.chip.engine)
    data = Region.DATA * REGION_BYTES
    first_word = await engine.read_ram(block, 0, 4)
    for address in (size, 2, data + size, data + 1, Region.HEADERS * REGION_BYTES, 1 << 31):
        assert await refused(block.apply(EngineRegisters.RAM_WRITE.writes(address=address, word=0)))
        assert await refused(engine.read_ram(block, address, 4))
    assert await engine.read_ram(block, 0, 4) == first_word != bytes(4)
    for address in (size - 4, data + size - 4):
        await block.apply(EngineRegisters.RAM_WRITE.writes(address=address, word=0x0403_0201))
        assert await engine.read_ram(block, address, 4) == bytes([1, 2, 3, 4])
    assert await refused(block.apply(EngineRegisters.CORE.writes(3)))

    block = Block(board, nic_base(0))
    assert await refused(block.apply([(NicRegisters.QP_INDEX.offset, 1 << 16)]))
    assert await refused(block.apply([(NicRegisters.QP_COMMAND.offset, 4)]))
    await block.apply(NicRegisters.QP_INDEX.writes(FPGA.chip.nic.qps))
    assert await refused(block.read(NicRegisters.QP_STATUS))
