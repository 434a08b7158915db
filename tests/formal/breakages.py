"""Faults that the proofs must find, each with the claim that it breaks."""

from collections.abc import Callable
from typing import NamedTuple

from amaranth import Mux

from rtl.common.streams import fires
from tests.formal.monitors import beats_of
from tests.formal.proofs import PROOFS


class Breakage(NamedTuple):
    proof: str
    fault: Callable
    """Takes the proof, and gives a signal of its unit and the wrong value for it."""
    claim: str

    def is_refuted(self, folder):
        proof = PROOFS[self.proof]()
        proof.design.override(*self.fault(proof))
        return proof.refutes(self.claim, folder)


def _zero(signal):
    return lambda proof: (proof.signal(signal), 0)


def _credits_only_fall(proof):
    credits, reserve = proof.signal("credits"), proof.unit.reserve
    return credits, credits - Mux(fires(reserve), reserve.payload, 0)


def _slots_only_fall(proof):
    return proof.signal("slots"), proof.signal("slots") - fires(proof.unit.reserve)


def _reservations_only_rise(proof):
    return proof.signal("reserved"), proof.signal("reserved") + beats_of(proof.unit.memory.ar)


_GRANTED, _ASKED = "a reservation that fits is granted", "a burst that fits is asked for"

QUICK = {
    "the queue's credits never return": Breakage("completion queue", _credits_only_fall, _GRANTED),
    "the AXI reader reads zeros": Breakage(
        "axi reader", lambda proof: (proof.part("buffer").i.p.data, 0), "as memory gave it"
    ),
}
SLOW = {
    "the queue's slots never return": Breakage("completion queue", _slots_only_fall, _GRANTED),
    "the AXI reader's room never returns": Breakage("axi reader", _zero("freed"), _ASKED),
    "the read widener's room never returns": Breakage("read widener", _zero("freed"), _ASKED),
    "the run reader's room never returns": Breakage("run reader", _reservations_only_rise, _ASKED),
    "the AXI writer's places for responses never return": Breakage(
        "axi writer without aligner",
        lambda proof: (proof.part("errors").o.ready, 0),
        "every write response finds room",
    ),
    "the AXI writer's gate never opens": Breakage(
        "axi writer without aligner", _zero("gate.whole_bursts"), "never waits for itself"
    ),
    "the AXI reader gives zeros": Breakage(
        "axi reader", lambda proof: (proof.unit.data.p.data, 0), "gives what the aligner does"
    ),
    "the aligner gives zeros": Breakage("aligner", _zero("merged"), "a byte arrives unchanged"),
    "the read widener gives zeros": Breakage(
        "read widener", lambda proof: (proof.part("pieces").i.p.data, 0), "a piece is the one"
    ),
    "the merged port reads zeros": Breakage(
        "read merger", lambda proof: (proof.unit.i[1].r.p.data, 0), "the beats arrive unchanged"
    ),
    "the AXI reader loses an address's top bit": Breakage(
        "axi reader", lambda proof: (proof.unit.axi.ar.p.addr[-1], 0), "read at its address"
    ),
    "the AXI writer loses an address's top bit": Breakage(
        "axi writer", lambda proof: (proof.unit.axi.aw.p.addr[-1], 0), "written at its address"
    ),
    "the AXI writer writes whole beats": Breakage(
        "axi writer", lambda proof: (proof.part("cutter").o.p.strb, -1), "their strobes arrive"
    ),
    "the write widener starts each burst in lane 0": Breakage(
        "write widener", _zero("lane"), "a lane writes its own piece"
    ),
}
