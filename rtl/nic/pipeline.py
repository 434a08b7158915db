"""Small parts of the pipelines that carry frames."""

from typing import Any

from amaranth import C, Module, Signal, Value

from rtl.nic.headers import swap_bytes


def delayed(m: Module, valid: Any, payload: Any, cycles: int = 1) -> tuple[Any, Any]:
    """`valid` and `payload`, so many cycles later. The payload's registers rest when idle."""
    for _ in range(cycles):
        later_valid = Signal()
        later_payload = Signal.like(payload, reset_less=True, name="stage")
        m.d.sync += later_valid.eq(valid)
        with m.If(valid):
            m.d.sync += later_payload.eq(payload)
        valid, payload = later_valid, later_payload
    return valid, payload


def lanes_from(lane: Value, width: int) -> Value:
    """The mask of byte lanes `lane` and above."""
    return (C((1 << width) - 1, width) << lane)[:width]


def lanes_through(lane: Value, width: int) -> Value:
    """The mask of byte lanes `lane` and below."""
    return C((1 << width) - 1, width) >> ~lane


def capture(m: Module, valid: Any, number: Any, beat: Any, size: int) -> Signal:
    """A register that collects the first `size` bytes of a frame from its numbered beats."""
    header = Signal(8 * size, reset_less=True)
    for index, start in enumerate(range(0, len(header), len(beat))):
        with m.If(valid & (number == index)):
            m.d.sync += header[start : start + len(beat)].eq(beat)  # the last may be cut short
    return header


def view(m: Module, layout: Any, header: Any) -> Any:
    """The start of a frame as a network layout. Fields beyond `header` read as zero."""
    fields = Signal(layout)
    padded = Signal(layout.size)
    m.d.comb += [padded.eq(header), fields.eq(swap_bytes(padded))]
    return fields
