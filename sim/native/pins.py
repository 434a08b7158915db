"""Writes the C++ that finds a chip's ports, in the order of the structures in src/."""

from rtl.spec.config import CONTROL_WIDTH, ChipConfig

_HOST = (
    "awaddr awvalid awready wdata wstrb wvalid wready bresp bvalid bready "
    "araddr arvalid arready rdata rresp rvalid rready"
)
_FRAME = "tdata tkeep tlast tvalid"

PROBES = ("issued", "completed")
"""The ports of each engine that can be logged. Probe n is of engine n // len(PROBES)."""


def header(config: ChipConfig) -> str:
    lines = [f"pins.host = {{{_pins('s_axil_host', _HOST)}}};", _read("control", CONTROL_WIDTH)]
    for engine in (f"engine{index}" for index in range(config.engines)):
        lines += [
            _read(f"{engine}_read", CONTROL_WIDTH),
            _write(f"{engine}_write", CONTROL_WIDTH),
            _read(f"{engine}_a", config.nmc.width),
            _read(f"{engine}_b", config.nmc.width),
            _write(f"{engine}_s", config.nmc.width),
            *(_probe(f"{engine}_{probe}") for probe in PROBES),
        ]
    for nic in (f"nic{index}" for index in range(config.nics)):
        width = config.nic.width
        lines += [_read(f"{nic}_read", width), _write(f"{nic}_write", width), _mac(nic, width)]
    body = "".join(f"    {line}\n" for line in lines)
    return f"inline Pins find_pins(Vtop& chip) {{\n    Pins pins;\n{body}    return pins;\n}}\n"


def _pins(prefix: str, names: str) -> str:
    return ", ".join(f"&chip.{prefix}_{name}" for name in names.split())


def _read(name: str, width: int) -> str:
    address = _pins(f"m_axi_{name}", "araddr arlen arvalid arready")
    data = _pins(f"m_axi_{name}", "rdata rresp rlast rvalid rready")
    return f"pins.reads.push_back({{{width}, {{{address}}}, {data}}});"


def _write(name: str, width: int) -> str:
    address = _pins(f"m_axi_{name}", "awaddr awlen awvalid awready")
    data = _pins(f"m_axi_{name}", "wdata wstrb wlast wvalid wready bresp bvalid bready")
    return f"pins.writes.push_back({{{width}, {{{address}}}, {data}}});"


def _mac(nic: str, width: int) -> str:
    tx, rx = _pins(f"m_axis_{nic}_tx", _FRAME), _pins(f"s_axis_{nic}_rx", _FRAME)
    return f"pins.macs.push_back({{{width}, {{{tx}}}, {{{rx}}}, &chip.m_axis_{nic}_tx_tready}});"


def _probe(name: str) -> str:
    return f"pins.probes.push_back({{&chip.{name}, sizeof chip.{name}}});"
