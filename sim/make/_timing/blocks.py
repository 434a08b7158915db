"""The blocks that are timed. Together they hold all the logic of the chip."""

from collections.abc import Callable
from dataclasses import dataclass

from amaranth.lib import wiring

from rtl.chip.chip import ENGINE_MODULE, Chip
from rtl.chip.chiplet import NIC_MODULE
from rtl.control.control import Control
from rtl.engine.engine import MessageEngine
from rtl.nic.nic import Nic
from rtl.nmc._accumulating_lane import AccumulatingLane
from rtl.nmc.lane import LANE_BITS
from rtl.nmc.nmc import Nmc
from rtl.nmc.reducer import LANE_MODULE
from rtl.spec.config import MTIA300


@dataclass(frozen=True)
class Block:
    title: str
    module: str
    design: Callable[[], wiring.Component]
    copies: int = 1
    """In the chip."""
    without: tuple[str, ...] = ()
    """The modules within it that are other blocks."""


BLOCKS = {
    "lane": Block(
        "NMC lane",
        LANE_MODULE,
        AccumulatingLane,
        copies=MTIA300.engines * 8 * MTIA300.nmc.width // LANE_BITS,
    ),
    "nmc": Block(
        "NMC, less its lanes",
        "mtia_nmc",
        lambda: Nmc(MTIA300.nmc, extended=True),
        copies=MTIA300.engines,
        without=(LANE_MODULE,),
    ),
    "engine": Block(
        "Engine, less its NMC",
        ENGINE_MODULE,
        lambda: MessageEngine(MTIA300, extended=True),
        copies=MTIA300.engines,
        without=(f"{ENGINE_MODULE}__nmc",),
    ),
    "nic": Block(
        "NIC",
        NIC_MODULE,
        lambda: Nic(MTIA300.nic, clock_hz=MTIA300.clock_hz, extended=True),
        copies=MTIA300.nics,
    ),
    "control": Block(
        "Control block", "mtia_control", lambda: Control(MTIA300, extended=True, grid=True)
    ),
    "rest": Block(
        "Network and host port",
        "mtia",
        lambda: Chip(MTIA300, grid=True),
        without=(ENGINE_MODULE, NIC_MODULE, "mtia__control"),
    ),
}
