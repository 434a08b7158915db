"""The message engine. docs/engine.md is its manual."""

from amaranth import Module
from amaranth.lib import wiring

from rtl.common._clock_gate import ClockGate
from rtl.common.streams import chain
from rtl.engine.sequencer import SHARED_MEMBERS, Sequencer, _shared_members
from rtl.nmc.nmc import Nmc, _operand_ports
from rtl.spec.config import ChipConfig

__all__ = ["MessageEngine"]


class MessageEngine(wiring.Component):
    """Runs the subgraphs that come over `link`.

    Work for the NICs leaves on `requests`, and must come back on `completions`, in any order.
    `read` and `write` carry WQEs and flags; `a`, `b` and `s` are the NMC's. `issued` and
    `completed` are for tracing, and may be left open. No output is combinational from an input.

    An `extended` engine, as in a chip, has a wider `link` and wider `requests`. Any other takes a
    WQE's `mode`, `count`, `place` and `alternate` for spare fields, which must be zero.
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False) -> None:
        self._config = config
        self._extended = extended
        super().__init__(_shared_members(extended=extended) | _operand_ports(config.nmc))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.sequencer = sequencer = Sequencer(self._config, extended=self._extended)
        nmc = Nmc(self._config.nmc, extended=self._extended)
        # A beat takes 8 cycles from memory to the lanes, and 17 from there to the write port.
        # Each queued reduction of no bytes can add one more.
        gate = ClockGate(platform, "nmc", linger=32 + self._config.nmc.queue_depth)
        m.submodules.nmc = gate(nmc)
        gate.build(m, wake=nmc.busy)
        for name, member in self.signature.members.items():
            inner = getattr(sequencer if name in SHARED_MEMBERS else nmc, name)
            if member.is_signature:
                wiring.connect(m, inner, wiring.flipped(getattr(self, name)))
            else:
                m.d.comb += getattr(self, name).eq(inner)
        chain(m, sequencer.reductions, nmc.work)
        chain(m, nmc.done, sequencer.reduced)
        m.d.comb += [
            sequencer.nmc_busy.eq(nmc.busy),
            sequencer.nmc_starved.eq(nmc.starved),
            sequencer.nmc_blocked.eq(nmc.blocked),
        ]
        return m
