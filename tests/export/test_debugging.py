"""What the Verilog has for those who debug it: assertions, state names and source references."""

import linecache
import re
import subprocess

import pytest
from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.control.run_reader import RunReader
from rtl.engine.setter import Setter
from rtl.export._references import REFERENCE
from rtl.export.verilog import convert
from tests.fpga.tools import icarus_programs

ODD_TEXT = 'the count is below 3: "100%d" \\ */ `x'


class Counter(wiring.Component):
    step: In(1)
    count: Out(2)

    def __init__(self, *, checks_drive_logic=False):
        self._checks_drive_logic = checks_drive_logic
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        with m.FSM():
            with m.State("first step"), m.If(self.step):
                m.next = "counting"
            with m.State("counting"), m.If(self.step):
                m.d.sync += self.count.eq(self.count + 1)
        checks = Checks(m, platform)
        checks.guarantee(ODD_TEXT, self.count < 3)
        checks.expect("steps are not back to back", ~checks.past(self.step), when=self.step)
        checks.cover("it counts to two", self.count == 2)
        if self._checks_drive_logic:
            m.d.sync += Signal(name="echo").eq(checks.past(self.count))
        return m


def simulate(folder, steps, *, options=(), plusargs=()):
    """The first two steps come before the reset, and the next two during it."""
    (folder / "counter.v").write_text(convert(Counter(), "counter")["counter"])
    cycles = "".join(
        f"step = {step}; rst = {int(cycle in (2, 3))}; #1 clk = 1; #1 clk = 0;\n"
        for cycle, step in enumerate("1111" + steps)
    )
    (folder / "bench.v").write_text(
        "module bench; reg clk = 0, rst, step; counter dut(.clk(clk), .rst(rst), .step(step));\n"
        f"initial begin {cycles}\n`ifndef SYNTHESIS\n"
        '$display("%0s", dut.fsm_state__name);\n`endif\nend endmodule\n'
    )
    tools = icarus_programs()
    build = [tools / "iverilog", "-g2005", *options, "counter.v", "bench.v"]
    subprocess.run(build, cwd=folder, check=True)
    run = [tools / "vvp", "a.out", *plusargs]
    done = subprocess.run(run, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_nothing_fails_before_or_during_a_reset_and_a_state_shows_its_name(tmp_path):
    assert simulate(tmp_path, "1010100") == (0, "COUNTING\n")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("10101010", f"bench.dut.checks: at 23 this guarantee failed: {ODD_TEXT}\n"),
        ("011", "bench.dut.checks: at 13 this expectation failed: steps are not back to back\n"),
    ],
)
def test_a_failure_stops_the_simulation_and_says_what_failed(tmp_path, steps, message):
    status, output = simulate(tmp_path, steps)
    assert status == 1 and output.startswith(message)


def test_a_plusarg_turns_assertions_off_and_synthesis_sees_none(tmp_path):
    assert simulate(tmp_path, "11111", plusargs=["+mtia_no_assertions"]) == (0, "COUNTING\n")
    assert simulate(tmp_path, "11111", options=["-DSYNTHESIS"]) == (0, "")


def test_checks_may_not_drive_the_design():
    with pytest.raises(ValueError, match="drive logic outside"):
        convert(Counter(checks_drive_logic=True), "counter")


def test_the_rule_of_a_bus_is_cited_where_the_unit_asks_for_it():
    text = convert(Setter(), "unit")["unit"]
    (cited,) = set(re.findall(r'"the flag port: .* \((\S+):(\d+)\)"', text))
    assert "check_axi_write(" in linecache.getline(cited[0], int(cited[1]))


def test_states_are_written_by_name():
    text = convert(Counter(), "counter")["counter"]
    assert "localparam FSM_FIRST_STEP = 1'd0;" in text
    assert "fsm_state <= FSM_COUNTING;" in text
    assert "tests/" not in text  # only our own files have a path that holds on any machine


@pytest.mark.parametrize("unit", [RunReader, Setter])
def test_each_branch_refers_to_the_line_that_made_it(unit):
    branches = 0
    for line in convert(unit(), "unit")["unit"].splitlines():
        if re.match(r" +(end else )?if \(", line) and (source := REFERENCE.search(line)):
            path, number = source[1].split(":")
            made_by = r"m\.Elif\(" if "end else" in line else r"m\.(If|Case|State)\(|_select\("
            assert re.search(made_by, linecache.getline(path, int(number))), line
            branches += 1
    assert branches > 5


def test_the_references_change_no_logic(monkeypatch):
    plain = convert(RunReader(), "unit", plain=True)["unit"]
    monkeypatch.setattr("rtl.export.verilog._Library.references", True)
    assert (referring := convert(RunReader(), "unit", plain=True)["unit"]) != plain
    assert REFERENCE.sub("", referring) == plain
