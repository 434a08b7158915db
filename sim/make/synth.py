"""`make synth`: the size and logic depth of each block, from Yosys for UltraScale+."""

import json

import typer

from hccl_compiler._tabulate import render_table
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import load_system
from rtl.chip.chip import ENGINE_MODULE
from rtl.chip.chiplet import NIC_MODULE
from rtl.nmc.reducer import LANE_MODULE
from sim.cli import main
from sim.fpga.bundle import bundle
from sim.fpga.netlist import Resources, lut_levels, resources
from sim.tools.process import ToolError
from sim.tools.yosys import run_yosys

SYNTHESIZE = "synth_xilinx -family xcup -flatten -noiopad -noclkbuf"
LARGE_MEMORY_WORDS = 8
_SLICE_LUT_BUDGET = 90_000

_NMC_MODULE = f"{ENGINE_MODULE}__nmc"
# The lane is kept so that it is mapped once, and then flattened so that paths run through it.
_SCRIPT = f"""
hierarchy -top mtia
setattr -mod -set keep_hierarchy 1 {ENGINE_MODULE} {_NMC_MODULE} {NIC_MODULE} {LANE_MODULE}
{SYNTHESIZE} -top mtia -run :map_ffram
# Fails if a large memory is about to become flip-flops.
select -assert-none t:$mem_v2 r:SIZE>={LARGE_MEMORY_WORDS} %i r:WR_PORTS>0 %i
{SYNTHESIZE} -top mtia -run map_ffram:
setattr -mod -unset keep_hierarchy {LANE_MODULE}
flatten
opt_clean -purge
write_json netlist.json
"""
_COLUMNS = ("Block", "Count", "LUTs", "as RAM", "Flip-flops", "RAMB36", "LUT levels")


def _figures(used: Resources) -> list[str]:
    return [f"{figure:,g}" for figure in (used.luts, used.ram_luts, used.flip_flops, used.ramb36)]


def synthesize(system: str = "slice") -> None:
    """Prints a row for one of each block, and the total for the chip."""
    chosen = load_system(system)
    folder = run_yosys(bundle(chosen), _SCRIPT)
    modules = json.loads((folder / "netlist.json").read_text())["modules"]
    blocks = (
        ("NMC", _NMC_MODULE, chosen.chip.engines),
        ("Engine, less its NMC", ENGINE_MODULE, chosen.chip.engines),
        ("NIC", NIC_MODULE, chosen.chip.nics),
        ("Control and the rest", "mtia", 1),
    )
    total, rows = Resources(), list[tuple[object, ...]]()
    for title, name, count in blocks:
        cells = list(modules[name]["cells"].values())
        used = resources(cells)
        total += used * count
        rows.append((title, count, *_figures(used), lut_levels(cells)))
    rows.append((chosen.name, "", *_figures(total), ""))
    print(render_table(_COLUMNS, rows, right=range(1, len(_COLUMNS))))
    if chosen == SLICE and total.luts > _SLICE_LUT_BUDGET:
        raise ToolError(f"slice is over its budget of {_SLICE_LUT_BUDGET:,} LUTs")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(synthesize)
    main(app)
