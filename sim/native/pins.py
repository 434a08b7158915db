"""Writes wiring.h: the C++ that joins the Verilated parts of a chip, and finds its ports."""

from collections.abc import Iterator
from typing import Any

from amaranth.lib import data, wiring

from hccl_compiler.grid import PES
from rtl.chip.chip import chip_ports, engine_ports
from rtl.chip.chiplet import nic_ports
from rtl.common.buses import AxiRead, _memory_ports
from rtl.export.ports import standard_ports
from rtl.spec import wire
from rtl.spec.config import ChipConfig
from rtl.spec.task import GridTask, TaskDone

PROBES = ("issued", "completed")
"""The ports of each engine that can be logged. Probe n is of engine n // len(PROBES)."""

# In the order of the structures in src/.
_HOST = (
    "awaddr awvalid awready wdata wstrb wvalid wready bresp bvalid bready "
    "araddr arvalid arready rdata rresp rvalid rready"
)
_GRID = "tasks_payload tasks_valid tasks_ready done_payload done_valid cancel"
_FRAME = "tdata tkeep tlast tvalid"


def header(config: ChipConfig, shell: Any) -> str:
    """`shell` is the `sim.native.shell.Shell` of that chip."""
    inward: list[tuple[str, str]] = []
    outward: list[tuple[str, str]] = []
    for kind in shell.blocks:
        for index, socket in enumerate(getattr(shell, kind)):
            for port in standard_ports(socket):
                ends = f"shell->{kind}{index}_{port.name}", f"{kind}s[{index}]->{port.name}"
                (inward if port.is_input else outward).append(ends)
    functions = {
        "void Chip::copy_to_shell()": [f"{socket} = {block};" for socket, block in inward],
        "void Chip::copy_to_blocks()": [f"{block} = {socket};" for socket, block in outward],
        "bool Chip::block_outputs_held() const": [
            "return true",
            *(f"    && {socket} == {block}" for socket, block in inward),
            ";",
        ],
        "Pins Chip::find_pins()": ["Pins pins;", *_find_pins(config), "return pins;"],
        "int Chip::engine_count()": [f"return {config.engines};"],
        "int Chip::nic_count()": [f"return {config.nics};"],
    }
    return "".join(
        f"inline {signature} {{\n" + "".join(f"    {line}\n" for line in body) + "}\n\n"
        for signature, body in functions.items()
    )


def _wire_header() -> str:
    """wire.h: the sizes that the MAC and the switch need."""
    return _constants(MIN_FRAME_BYTES=wire.MIN_FRAME_BYTES, FRAMING_BYTES=wire.FRAMING_BYTES)


def _task_header() -> str:
    """task.h: what the grid needs."""
    places = {
        f"{prefix}_{name}_{part}".upper(): getattr(field, part)
        for prefix, layout in (("task", GridTask), ("done", TaskDone))
        for name, field in data.Layout.cast(layout)
        for part in ("offset", "width")
    }
    return _constants(PES=PES, **places)


def _constants(**sizes: int) -> str:
    return "#pragma once\n" + "".join(f"constexpr size_t {k} = {v};\n" for k, v in sizes.items())


def _find_pins(config: ChipConfig) -> Iterator[str]:
    yield f"pins.host = {{{_pins('shell->s_axil_host', _HOST)}}};"
    yield f"pins.grid = {{{_pins('shell->grid', _GRID)}}};"
    yield from _memory_pins("shell", chip_ports(config))
    yield "for (auto& engine : engines) {"
    yield from _memory_pins("engine", engine_ports(config))
    for probe in PROBES:
        yield f"pins.probes.push_back({{&engine->{probe}, sizeof engine->{probe}}});"
    yield "}"
    yield "for (auto& nic : nics) {"
    yield from _memory_pins("nic", nic_ports(config))
    tx, rx = _pins("nic->m_axis_tx", _FRAME), _pins("nic->s_axis_rx", _FRAME)
    ready = "&nic->m_axis_tx_tready"
    yield f"pins.macs.push_back({{{config.nic.width}, {{{tx}}}, {{{rx}}}, {ready}}});"
    yield "}"


def _memory_pins(block: str, ports: wiring.Signature) -> Iterator[str]:
    for name, bus in _memory_ports(ports).items():
        yield (_read if isinstance(bus, AxiRead) else _write)(block, name, bus.width)


def _pins(prefix: str, names: str) -> str:
    return ", ".join(f"&{prefix}_{name}" for name in names.split())


def _read(block: str, port: str, width: int) -> str:
    address = _pins(f"{block}->m_axi_{port}", "araddr arlen arvalid arready")
    data = _pins(f"{block}->m_axi_{port}", "rdata rresp rlast rvalid rready")
    return f"pins.reads.push_back({{{width}, {{{address}}}, {data}}});"


def _write(block: str, port: str, width: int) -> str:
    address = _pins(f"{block}->m_axi_{port}", "awaddr awlen awvalid awready")
    data = _pins(f"{block}->m_axi_{port}", "wdata wstrb wlast wvalid wready bresp bvalid bready")
    return f"pins.writes.push_back({{{width}, {{{address}}}, {data}}});"
