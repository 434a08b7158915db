"""The wires between the control block and a message engine."""

from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.spec.config import MAX_WINDOW
from rtl.spec.control_registers import FaultReport


class Subgraph(data.Struct):
    """A descriptor that the control block has found valid."""

    address: 64
    count: 32
    window: range(MAX_WINDOW + 1)
    number: 32  # its place in its packet
    packet: 32


class EngineLink(wiring.Signature):
    """The control block's side.

    `finished` pulses once for each subgraph, and `progress` when a WQE issues or completes.
    `fault` has a status other than SUCCESS from the engine's first fault until an abort.

    `abort` and `drained` are a four-phase handshake. While `abort` is high the engine discards
    subgraphs. It raises `drained` once nothing that it started is outstanding, and starts afresh
    when `abort` falls.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "subgraphs": Out(stream.Signature(Subgraph)),
                "finished": In(1),
                "progress": In(1),
                "fault": In(FaultReport),
                "abort": Out(1),
                "drained": In(1),
            }
        )
