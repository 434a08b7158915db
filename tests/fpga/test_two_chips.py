"""Two `fpga` chips, from exported files alone, with cocotbext-axi for their hosts and memories."""

import json
import logging
import os
import re
from pathlib import Path

import cocotb
import numpy as np
import pytest
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner
from cocotbext.axi import AxiBus, AxiLiteBus, AxiLiteMaster, AxiRam, AxiResp

from sim.testbench.bench import Bench
from sim.testbench.ethernet import Cable, FrameSink, FrameSource
from sim.testbench.launcher import build_verilog_testbench, run_testbench
from sim.tools.process import run_logged
from tests.fpga.tools import export, icarus_programs, mtia

ELEMENTS = 555
STATE, DONE = 0x20, 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = export(tmp_path_factory.mktemp("pair"), "--system", "fpga")
    (folder / "pair.v").write_text(pair_of_chips((folder / "mtia.v").read_text()))
    request = f"all_reduce --system fpga --ranks 2 --size {4 * ELEMENTS} --algorithm ring"
    assert mtia("compile", *request.split(), "-o", folder / "p.hccl").returncode == 0
    for rank in "01":
        assert mtia("image", folder / "p.hccl", "--rank", rank, "-o", folder / rank).returncode == 0
    return folder


def pair_of_chips(verilog):
    (top,) = re.findall(r"^module mtia\(.*?^endmodule", verilog, re.M | re.S)
    ports = re.findall(r"^  (input|output) (\[.*\] )?(?!clk;|rst;)(\w+);", top, re.M)
    declarations, instances = ["input clk", "input rst"], []
    for rank in range(2):
        declarations += [f"{flow} {width}{prefixed(name, rank)}" for flow, width, name in ports]
        pins = "".join(f", .{name}({prefixed(name, rank)})" for _, _, name in ports)
        instances.append(f"mtia chip{rank}(.clk(clk), .rst(rst){pins});\n")
    return f"module pair({', '.join(declarations)});\n{''.join(instances)}endmodule\n"


def prefixed(port, rank):
    return re.sub(r"^([ms]_axi[ls]?_)?", rf"\1rank{rank}_", port)


def test_all_reduce_on_verilator(folder, monkeypatch):
    monkeypatch.setenv("IMAGES", str(folder))
    names = [*(folder / "mtia.f").read_text().split(), "pair.v", "mtia.vlt"]
    files = {name: (folder / name).read_text() for name in names} | {
        "ports.vlt": '`verilator_config\npublic_flat_rw -module "pair" -var "*"\n',
    }
    quick_build = ("-MAKEFLAGS", "OPT_FAST=-O0")  # the run is far shorter than the build
    assert run_testbench(build_verilog_testbench("pair", files, quick_build), __name__) == 1


def test_all_reduce_on_icarus(folder, monkeypatch):
    monkeypatch.setenv("IMAGES", str(folder))
    monkeypatch.setenv("PATH", str(icarus_programs()), prepend=os.pathsep)
    (folder / "timescale.f").write_text("+timescale+1ns/1ps\n")
    command = "iverilog -g2005 -s pair -o sim.vvp -f timescale.f -f mtia.f pair.v"
    run_logged(command.split(), log=folder / "icarus.log")
    results = get_runner("icarus").test(
        test_module=__name__,
        hdl_toplevel="pair",
        hdl_toplevel_lang="verilog",
        build_dir=folder,
        seed=1,
    )
    assert get_results(results) == (1, 0)


class Board:
    """Follows the steps of docs/integration.md."""

    def __init__(self, bench, rank):
        dut = bench.dut
        self.folder = Path(os.environ["IMAGES"]) / str(rank)
        self.image = json.loads((self.folder / "image.json").read_text())
        self.irq = dut[f"rank{rank}_irq"]
        self.host = AxiLiteMaster(
            AxiLiteBus.from_prefix(dut, f"s_axil_rank{rank}_host"), dut.clk, dut.rst
        )
        self.ram = AxiRam(
            AxiBus.from_prefix(dut, f"m_axi_rank{rank}_memory"), dut.clk, dut.rst, size=1 << 31
        )
        reads, writes = self.ram.read_if, self.ram.write_if
        for channel in (reads.ar_channel, reads.r_channel, writes.aw_channel, writes.w_channel):
            channel.set_pause_generator(iter(lambda: bench.chance(0.2), None))
        self.tx = FrameSink(bench, f"rank{rank}_nic0_tx", gbit_per_s=5)
        self.rx = FrameSource(bench, f"rank{rank}_nic0_rx")

    async def load(self, data):
        for segment in self.image["memory"]:
            self.ram.write(segment["address"], (self.folder / segment["file"]).read_bytes())
        self.ram.write(self.image["operations"][0]["input"]["address"], data.tobytes())
        await self.replay("setup")

    async def replay(self, step):
        for address, word in self.image[step]:
            assert (await self.host.write(address, word.to_bytes(4, "little"))).resp == AxiResp.OKAY


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def all_reduce_gives_the_sum_on_both_chips(dut):
    logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.WARNING)
    bench = Bench(dut, clock_hz=80_000_000)
    boards = [Board(bench, rank) for rank in range(2)]
    for sender, receiver in (boards, boards[::-1]):
        Cable(sender.tx, receiver.rx, latency=20)
    await bench.start()

    inputs = np.random.default_rng(1).standard_normal((2, ELEMENTS), np.float32)
    for task in [cocotb.start_soon(b.load(data)) for b, data in zip(boards, inputs, strict=True)]:
        await task
    for board in boards:
        await board.replay("launch")
    await bench.until(lambda: all(board.irq.value for board in boards), timeout=10_000)
    for board in boards:
        assert await board.host.read_dword(STATE) == DONE
        output = board.image["operations"][0]["output"]
        assert board.ram.read(output["address"], output["bytes"]) == inputs.sum(axis=0).tobytes()
        await board.replay("acknowledge")
        await bench.until(lambda board=board: not board.irq.value, timeout=10)
