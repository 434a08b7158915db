"""Each rule of a bus stops a simulation that breaks it, and names the side that is at fault."""

import pytest
from amaranth import Module
from amaranth.lib import wiring

from rtl.common import _bus_checks
from rtl.common._checks import Checks
from rtl.common.buses import AxiLite, AxiRead, AxiWrite, Frames, RegisterBus
from tests.checking import checked
from tests.streams import simulate

BUSES = {
    "read": (AxiRead(8), _bus_checks.check_axi_read),
    "write": (AxiWrite(8), _bus_checks.check_axi_write),
    "lite": (AxiLite(), _bus_checks.check_axi_lite),
    "frames": (Frames(4), _bus_checks.check_frames),
    "registers": (RegisterBus(), _bus_checks.check_register_bus),
}


class Port(wiring.Component):
    def __init__(self, bus, master):
        signature, self.check = BUSES[bus]
        self.master = master
        super().__init__({"port": wiring.Out(signature)})

    def elaborate(self, platform):
        m = Module()
        self.check(Checks(m, platform), "port", self.port, master=self.master)
        return m


def play(bus, cycles, master=True):
    """A cycle gives the values of some signals, by their paths. All others are zero."""
    unit = Port(bus, master)
    signals = {"_".join(path): s for path, _, s in unit.port.signature.flatten(unit.port)}

    async def drive(ctx):
        before = {}
        for cycle in cycles:
            for name in before.keys() - cycle.keys():
                ctx.set(signals[name], {} if name.endswith("payload") else 0)
            for name, value in cycle.items():
                ctx.set(signals[name], value)
            before = cycle
            await ctx.tick()

    simulate(checked(unit), drive)


def offer(channel, **payload):
    return {f"{channel}_valid": 1, f"{channel}_payload": payload}


def give(channel, **payload):
    return offer(channel, **payload) | {f"{channel}_ready": 1}


def beats(channel, count):
    return [give(channel, last=index == count - 1) for index in range(count)]


def frame_beat(keep, *, last=0, ready=1):
    return {"tvalid": 1, "tkeep": keep, "tlast": last, "tready": ready}


MANY = _bus_checks.TRACKED_BURSTS + 3
LENGTHS = [index % 3 for index in range(MANY)]
REQUEST, RESPONSE = {"request_valid": 1}, {"response_valid": 1}


def addresses(channel):
    return [give(channel, len=length) for length in LENGTHS]


def bursts(channel):
    return [beat for length in LENGTHS for beat in beats(channel, length + 1)]


@pytest.mark.parametrize(
    ("bus", "cycles"),
    [
        ("read", [give("ar", addr=4096 - 16, len=1), *beats("r", 2)]),
        ("read", addresses("ar") + bursts("r")),
        ("write", addresses("aw") + bursts("w") + [give("b")] * MANY),
        ("write", bursts("w") + addresses("aw") + [give("b")] * MANY),
        ("write", [give("w"), give("aw", len=1) | give("w", last=1), give("b")]),
        ("lite", [give("w"), give("aw") | give("ar"), give("b") | give("r")]),
        ("frames", [frame_beat(15, ready=0), frame_beat(15), frame_beat(3, last=1), {}]),
        ("registers", [REQUEST, {}, RESPONSE | REQUEST, RESPONSE]),
    ],
)
def test_legal_traffic_passes(bus, cycles):
    play(bus, cycles)


@pytest.mark.parametrize("master", [True, False])
@pytest.mark.parametrize(
    ("bus", "masters_fault", "rule", "cycles"),
    [
        ("read", True, "AR is aligned", [offer("ar", addr=4)]),
        ("read", True, "AR stays within a page", [offer("ar", addr=4096 - 16, len=2)]),
        ("read", True, "AR holds its offer", [offer("ar", len=1), offer("ar", len=2)]),
        ("read", False, "R gives only beats", [give("ar") | offer("r", last=1)]),
        ("read", False, "RLAST", [give("ar", len=1), give("ar"), *beats("r", 1)]),
        ("read", False, "RLAST", [give("ar"), give("ar"), give("r")]),
        ("read", False, "R holds its offer", [give("ar"), offer("r", last=1), {}]),
        ("write", True, "AW stays within a page", [offer("aw", addr=4096 - 8, len=1)]),
        ("write", True, "W holds its offer", [offer("w", data=1), give("w", data=2)]),
        ("write", True, "WLAST", [give("aw", len=2), *beats("w", 2)]),
        ("write", True, "WLAST", [*beats("w", 2), give("aw", len=2)]),
        ("write", True, "WLAST", [give("w"), give("w"), give("aw", len=1)]),
        ("write", True, "WLAST", [give("aw") | give("w")]),
        ("write", False, "B answers only", [give("aw"), offer("b")]),
        ("write", False, "B answers only", [*beats("w", 1), offer("b")]),
        ("lite", True, "AW holds its offer", [offer("aw"), {}]),
        ("lite", False, "B answers only what W", [give("aw"), offer("b")]),
        ("lite", False, "R answers only what AR", [give("ar"), give("r"), offer("r")]),
        ("frames", True, "only a frame's last beat", [frame_beat(7)]),
        ("frames", True, "a beat has bytes", [frame_beat(5, last=1)]),
        ("frames", True, "a beat has bytes", [frame_beat(0, last=1)]),
        ("frames", True, "the sender holds", [frame_beat(15, ready=0), frame_beat(15, last=1)]),
        ("registers", True, "a request waits", [REQUEST, {}, REQUEST]),
        ("registers", False, "each response answers", [REQUEST, RESPONSE, RESPONSE]),
    ],
)
def test_a_broken_rule_stops_the_simulation(bus, masters_fault, rule, cycles, master):
    kind = "guarantee" if master == masters_fault else "expectation"
    with pytest.raises(AssertionError, match=f"{kind}: port: {rule}"):
        play(bus, cycles, master)
