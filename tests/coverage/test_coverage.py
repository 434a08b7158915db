"""`make coverage`, on a buffer whose holes can be told by reading it."""

import functools
from collections import Counter

import cocotb
import pytest

from rtl.common._checks import Checks
from rtl.common.streams import SkidBuffer
from sim.make._block_runs import Run
from sim.make._coverage.__main__ import BLOCKS
from sim.make._coverage.measure import counts_of
from sim.make._coverage.points import Measure
from sim.make._coverage.report import Report
from sim.make._coverage.waivers import Waiver, code_of, read_waivers
from sim.testbench.bench import Bench
from sim.testbench.launcher import parameters
from sim.tools.process import ToolError


class Watched(SkidBuffer):
    def elaborate(self, platform):
        m = super().elaborate(None)
        Checks(m, platform).cover("it is full", ~self.i.ready)
        return m


@cocotb.test
async def items_pass(dut):
    bench = Bench(dut)
    dut.i_valid.value, dut.o_ready.value = 0, 1
    await bench.start()
    for valid, ready in parameters()["cycles"]:
        dut.i_valid.value, dut.o_ready.value = valid, ready
        await bench.cycles(1)
    await bench.cycles(2)
    assert dut.i_ready.value and not dut.o_valid.value


@functools.cache
def counts(*cycles):
    """All zeros at power-up is a full buffer, which must not count."""
    settings = {"cycles": [*cycles, (0, 1), (0, 1)]}
    run = Run(_WATCHED(), "skid", __name__, None, settings, [])
    return Counter(dict(counts_of([run], jobs=1)))


_WATCHED = functools.cache(lambda: Watched(8))
FLOWING = ((1, 1), (1, 1))
STALLING = ((1, 1), (1, 0), (1, 0))
HOLES = {
    ("with m.If(~spare_free):", "then"),
    ("with m.Elif(fires(self.i)):", "then"),
    ("with m.Elif(fires(self.i)):", "else"),
    ("with m.If(self.o.ready | ~self.o.valid):", "else"),
    ("it is full", "then"),
}


def test_traffic_that_never_stalls_leaves_the_spare_register_untested():
    report = Report("skid", counts(*FLOWING), [])
    assert {(code_of(hole), hole.arm) for hole in report.holes} == HOLES
    hit, lines = report.reached(Measure.LINE)
    assert lines - hit == 3  # the spare is neither loaded, marked as taken, nor read
    assert "0 of 1 cover points are hit, and the target is 100%" in report.faults()


def test_a_stall_closes_every_hole():
    assert list(Report("skid", counts(*STALLING), []).faults()) == []


def test_a_waiver_hides_a_hole_but_raises_no_figure_and_may_not_go_stale():
    waivers = [Waiver(units=["sk*"], code=code, arm=arm, holes=1, reason="") for code, arm in HOLES]
    waived = Report("skid", counts(*FLOWING), waivers)
    assert [hole.measure for hole in waived.holes] == [Measure.COVER]
    assert any("branches are hit" in fault for fault in waived.faults())
    # That branch loads the spare and marks it as taken, so it is two.
    assert "a waiver of 1 holes covers 2: with m.Elif(fires(self.i)):" in waived.faults()
    stale = list(Report("skid", counts(*STALLING), waivers).faults())
    assert len(stale) == len(HOLES) and all("holes covers 0" in fault for fault in stale)


def test_a_waiver_needs_a_reason(tmp_path):
    (tmp_path / "waivers.toml").write_text('[[waiver]]\nunits = ["*"]\ncode = "x"\n')
    with pytest.raises(ToolError, match=r"waivers\.toml.*reason"):
        read_waivers(tmp_path)


@pytest.mark.parametrize("block", BLOCKS.values())
def test_every_waiver_on_file_gives_its_reason(block):
    assert all(waiver.reason.endswith(".") for waiver in read_waivers(block.folder))


def test_a_unit_counts_for_the_block_that_it_is_part_of():
    unit = BLOCKS["engine"].unit
    assert unit("engine__engine__sequencer__processor__core") == unit("processor__core")
    assert unit("engine__engine__nmc__tiler") is unit("engine__control__streams__200") is None
    assert BLOCKS["control"].unit("control__streams__200__walker1") == "control.streams.walker1"
