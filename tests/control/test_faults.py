"""What the engines and the NICs tell the control block, and how it reports their faults."""

import cocotb
import pytest

from rtl.spec.control_registers import ControlRegisters, FaultReport, RunState
from rtl.spec.layout import pack
from rtl.spec.work import Status
from sim.host import control
from sim.host.control import Fault
from tests.control.rig import CONFIG, Rig, descriptor, packet, run_on_control

NAMING_CYCLES = 1024 + 8 * CONFIG.nic.qps  # in docs/engine.md


async def stuck(rig):
    rig.engines[0].pace = 0
    await rig.launch(packet(descriptor()), watchdog=0)
    await rig.bench.until(lambda: rig.started)


@cocotb.test
async def done_waits_for_the_writes_of_every_nic(dut):
    rig = await Rig(dut).start()
    for nic in rig.nics:
        nic.writing.set(1)
        await stuck(rig)
        assert not any(each.ending.value for each in rig.nics)
        rig.engines[0].pace = 1
        await rig.bench.cycles(30)
        assert all(each.ending.value for each in rig.nics) and not rig.interrupt.value
        nic.writing.set(0)
        assert (await rig.result()).state == RunState.DONE


@cocotb.test
async def a_write_that_fails_after_the_last_packet_is_a_fault(dut):
    """The NIC's news that the write has ended comes in the same cycle as that of its failure."""
    rig = await Rig(dut).start()
    nic = rig.nics[2]
    nic.writing.set(1)
    await rig.launch(packet())
    await rig.bench.until(lambda: nic.ending.value)
    nic.writing.set(0)
    nic.fail(Status.MEMORY_ERROR, qp=0xFFFF)
    began = rig.bench.cycle
    await rig.bench.until(lambda: rig.interrupt.value)
    assert rig.bench.cycle - began == NAMING_CYCLES + 4
    assert (await rig.result()).fault == Fault(Status.MEMORY_ERROR, packet=1, nic=2, qp=0xFFFF)


@cocotb.test
async def only_an_engine_with_the_same_cause_names_the_wqe(dut):
    rig = await Rig(dut).start()
    for number, nic in enumerate(rig.nics):
        status, qp = Status.REMOTE_ACCESS_ERROR, rig.bench.random.getrandbits(16)
        cause = {"status": status, "has_qp": 1, "nic": number, "qp": qp}
        nic.fail(status, qp)  # before the launch
        await rig.launch(packet(descriptor()))
        for field, bits in (("status", 8), ("has_qp", 1), ("nic", 8), ("qp", 16)):
            for bit in range(bits):
                other = cause | {field: cause[field] ^ 1 << bit}
                rig.engines[number].fault.set(pack(FaultReport, **other))
                await rig.bench.cycles(3)
        assert dut.isolate.value and not rig.interrupt.value and not rig.started
        rig.engines[number].fault.set(pack(FaultReport, **cause, has_wqe=1, wqe_or_pc=5))
        await rig.bench.until(lambda: rig.interrupt.value, timeout=5)
        assert (await rig.result()).fault == Fault(status, 0, None, number, 5, number, qp)
        nic.status.set(Status.SUCCESS)
        await rig.block.apply(control.abort())


@cocotb.test
async def a_qp_that_fails_after_another_fault_isolates_the_chip_too(dut):
    rig = await Rig(dut).start()
    result = await rig.run(packet(descriptor(window=0)))
    for bit in range(8):
        assert not dut.isolate.value
        rig.nics[bit % CONFIG.nics].fail(1 << bit, qp=1)
        await rig.bench.cycles(3)
        rig.nics[bit % CONFIG.nics].status.set(Status.SUCCESS)
        assert (await rig.result()).fault == result.fault
        assert dut.isolate.value
        await rig.block.apply(control.abort())
        await rig.run(packet(descriptor(window=0)))


@cocotb.test
async def an_engines_report_reaches_the_host_whole(dut):
    rig = await Rig(dut).start()
    rng = rig.bench.random
    ours = pack(
        FaultReport, has_engine=1, engine=0xFF, has_stream=1, stream=0xF, subgraph=0xF << 28
    )
    for bit in range(8):
        number = bit % CONFIG.engines
        bits = rng.getrandbits(128)
        for noise in (bits, ~bits % 2**128):
            await stuck(rig)
            report = noise & ~0xFF | 1 << bit
            rig.engines[number].fault.set(report)
            await rig.bench.until(lambda: rig.interrupt.value, timeout=5)
            expected = report & ~ours | pack(FaultReport, has_engine=1, engine=number)
            assert await rig.block.read(ControlRegisters.FAULT) == expected
            await rig.block.apply(control.abort())


@cocotb.test
async def an_abort_clears_the_faults_of_all_engines_in_any_cycle(dut):
    rig = await Rig(dut).start()
    for delay in range(4):
        await stuck(rig)
        for engine in rig.engines:
            engine.fault.set(pack(FaultReport, status=Status.BAD_WQE))
        await rig.bench.cycles(delay)
        await rig.abort_and_run_again()


@pytest.mark.block
def test_faults():
    run_on_control(__name__)
