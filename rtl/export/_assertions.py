"""Writes a design's checks as Verilog-2005 that only a simulator sees.

Yosys would write SystemVerilog, so each check passes through it as an instance of a placeholder.
"""

import re

from amaranth import ClockSignal, Instance, ResetSignal

from rtl.common._checks import SUBMODULE, Check, Kind
from rtl.export._modules import MODULE
from rtl.export._netlist import reference

OFF_PLUSARG = "mtia_no_assertions"
COVER_MACRO = "MTIA_COVER"
"""Cover points are SystemVerilog, so they are there only while this is defined."""

_PLACEHOLDER = re.compile(r"^  mtia_check #\(.*\n((?:  .*\n)*?)  \);\n", re.MULTILINE)
_CONNECTION = re.compile(r"^    \.(\w+)\((.*)\),?$", re.MULTILINE)

# Before its first reset a design may be in any state. At `$stop`, Icarus would offer to go on.
_ARMING = """\
  reg mtia_wanted, mtia_was_reset;
  initial begin
    mtia_wanted = !$test$plusargs("{plusarg}");
    mtia_was_reset = 0;
  end
  always @(posedge {clk}) if ({rst}) mtia_was_reset <= 1;
  wire mtia_armed = mtia_wanted && mtia_was_reset && !{rst};
  task mtia_fail;
`ifdef __ICARUS__
    $fatal(1);
`else
    $stop;
`endif
  endtask
"""
_ASSERTION = """\
  always @(posedge {clk}) if (mtia_armed && !{condition}) begin
    $display("%m: at %0t this %0s failed: %0s", $time, "{kind}", {text});
    mtia_fail;
  end
"""
_COVER = """\
`ifdef {macro}
  cover property (@(posedge {clk}) mtia_armed && {condition});  // {text}
`endif
"""


def placeholder(check: Check) -> Instance:
    place = reference(check.source)
    return Instance(
        "mtia_check",
        p_kind=check.kind.value,
        p_text=f"{check.text} ({place})" if place else check.text,
        i_clk=ClockSignal(),
        i_rst=ResetSignal(),
        i_condition=check.condition,
    )


def write_out(verilog: str) -> str:
    """Replaces the placeholders, and hides from synthesis the modules that have them."""
    hidden: list[str] = []

    def rewrite(module: re.Match[str]) -> str:
        if not (first := _PLACEHOLDER.search(module[0])):
            return module[0]
        if re.search(r"^  output ", module[0], re.MULTILINE):
            raise ValueError(f"the {SUBMODULE} in {module['name']} drive logic outside them")
        hidden.append(module["name"])
        arming = _ARMING.format(plusarg=OFF_PLUSARG, **dict(_CONNECTION.findall(first[1])))
        before, after = module[0][: first.start()], module[0][first.start() :]
        return _simulated(before + arming + _PLACEHOLDER.sub(_statement, after))

    verilog = MODULE.sub(rewrite, verilog)
    instances = rf"^  (?:{'|'.join(map(re.escape, hidden))}) .*\n(?:    .*\n)*  \);\n"
    return (
        re.sub(instances, lambda found: _simulated(found[0]), verilog, flags=re.MULTILINE)
        if hidden
        else verilog
    )


def _statement(instance: re.Match[str]) -> str:
    fields = dict(_CONNECTION.findall(instance[1]))
    kind = Kind(fields.pop("kind").strip('"'))
    template = _COVER if kind is Kind.COVER else _ASSERTION
    return template.format(kind=kind.value, macro=COVER_MACRO, **fields)


def _simulated(text: str) -> str:
    """The pragmas are for the tools that do not define SYNTHESIS."""
    off, on = "// synthesis translate_off", "// synthesis translate_on"
    return f"`ifndef SYNTHESIS\n{off}\n{text}{on}\n`endif\n"
