"""The figures, against arithmetic on the library's own tables and on the stated stand-ins."""

import gzip
import platform
import re
import shutil

import numpy as np
import pytest
import typer
from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from typer.testing import CliRunner

from hccl_compiler.errors import HcclError
from sim.make._timing.__main__ import time_blocks
from sim.make._timing.blocks import BLOCKS, Block
from sim.make._timing.comparison import compare
from sim.make._timing.flow import time_module
from sim.make._timing.liberty import load_library
from sim.make._timing.logic import End, Kind, Logic
from sim.make._timing.netlist import Catalogue, Netlist
from sim.make._timing.sta import analyse, find_sta
from sim.tools.process import ToolError

PERIOD_PS = 1000 / 1.9


class Tables:
    """One cell's part of a Liberty file, read without the flow's parser."""

    def __init__(self, folder, group, cell):
        text = gzip.decompress(next(folder.glob(f"*_{group}_*")).read_bytes()).decode()
        self.text = text.split(f"cell ({cell}_ASAP7_75t_R)")[1].split("  cell (")[0]

    def load_ff(self, pin, edge):
        about = self.text.split(f"    pin ({pin})")[1]
        return float(re.search(rf"{edge}_capacitance_range \(.*, (.*)\)", about)[1])

    def look_up(self, table, row, column, *, after="timing ()"):
        body = self.text.split(after, 1)[1].split(f"{table} (")[1].split("}")[0]
        rows, columns, *values = (
            [float(number) for number in line.split(",")] for line in re.findall('"(.*)"', body)
        )
        return on_line(rows, [on_line(columns, each, column) for each in values], row)


def on_line(xs, ys, x):
    at = min(max(np.searchsorted(xs, x), 1), len(xs) - 1)
    return ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) / (xs[at] - xs[at - 1])


def ring(library, inverters):
    """A register that loads its own value, by way of an odd number of inverters."""
    logic = Logic()
    inverted = logic.start(Kind.REGISTER, "held")
    logic.ends.append(End(Kind.REGISTER, "held", inverted ^ 1, start=inverted >> 1))
    catalogue = Catalogue(library, logic)
    cells = [0, *map(catalogue.number_of, [*logic.starts, *logic.ends])]
    cells += [catalogue.numbers[f"{name}_ASAP7_75t_R"] for name in inverters]
    sources = np.zeros((len(cells), 6), dtype=int)
    sources[3:, 0] = [len(cells) - 1, 2, *range(4, len(cells) - 1)]
    return Netlist(logic, catalogue, np.array(cells), sources)


def test_a_chain_of_known_gates_takes_what_their_tables_say(asap7, library, tmp_path):
    names = ["INVx1", "INVx4", "INVxp33", "INVx2", "INVx1"]
    flip_flop = Tables(asap7, "SEQ", "DFFHQNx1")
    inverters = [Tables(asap7, "INVBUF", name) for name in names]
    loads = [*((inverter, "A") for inverter in inverters), (flip_flop, "D")]
    paths = []
    for edges in (["rise", "fall"] * 3, ["fall", "rise"] * 3):
        time, slew = 0, 20
        for driver, (load, pin), edge in zip([flip_flop, *inverters], loads, edges, strict=True):
            load_ff = load.load_ff(pin, edge)
            time += driver.look_up(f"cell_{edge}", slew, load_ff)
            slew = driver.look_up(f"{edge}_transition", slew, load_ff)
        setup = flip_flop.look_up(f"{edges[-1]}_constraint", slew, 20, after="setup_rising")
        paths.append(time + setup)

    (route,) = analyse(ring(library, names), library, [0], tmp_path).routes
    assert route.slack_ps == pytest.approx(PERIOD_PS - max(paths), abs=0.1)


def test_gates_that_differ_from_the_logic_are_refused(library):
    compare(ring(library, ["INVx1"]))
    with pytest.raises(ToolError, match="another value than the RTL for held"):
        compare(ring(library, ["INVx1", "INVx1"]))


def test_an_end_that_opensta_does_not_time_is_refused(library, tmp_path):
    netlist = ring(library, ["INVx1"])
    netlist.sources[3, 0] = 0  # a net that nothing drives
    with pytest.raises(ToolError, match="OpenSTA"):
        analyse(netlist, library, [0], tmp_path)


def test_an_edge_too_slow_for_the_tables_is_refused(library, tmp_path):
    netlist = ring(library, ["INVxp33", *["INVx13"] * 4])
    netlist.sources[5:, 0] = 4  # the least inverter drives all the others
    with pytest.raises(ToolError, match="VIOLATED"):
        analyse(netlist, library, [0], tmp_path)


def test_rams_and_ports_take_their_stated_parts_of_the_cycle(library):
    text = """module top(input clk, input [7:0] from, to, input a, output reg y);
      reg [15:0] words [0:255];
      reg [15:0] word;
      reg taken;
      always @(posedge clk) begin
        word <= words[from];
        words[to] <= {word[14:0], taken};
        taken <= a;
        y <= word[15];
      end
    endmodule"""
    result = time_module({"top.v": text}, "top", library)
    slacks = re.findall(r"^ *(\d+)  (?: +0  )?(\S.*?)(?: <- .*)?$", result.report, re.MULTILINE)
    slack = {end: int(ps) for ps, end in slacks}
    assert (result.ram_bits, result.flip_flops) == (256 * 16, 2)
    assert slack["RAM words:write_data"] == round(PERIOD_PS - 218 - 50)
    # The port's driver takes a few picoseconds to charge the RAM's pin.
    assert 3 < PERIOD_PS - 263 - 50 - slack["RAM words:read_address"] < 15
    assert 0 < PERIOD_PS - 263 - slack["taken"] < 15  # a flip-flop's set-up
    assert 60 < 263 - slack["port y"] < 110  # a flip-flop, an inverter and the port's driver


def test_a_stored_result_is_not_used_for_another_clock(library, monkeypatch):
    text = "module top(input clk, a, output reg y); always @(posedge clk) y <= a; endmodule"
    before = time_module({"top.v": text}, "top", library)
    monkeypatch.setattr("sim.make._timing.assumptions.PERIOD_PS", 250)
    assert time_module({"top.v": text}, "top", library).slack_ps < 0 < before.slack_ps


class Squarer(wiring.Component):
    a: In(12)
    y: Out(12)

    def __init__(self, times):
        self._times = times
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        value = operand = Signal(12, name="operand")
        for _ in range(self._times):
            square = Signal(12)
            m.d.comb += square.eq((value * value)[6:])
            value = square
        m.d.sync += [operand.eq(self.a), self.y.eq(value)]
        return m


def test_the_command_fails_for_a_slow_block_and_names_its_path(asap7, tmp_path, monkeypatch):
    monkeypatch.setitem(BLOCKS, "quick", Block("Quick", "quick", lambda: Squarer(0)))
    monkeypatch.setitem(BLOCKS, "slow", Block("Slow", "slow", lambda: Squarer(3)))
    app = typer.Typer()
    app.command()(time_blocks)
    options = ["--liberty", str(asap7), "--output", str(tmp_path)]
    assert CliRunner().invoke(app, [*options, "quick"]).exit_code == 0

    run = CliRunner().invoke(app, [*options, "quick", "slow"])
    assert str(run.exception) == "slower than 1.9 GHz: slow"
    gigahertz, slack = re.search(r"^Slow +1 +(\S+) +(\S+)", run.stdout, re.MULTILINE).groups()
    assert float(gigahertz) == pytest.approx(1000 / (PERIOD_PS - int(slack)), abs=0.011)
    report = (tmp_path / "slow.txt").read_text()
    assert re.search(rf"^ *{slack} +12  y <- operand$", report, re.MULTILINE)
    assert re.search(rf"Starts of late paths.*\n *{slack}  operand\n", report)


def test_plain_files_beside_another_corner_give_the_same_cells(
    asap7, library, tmp_path, monkeypatch
):
    monkeypatch.setenv("MTIA_CACHE", str(tmp_path / "cache"))
    for path in asap7.glob("*.lib.gz"):
        name = path.stem.replace("nldm", "nldm_211120")
        (tmp_path / name).write_bytes(gzip.decompress(path.read_bytes()))
        (tmp_path / name.replace("TT", "SS")).write_text("another corner")
    assert load_library(tmp_path).cells == library.cells


@pytest.mark.parametrize(
    ("suffix", "content", "complaint"),
    [
        (".txt", b"", "has no file like asap7sc7p5t_AO_RVT_TT_nldm.lib"),
        (".lib", b"<html>Not found</html>", "AO_RVT_TT_nldm.lib has none of ASAP7's cells"),
        (".lib", b"library (x) { cell (y) {", "ends inside a cell group"),
        (".lib.gz", gzip.compress(b"library (x) { }", mtime=0)[:-9], "cannot read .* as a Liberty"),
    ],
    ids=["absent", "not Liberty", "cut short", "gzip cut short"],
)
def test_a_wrong_folder_gets_a_clear_error(tmp_path, monkeypatch, suffix, content, complaint):
    monkeypatch.setenv("MTIA_CACHE", str(tmp_path / "cache"))
    for group in ("AO", "INVBUF", "OA", "SEQ", "SIMPLE"):
        (tmp_path / f"asap7sc7p5t_{group}_RVT_TT_nldm{suffix}").write_bytes(content)
    with pytest.raises(HcclError, match=complaint):
        load_library(tmp_path)
    with pytest.raises(HcclError, match="is not a folder"):
        load_library(tmp_path / "missing")


def test_off_debian_it_asks_for_sta(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"PRETTY_NAME": "Fedora"})
    with pytest.raises(ToolError, match=r"no `sta` on PATH.* not Fedora"):
        find_sta()
