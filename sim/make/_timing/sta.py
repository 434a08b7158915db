"""Has OpenSTA time a netlist by the library's own tables. Every figure of time comes from here."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sim.make._timing import assumptions
from sim.make._timing.liberty import PORT_DRIVER, Library
from sim.make._timing.logic import Kind
from sim.make._timing.netlist import Netlist
from sim.tools._debian import debian_release, private_apt, with_own_libraries
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce, run_logged

_COMPLAINT = re.compile(r"^(Error|Warning|.*VIOLATED).*", re.MULTILINE)


@dataclass(frozen=True)
class Route:
    """The latest path to one end."""

    end: int
    slack_ps: float
    arrivals_ps: dict[int, float]
    """At the output of each row on the way, the start first."""


@dataclass(frozen=True)
class Analysis:
    slacks_ps: dict[int, float]
    """Of every end, by row."""
    routes: list[Route]
    """To the latest end of each group, the latest first."""
    late_starts_ps: dict[int, float]
    """The slack of each start of a path that is too long."""


def analyse(netlist: Netlist, library: Library, groups: list[int], folder: Path) -> Analysis:
    """`groups` has a number for each end. The files of the run stay in `folder`."""
    (folder / "block.v").write_text("\n".join(_verilog(netlist)))
    (folder / "ram.lib").write_text(_ram_library())
    (folder / "block.tcl").write_text(_script(netlist, library, groups))
    command, environment = find_sta()
    log = folder / "sta.log"
    log.unlink(missing_ok=True)
    run_logged([*command, "-no_init", "-no_splash", "-exit", "block.tcl"], log=log, env=environment)
    # OpenSTA carries on after an error, and exits with success.
    text = log.read_text()
    if complaint := _COMPLAINT.search(text):
        raise ToolError(f"OpenSTA says: {complaint[0]}; its whole output is in {log}")

    analysis = Analysis({}, [], {})
    for word, row, time in re.findall(r"^(end|route|via|start) (\d+) (\S+)$", text, re.MULTILINE):
        if word == "route":
            analysis.routes.append(Route(int(row), float(time), {}))
        elif word == "via":
            analysis.routes[-1].arrivals_ps[int(row)] = float(time)
        else:
            slacks = analysis.slacks_ps if word == "end" else analysis.late_starts_ps
            slacks[int(row)] = min(float(time), slacks.get(int(row), float(time)))
    for row, end in zip(netlist.ends, netlist.logic.ends, strict=True):
        if row not in analysis.slacks_ps:
            raise ToolError(f"OpenSTA timed no path to {end.name}; its whole output is in {log}")
    analysis.routes.sort(key=lambda route: route.slack_ps)
    return analysis


def find_sta() -> tuple[list[str | Path], dict[str, str]]:
    """The command and its environment: the `sta` on PATH, or else Debian's, in the cache."""
    if on_path := shutil.which("sta"):
        return [on_path], dict(os.environ)

    def fetch(folder: Path) -> None:
        announce(f"unpacking OpenSTA from Debian into {folder}")
        with private_apt(folder) as apt:
            apt.unpack(["opensta"], folder / "root")

    release = debian_release("with no `sta` on PATH, timing takes OpenSTA from Debian's packages")
    root = cached("opensta", [release], fetch) / "root"
    tcl = next(root.glob("usr/share/tcltk/*/init.tcl")).parent
    return with_own_libraries(root, root / "usr/bin/sta"), os.environ | {"TCL_LIBRARY": str(tcl)}


def _verilog(netlist: Netlist) -> Iterator[str]:
    """Cell `c7` is row 7, and drives the net `n7`. A register has the number of its start."""
    logic, cells = netlist.logic, netlist.catalogue.cells
    kinds, sources = netlist.cells.tolist(), netlist.sources.tolist()
    starts = dict(zip(netlist.starts, logic.starts, strict=True))
    ends = dict(zip(netlist.ends, logic.ends, strict=True))
    row_of_start = {start.node: row for row, start in starts.items()}
    ports = {
        row: f"{side}{point.handover_ps}_{row}"
        for side, points in (("input", starts), ("output", ends))
        for row, point in points.items()
        if point.kind == Kind.PORT
    }

    def net(row: int) -> str:
        return ports.get(row) or f"n{row}"

    yield f"module block(clk, {', '.join(ports.values())});\ninput clk;"
    yield from (f"{'input' if row in starts else 'output'} {name};" for row, name in ports.items())
    for row, start in starts.items():
        if start.kind == Kind.RAM:
            yield f"ram_output c{row} (.CLK(clk), .Y({net(row)}));"
    for row, end in ends.items():
        source = net(sources[row][0])
        if end.kind == Kind.REGISTER:
            start = row_of_start[end.start]
            pins = f".CLK(clk), .D({source}), .QN(n{start})"
            yield f"{cells[kinds[start]].name} c{start}_{row} ({pins});"
        elif end.kind == Kind.RAM:
            yield f"ram_input c{row} (.CLK(clk), .D({source}));"
        else:
            yield f"{PORT_DRIVER} c{row} (.A({source}), .Y({net(row)}));"
    for row in netlist.gates:
        cell = cells[kinds[row]]
        pins = "".join(f".{pin}({net(sources[row][at])}), " for at, pin in enumerate(cell.inputs))
        yield f"{cell.name} c{row} ({pins}.Y(n{row}));"
    yield "endmodule\n"


def _script(netlist: Netlist, library: Library, groups: list[int]) -> str:
    period, slew = assumptions.PERIOD_PS, assumptions.CLOCK_SLEW_PS
    inputs, outputs = (
        sorted({point.handover_ps for point in points if point.kind == Kind.PORT})
        for points in (netlist.logic.starts, netlist.logic.ends)
    )
    lines = [
        *(f"read_liberty {{{path}}}" for path in [*library.files, "ram.lib"]),
        "read_verilog block.v",
        "link_design block",
        f"create_clock -name clk -period {period} [get_ports clk]",
        f"set_clock_transition {slew} [get_clocks clk]",
        *(f"set_input_delay {ps} -clock clk [get_ports input{ps}_*]" for ps in inputs),
        *(f"set_output_delay {period - ps} -clock clk [get_ports output{ps}_*]" for ps in outputs),
        f"set_driving_cell -lib_cell {PORT_DRIVER} -input_transition_rise {slew}"
        f" -input_transition_fall {slew} [get_ports input*]",
        f"set first_end {netlist.ends.start}",
        f"set groups {{{' '.join(map(str, groups))}}}",
    ]
    return "\n".join([*lines, _REPORT])


_REPORT = r"""
check_setup -loops -no_clock -unconstrained_endpoints
report_check_types -max_transition -all_violators
foreach end [find_timing_paths -path_delay max -group_count [llength $groups] -sort_by_slack] {
  regexp {(\d+)(/D)?$} [get_full_name [[$end vertex] pin]] -> row
  set slack [expr {[$end slack] * 1e12}]
  puts "end $row $slack"
  set group [lindex $groups [expr {$row - $first_end}]]
  if {![info exists seen($group)]} {
    set seen($group) 1
    puts "route $row $slack"
    foreach point [get_property $end points] {
      set pin [get_full_name [get_property $point pin]]
      if {[regexp {^(?:input\d+_|c)(\d+)(?:_\d+/QN|/Y)?$} $pin -> via]} {
        puts "via $via [get_property $point arrival]"
      }
    }
  }
}
if {[worst_slack] < 0} {
  foreach start [concat [all_registers -output_pins] [get_ports input*]] {
    foreach edge {rise fall} {
      set slack [get_property $start max_${edge}_slack]
      if {[string is double -strict $slack] && $slack < 0} {
        regexp {^(?:input\d+_|c)(\d+)} [get_full_name $start] -> row
        puts "start $row $slack"
      }
    }
  }
}
"""


def _ram_library() -> str:
    """One cell for each output of a RAM, and one for each input."""
    loads, slews = (
        ", ".join(map(str, column))
        for column in zip(*assumptions.RAM_SLEW_PS_BY_FF.items(), strict=True)
    )
    access, setup = assumptions.RAM_ACCESS_PS, assumptions.RAM_SETUP_PS
    thresholds = "\n".join(
        f"{name}_threshold_pct_{edge} : {percent};"
        for name, percent in (("input", 50), ("output", 50), ("slew_lower", 20), ("slew_upper", 80))
        for edge in ("rise", "fall")
    )
    return f"""library (ram) {{
  delay_model : table_lookup;
  time_unit : "1ps";
  capacitive_load_unit (1, ff);
  {thresholds}
  lu_table_template (by_load) {{ variable_1 : total_output_net_capacitance; index_1 ("{loads}"); }}
  cell (ram_output) {{
    pin (CLK) {{ direction : input; clock : true; }}
    pin (Y) {{
      direction : output;
      timing () {{
        related_pin : "CLK";
        timing_type : rising_edge;
        timing_sense : non_unate;
        cell_rise (by_load) {{ values ("{access}, {access}"); }}
        cell_fall (by_load) {{ values ("{access}, {access}"); }}
        rise_transition (by_load) {{ values ("{slews}"); }}
        fall_transition (by_load) {{ values ("{slews}"); }}
      }}
    }}
  }}
  cell (ram_input) {{
    pin (CLK) {{ direction : input; clock : true; }}
    pin (D) {{
      direction : input;
      capacitance : {assumptions.RAM_PIN_FF};
      timing () {{
        related_pin : "CLK";
        timing_type : setup_rising;
        rise_constraint (scalar) {{ values ("{setup}"); }}
        fall_constraint (scalar) {{ values ("{setup}"); }}
      }}
    }}
  }}
}}
"""
