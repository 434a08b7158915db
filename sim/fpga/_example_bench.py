"""An example testbench: two chips, joined by cables, complete an AllReduce.

It needs only the files in this folder, a simulator, and `pip install cocotb cocotbext-axi`:

    python example_bench.py icarus      # or verilator

mtia_pair.v holds the two chips. Their ports have the prefixes rank0_ and rank1_.
"""

import json
import logging
import os
import random
import struct
import sys
import warnings
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner
from cocotbext import axi
from cocotbext.axi.sparse_memory import SparseMemory

HERE = Path(__file__).resolve().parent
DONE = 2


def settings() -> dict[str, Any]:
    return json.loads((HERE / "example_bench.json").read_text())


def start_clock(signal: Any, hertz: float) -> None:
    Clock(signal, 2 * round(1e12 / hertz / 2), unit="ps").start()


class Chip:
    """One chip, with its host, its memory and its MACs."""

    def __init__(self, dut: Any, rank: int) -> None:
        self.dut, self.prefix, chip = dut, f"rank{rank}_", settings()
        self.image = json.loads((HERE / f"rank{rank}-image.json").read_text())
        self.state_address = chip["state_address"]
        clocking = dut.clk, dut.rst
        self.host = axi.AxiLiteMaster(self.bus(axi.AxiLiteBus, "s_axil_host"), *clocking)
        self.memory = SparseMemory(1 << 62)
        for port in chip["read_ports"]:
            axi.AxiRamRead(self.bus(axi.AxiReadBus, port), *clocking, mem=self.memory)
        for port in chip["write_ports"]:
            axi.AxiRamWrite(self.bus(axi.AxiWriteBus, port), *clocking, mem=self.memory)

        self.sent, self.arriving = [], []
        for nic in range(chip["nics"]):
            clock = dut.mac_clk if chip["mac_clock_hz"] else dut.clk
            tx = self.bus(axi.AxiStreamBus, f"m_axis_nic{nic}_tx")
            rx = self.bus(axi.AxiStreamBus, f"s_axis_nic{nic}_rx")
            self.sent.append(axi.AxiStreamSink(tx, clock, dut.rst))
            self.arriving.append(axi.AxiStreamSource(rx, clock, dut.rst))

    def bus(self, kind: Any, port: str) -> Any:
        return kind.from_prefix(self.dut, self.prefix + port)

    async def write_registers(self, step: str) -> None:
        for address, word in self.image[step]:
            response: Any = await self.host.write(address, word.to_bytes(4, "little"))
            assert response.resp == axi.AxiResp.OKAY, f"{address:#x} was refused"

    async def set_up(self) -> list[float]:
        """Gives the chip's input, which is whole numbers so that every sum is exact."""
        for segment in self.image["memory"]:
            self.memory.write(segment["address"], (HERE / segment["file"]).read_bytes())
        place = self.image["operations"][0]["input"]
        numbers = [float(random.randrange(1000)) for _ in range(place["bytes"] // 4)]
        self.memory.write(place["address"], struct.pack(f"<{len(numbers)}f", *numbers))
        await self.write_registers("setup")
        return numbers

    async def output(self) -> list[float]:
        irq = self.dut[self.prefix + "irq"]
        if not irq.value:
            await RisingEdge(irq)
        assert await self.host.read_dword(self.state_address) == DONE
        await self.write_registers("acknowledge")
        place = self.image["operations"][0]["output"]
        data = self.memory.read(place["address"], place["bytes"])
        return [number for (number,) in struct.iter_unpack("<f", data)]


async def cable(sent: Any, arriving: Any) -> None:
    while True:
        await arriving.send((await sent.recv()).tdata)


@cocotb.test(timeout_time=10, timeout_unit="ms")
async def all_reduce_gives_the_sum_on_both_chips(dut: Any) -> None:
    logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="cocotbext")
    dut.rst.value = 1
    start_clock(dut.clk, settings()["clock_hz"])
    start_clock(dut.mac_clk, settings()["mac_clock_hz"] or settings()["clock_hz"])
    await ClockCycles(dut.mac_clk, 4)
    chips = [Chip(dut, rank) for rank in range(2)]
    for sender, receiver in (chips, chips[::-1]):
        for ends in zip(sender.sent, receiver.arriving, strict=True):
            cocotb.start_soon(cable(*ends))
    await ClockCycles(dut.clk, 4)
    dut.rst.value = 0

    first, second = [await chip.set_up() for chip in chips]
    for chip in chips:
        await chip.write_registers("launch")
    for chip in chips:
        assert await chip.output() == [a + b for a, b in zip(first, second, strict=True)]


def main(simulator: str = "icarus") -> None:
    sources = [HERE / name for name in [*(HERE / "mtia.f").read_text().split(), "mtia_pair.v"]]
    options = {
        # cocotb asks for SystemVerilog, in which some signals would stay unknown.
        "icarus": ["-g2005"],
        # With every signal in view, the build would take minutes. mtia_pair.v shows its ports.
        "verilator": [str(HERE / "mtia.vlt"), "--no-public-flat-rw"],
    }
    os.environ["MAKEFLAGS"] = "OPT_FAST=-O0"  # the run is far shorter than the build
    runner = get_runner(simulator)
    runner.build(
        sources=sources,
        hdl_toplevel="mtia_pair",
        build_args=options.get(simulator, []),
        build_dir=HERE / f"sim_{simulator}",
        timescale=("1ns", "1ps"),
    )
    results = runner.test(test_module=Path(__file__).stem, hdl_toplevel="mtia_pair", seed=1)
    ran, failed = get_results(results)
    sys.exit(failed or not ran)


if __name__ == "__main__":
    main(*sys.argv[1:])
