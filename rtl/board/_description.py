"""What must be said of a board that has an ECP5, 16 bits of DDR3, an RGMII PHY and a UART."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Board:
    name: str
    """Also the name of the preset that has its chip, and openFPGALoader's name for it."""
    device: str
    """Lattice's part number."""
    oscillator_hz: int
    dram: Any
    """The class of its DRAM chip, from `litedram.modules`."""
    rgmii_tx_delay_ns: float
    rgmii_rx_delay_ns: float
    """What the FPGA must add to the PHY's own delays, to sample the data in its middle."""
    pins: Sequence[tuple[Any, ...]]
    """In LiteX's form: `oscillator`, `serial`, `ddram`, `eth_clocks`, `eth` and `leds`."""
    leds: Mapping[str, int]
    """For each of `rtl.board._core.LEDS` that it shows, a pin of `leds`. They light when low."""
