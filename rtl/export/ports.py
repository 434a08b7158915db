"""Names a component's ports as vendor tools and bus models expect them.

| Member `x`        | Verilog ports                                  |
|-------------------|------------------------------------------------|
| AxiRead, AxiWrite | `m_axi_x_araddr`, `m_axi_x_wdata`, ...         |
| Axi               | both of those halves, under the one name       |
| AxiLite           | `s_axil_x_awaddr`, ...                         |
| Frames            | `m_axis_x_tdata` or `s_axis_x_tdata`, ...      |
| any other         | its path: `x_valid`, `x_payload`, `x0_ready`   |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from amaranth import Const, Value
from amaranth.lib import data, wiring

from rtl.common.buses import Axi, AxiLite, AxiRead, AxiWrite, Frames

_INCR_BURST = 0b01


@dataclass(frozen=True)
class Port:
    name: str
    is_input: bool
    value: Value | None
    """What it connects to; None for a one-bit input that the design ignores."""


def standard_ports(interface: Any, path: tuple[str, ...] = ()) -> Iterator[Port]:
    signature = interface.signature
    is_flipped = isinstance(signature, wiring.FlippedSignature)
    bus = signature.flip() if is_flipped else signature
    side = "s" if is_flipped else "m"
    name = "_".join(path)

    if isinstance(bus, Axi):
        yield from standard_ports(interface.read, path)
        yield from standard_ports(interface.write, path)
    elif isinstance(bus, AxiRead | AxiWrite):
        yield from _axi_channels(f"{side}_axi_{name}", interface)
        yield from _axi_constants(f"{side}_axi_{name}", bus)
    elif isinstance(bus, AxiLite):
        yield from _axi_channels(f"{side}_axil_{name}", interface)
    elif isinstance(bus, Frames):
        yield from _members(interface, (f"{side}_axis_{name}",))
    else:
        yield from _members(interface, path)


def _members(interface: Any, path: tuple[str, ...]) -> Iterator[Port]:
    for name, member in interface.signature.members.items():
        for label, item in _elements(name, getattr(interface, name), len(member.dimensions)):
            if member.is_signature:
                yield from standard_ports(item, (*path, label))
            elif len(Value.cast(item)):
                yield Port("_".join((*path, label)), member.flow == wiring.In, Value.cast(item))


def _elements(label: str, item: Any, dimensions: int) -> Iterator[tuple[str, Any]]:
    if dimensions == 0:
        yield label, item
        return
    for index, element in enumerate(item):
        separator = "_" if dimensions > 1 else ""
        yield from _elements(f"{label}{index}{separator}", element, dimensions - 1)


def _axi_channels(prefix: str, bus: Any) -> Iterator[Port]:
    for name, member in bus.signature.members.items():
        channel = getattr(bus, name)
        inward = member.flow == wiring.In
        for field, _ in data.Layout.cast(channel.payload.shape()):
            yield Port(f"{prefix}_{name}{field}", inward, Value.cast(channel.payload[field]))
        yield Port(f"{prefix}_{name}valid", inward, channel.valid)
        yield Port(f"{prefix}_{name}ready", not inward, channel.ready)


def _axi_constants(prefix: str, bus: AxiRead | AxiWrite) -> Iterator[Port]:
    request, response = ("ar", "r") if isinstance(bus, AxiRead) else ("aw", "b")
    yield Port(f"{prefix}_{request}id", False, Const(0, 1))
    yield Port(f"{prefix}_{request}size", False, Const(bus.width.bit_length() - 1, 3))
    yield Port(f"{prefix}_{request}burst", False, Const(_INCR_BURST, 2))
    yield Port(f"{prefix}_{response}id", True, None)
