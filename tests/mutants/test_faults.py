"""The netlist, the draw, and the proofs of equivalence."""

import runpy
from pathlib import Path

import pytest
from amaranth.back import rtlil

from rtl.control._turns import Turns
from rtl.engine.decoder import Decoder
from rtl.export.ports import standard_ports
from sim.make._mutants.blocks import Build
from sim.make._mutants.faults import draw, find_sites
from sim.make._mutants.netlist import ASSERTION_MODULE, lower
from sim.make._mutants.yosys import run_on_netlist
from tests.mutants import toy
from tests.mutants.rig import toy_with

TOY = Path(toy.__file__).read_text()


def sites_of(source, folder):
    file = folder / "rtl" / "toy.py"
    file.parent.mkdir(parents=True)
    file.write_text(source)
    netlist = lower(runpy.run_path(str(file))["Toy"](), "toy")
    return list(find_sites(netlist, Build("toy"), sources=file.parent).values())


def keys(sites, seed="1"):
    return {mutant.key: mutant.site.line for mutant in draw(sites, seed, 100)}


@pytest.mark.parametrize("make", [toy.Toy, lambda: Turns(8, inputs=3), Decoder])
def test_the_netlist_equals_the_one_that_amaranth_makes(make):
    design = make()
    ports = {port.name: (port.value, None) for port in standard_ports(design)}
    theirs = rtlil.convert(design, "theirs", ports=ports, emit_src=False)
    script = f"""read_rtlil <<end_of_theirs\n{theirs}\nend_of_theirs
        setattr -mod -unset top; proc -norom; flatten; delete t:{ASSERTION_MODULE}; opt_clean
        add -input clk 1 theirs; add -input rst 1 theirs
        miter -equiv -flatten -make_assert theirs ours miter
        sat -verify -prove-asserts -seq 6 miter"""
    assert "SUCCESS" in (run_on_netlist(lower(make(), "ours"), script) / "yosys.log").read_text()


def test_each_line_of_logic_is_drawn_once_and_no_check_is(tmp_path):
    drawn = [line.text for line in keys(sites_of(TOY, tmp_path)).values()]
    assert sorted(drawn) == [
        "count: Out(4)",
        "m.d.comb += self.odd.eq(self.count & 1)",
        "m.d.sync += self.count.eq(0)",
        "m.d.sync += self.count.eq(self.count + 1)",
        "m.d.sync += unread.eq(~self.count)",
        "unread = Signal(4)",
        "with m.Elif(self.step):",
        "with m.If(self.clear):",
    ]


def test_the_seed_decides_the_draw(tmp_path):
    sites = sites_of(TOY, tmp_path)
    assert list(keys(sites)) == list(keys(sites[::-1])) != list(keys(sites, seed="2"))
    assert [mutant.key for mutant in draw(sites, "1", 3)] == list(keys(sites))[:3]


def test_an_edit_changes_only_the_mutants_of_its_own_lines(tmp_path):
    added = "        m = Module()\n        m.d.sync += Signal(3).eq(self.count - 2)\n"
    edited = TOY.replace("        m = Module()\n", added).replace("count & 1", "count & 3")
    before, after = keys(sites_of(TOY, tmp_path / "a")), keys(sites_of(edited, tmp_path / "b"))
    assert [before[key].text for key in before if key not in after] == [
        "m.d.comb += self.odd.eq(self.count & 1)"
    ]
    assert len(after) == len(before) + 1


def test_a_mutant_is_named_by_its_line_signal_and_fault():
    (mutant,), _ = toy_with(("count + 1", "add", "A", 2, "const1"))
    number = TOY[: TOY.index("count + 1")].count("\n") + 1
    assert str(mutant.site.line) == f"mutants/toy.py:{number}"
    assert mutant.signal == "count"
    assert mutant.fault == "add: first operand bit 2 (count[2]) stuck at 1"


def test_only_faults_that_can_never_be_seen_are_proved_equivalent():
    is_equivalent = {
        ("count + 1", "add", "Y", 4, "inv"): True,  # the carry is dropped
        ("count & 1", "and", "A", 1, "inv"): True,
        ("~self.count", "not", "Y", 0, "inv"): True,  # its register leads nowhere
        ("count & 1", "and", "A", 0, "inv"): False,
        ("count + 1", "add", "Y", 3, "const0"): False,  # though it takes eight cycles to show
        ("If(self.clear)", "branch", "Y", 0, "const0"): False,
    }
    _, circuit = toy_with(*is_equivalent)
    assert [circuit.is_proved_equivalent(n) for n in circuit.mutants] == [*is_equivalent.values()]
