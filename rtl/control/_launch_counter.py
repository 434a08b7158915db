"""Reads a run's launch counter, and works out the number of the launch."""

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.buses import AxiRead, AxiResponse
from rtl.common.streams import fires
from rtl.control.run_reader import RunReader
from rtl.engine.link import Launch
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.wqe import FLAG_BYTES


class _LaunchFlag(data.Struct):
    odd: 8 * FLAG_BYTES
    even: 8 * FLAG_BYTES


class LaunchCounter(wiring.Component):
    """On `read`, reads the counter at `address`. `launch` is pending from then until it is known.

    The reads of `run` pass through to `memory`, but wait while the counter's is under way. If that
    fails, `failed` is high and `launch` stays pending, until `start` begins another run.
    """

    start: In(1)
    read: In(1)
    address: In(64)
    run: In(AxiRead(CONTROL_WIDTH))
    memory: Out(AxiRead(CONTROL_WIDTH))
    launch: Out(Launch)
    failed: Out(1)
    idle: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        ar, r, launch = self.memory.ar, self.memory.r, self.launch
        address = Signal(64, reset_less=True)
        counter = Signal(_LaunchFlag, reset_less=True)
        last_was_odd = Signal(reset_less=True)
        wiring.connect(m, wiring.flipped(self.run), wiring.flipped(self.memory))
        run_is_reading = self._track_run(m)

        def hold_back_run() -> None:
            m.d.comb += [ar.valid.eq(0), self.run.ar.ready.eq(0)]

        with m.If(self.start):
            m.d.sync += [launch.eq(0), self.failed.eq(0)]
        with m.FSM():
            with m.State("idle"):
                m.d.comb += self.idle.eq(1)
                with m.If(self.read):
                    m.d.sync += [address.eq(self.address), launch.pending.eq(1)]
                    m.next = "claim"
            with m.State("claim"), m.If(~ar.valid | ar.ready):  # AXI lets no request be withdrawn
                m.next = "drain"
            with m.State("drain"):
                hold_back_run()
                with m.If(~run_is_reading):
                    m.next = "ask"
            with m.State("ask"):
                hold_back_run()
                m.d.comb += [ar.valid.eq(1), ar.p.addr.eq(address), ar.p.len.eq(0)]
                with m.If(ar.ready):
                    m.next = "receive"
            with m.State("receive"):
                hold_back_run()
                m.d.comb += [r.ready.eq(1), self.run.r.valid.eq(0)]
                with m.If(r.valid):
                    m.d.sync += [counter.eq(r.p.data), self.failed.eq(r.p.resp != AxiResponse.OKAY)]
                    m.next = "compare"
            with m.State("compare"):
                m.d.sync += last_was_odd.eq(counter.odd == (counter.even + 1)[: len(counter.odd)])
                m.next = "number"
            with m.State("number"):
                last = Mux(last_was_odd, counter.odd, counter.even)
                with m.If(~self.failed):
                    m.d.sync += launch.number.eq(last + 1)  # wraps through zero
                    m.d.sync += [launch.valid.eq(1), launch.pending.eq(0)]
                m.next = "idle"
        return m

    def _track_run(self, m: Module) -> Value:
        """Gives whether memory has yet to answer some read of `run`."""
        bursts = Signal(range(RunReader._most_bursts() + 1))
        m.d.sync += bursts.eq(bursts + fires(self.run.ar) - (fires(self.run.r) & self.run.r.p.last))
        return bursts.any()
