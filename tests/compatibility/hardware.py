# amaranth: UnusedElaboratable=no
"""What a user's Verilog wrapper and C driver rely on: ports, and the constants of the header."""

import re
from collections import defaultdict

from hccl_compiler import load_system
from rtl.chip.chip import ENGINE_MODULE, Chip
from rtl.chip.chiplet import NIC_MODULE
from rtl.chip.merged import MergedChip
from rtl.chip.standalone import Standalone
from rtl.engine.engine import MessageEngine
from rtl.export.ports import standard_ports
from rtl.nic.nic import Nic
from rtl.nmc.nmc import Nmc

PRESETS = ("fpga", "slice", "mtia300")
DESIGNS = {
    "separate": Chip,
    "merged": MergedChip,
    "nmc": lambda chip: Nmc(chip.nmc),
    "engine": lambda chip: Standalone(MessageEngine(chip), ENGINE_MODULE),
    "nic": lambda chip: Standalone(Nic(chip.nic, clock_hz=chip.clock_hz), NIC_MODULE),
}
"""The top of each export, by the option of `mtia verilog` that asks for it."""


def ports_of_design(preset, export):
    """The direction and width of each port. This is far quicker than generating the Verilog."""
    design = DESIGNS[export](load_system(preset).chip)
    return {"clk": "i1", "rst": "i1"} | {
        port.name: f"{'i' if port.is_input else 'o'}{1 if port.value is None else len(port.value)}"
        for port in standard_ports(design)
    }


def ports_of_verilog(text, top):
    (module,) = re.findall(rf"^module {top}\(.*?^endmodule", text, re.MULTILINE | re.DOTALL)
    ports = re.findall(r"^  (input|output) (?:\[(\d+):0\] )?(\w+);", module, re.MULTILINE)
    return {name: f"{direction[0]}{int(high or 0) + 1}" for direction, high, name in ports}


def port_listing(ports):
    """A line for each kind of bus: the prefixes of such buses, and then the signals of each."""
    signals, buses = defaultdict(list), defaultdict(list)
    for name, shape in sorted(ports.items()):
        bus, _, signal = name.rpartition("_")
        signals[f"{bus}_" if bus else ""].append(f"{signal}={shape}")
    for bus, its_signals in signals.items():
        buses[" ".join(its_signals)].append(f"{bus}*")
    return [f"{' '.join(names)}: {its_signals}" for its_signals, names in buses.items()]


def read_port_listing(lines):
    ports = {}
    for line in lines:
        buses, signals = (part.split() for part in line.split(": "))
        ports |= dict(bus.replace("*", signal).split("=") for bus in buses for signal in signals)
    return ports


def header_constants(header):
    """Register offsets, fields and enum values. A spare field is there to be given away."""
    found = re.findall(r"^(?:#define | +)MTIA_(\w+)(?: =)? (0x[0-9a-f]+|\d+)", header, re.MULTILINE)
    return {name: int(value, 0) for name, value in found if not re.search("SPARE|RESERVED", name)}
