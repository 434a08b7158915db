"""The example testbench of an export, with the two chips and the program that it runs."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import System
from rtl.export.ports import Port
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.registers import CONTROL_BASE
from sim.fpga.image import rank_files

_RANKS, _BYTES = 2, 1024


def example_files(
    system: System, ports: Sequence[Port], *, mac_clock_hz: float | None
) -> dict[str, bytes]:
    """`ports` are the chip's. Without a `mac_clock_hz`, its frames are on its own clock."""

    def memory_ports(address: str) -> list[str]:
        names = (port.name for port in ports if port.name.startswith("m_axi_"))
        return [name.removesuffix(address) for name in names if name.endswith(address)]

    settings = {
        "clock_hz": system.chip.clock_hz,
        "mac_clock_hz": mac_clock_hz,
        "nics": system.chip.nics,
        "read_ports": memory_ports("_araddr"),
        "write_ports": memory_ports("_awaddr"),
        "state_address": CONTROL_BASE + ControlRegisters.STATE.offset,
    }
    files = {
        "example_bench.py": Path(__file__).with_name("_example_bench.py").read_bytes(),
        "example_bench.json": _json(settings),
        "mtia_pair.v": _pair(ports).encode(),
    }
    program = compile_program(Collective.of_size("all_reduce", _RANKS, _BYTES), system)
    for rank in range(_RANKS):
        own = rank_files(program, rank)
        image = json.loads(own["image.json"])
        for segment in image["memory"]:
            segment["file"] = f"rank{rank}-{segment['file']}"
        own["image.json"] = _json(image)
        files |= {f"rank{rank}-{name}": contents for name, contents in own.items()}
    return files


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def _pair(ports: Sequence[Port]) -> str:
    """All MACs share a clock, and the chips' reset. A grid, if there is a port for one, is idle."""
    declarations, chips = ["input clk", "input mac_clk", "input rst"], []
    for rank in range(_RANKS):
        pins = [".clk(clk)", ".rst(rst)"]
        for port in ports:
            bits, wire = 1 if port.value is None else len(port.value), f"rank{rank}_{port.name}"
            if shared := re.search(r"_mac_[rt]x_(clk|rst)$", port.name):
                wire = "mac_clk" if shared[1] == "clk" else "rst"
            elif port.is_input and port.name.startswith("grid_"):
                wire = f"{bits}'d0"
            else:
                flow = "input" if port.is_input else "output"
                declarations.append(
                    f"{flow} [{bits - 1}:0] {wire}" if bits > 1 else f"{flow} {wire}"
                )
            pins.append(f".{port.name}({wire})")
        chips.append(f"  mtia chip{rank} {_listed(pins)}")
    shown = [f"{each} /* verilator public_flat_rw */" for each in declarations]
    return f"module mtia_pair {_listed(shown)}{''.join(chips)}endmodule\n"


def _listed(items: list[str]) -> str:
    return "(\n    " + ",\n    ".join(items) + "\n  );\n"
