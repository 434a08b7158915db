"""The wires between the control block and a message engine."""

from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.spec.config import MAX_WINDOW
from rtl.spec.control_registers import FaultReport


class Subgraph(data.Struct):
    """A descriptor that the control block has found valid.

    `number` and `packet` both have its stream from bit `STREAM_SHIFT` up.
    """

    address: 64
    count: 32
    window: range(MAX_WINDOW + 1)
    number: 32  # its place in its packet
    packet: 32  # that packet's place in its stream


class Launch(data.Struct):
    """Changes only while the engines have no WQE in flight."""

    number: 32
    valid: 1  # the run has a launch counter, and this is its number
    pending: 1  # the counter is still being read, so no WQE may issue


class EngineLink(wiring.Signature):
    """The control block's side.

    `finished` pulses once for each subgraph, and `progress` when a WQE issues or completes.
    `fault` has a status other than SUCCESS from the engine's first fault until an abort.

    `abort` and `drained` are a four-phase handshake. While `abort` is high the engine discards
    subgraphs. It raises `drained` once nothing that it started is outstanding, and starts afresh
    when `abort` falls.

    Only an `extended` link has `launch`, and `finished_stream`, which is valid with `finished`.
    """

    def __init__(self, *, extended: bool = False) -> None:
        super().__init__(
            {
                "subgraphs": Out(stream.Signature(Subgraph)),
                "finished": In(1),
                "progress": In(1),
                "fault": In(FaultReport),
                "abort": Out(1),
                "drained": In(1),
            }
            | ({"launch": Out(Launch), "finished_stream": In(4)} if extended else {})
        )
