"""Reads a run's launch counter, and works out the number of the launch."""

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read
from rtl.common._checks import Checks
from rtl.common.buses import AxiRead, AxiResponse
from rtl.common.streams import fires
from rtl.control.run_reader import _HAS_ROOM, RunReader, _check_bursts_in_flight
from rtl.engine.link import Launch
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES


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
        self._check(Checks(m, platform), run_is_reading)
        return m

    def _track_run(self, m: Module) -> Value:
        """Gives whether memory has yet to answer some read of `run`."""
        bursts = Signal(range(RunReader._most_bursts() + 1))
        m.d.sync += bursts.eq(bursts + fires(self.run.ar) - (fires(self.run.r) & self.run.r.p.last))
        return bursts.any()

    def _check(self, checks: Checks, run_is_reading: Value) -> None:
        run, launch = self.run, self.launch
        check_axi_read(checks, "the reads that pass the launch counter", run, master=False)
        check_axi_read(checks, "the launch counter's port", self.memory)
        checks.expect(_HAS_ROOM, run.r.ready, when=run.r.valid)
        checks.guarantee(_HAS_ROOM, self.memory.r.ready, when=self.memory.r.valid)
        _check_bursts_in_flight(checks, checks.expect, run, RunReader._most_bursts())
        checks.expect(
            "a run starts only when no launch counter is being read",
            self.idle & ~self.read,
            when=self.start,
        )
        checks.expect(
            "a run reads one launch counter at most",
            ~launch.pending & ~launch.valid,
            when=self.read,
        )
        checks.expect(
            "the launch counter is aligned", self.address % LAUNCH_FLAG_BYTES == 0, when=self.read
        )
        checks.guarantee(
            "a launch has no number while it is pending, or if its counter was unreadable",
            ~launch.valid,
            when=launch.pending | self.failed,
        )
        checks.guarantee(
            "a launch keeps its number until the next starts",
            launch.valid & (launch.number == checks.past(launch.number)),
            when=checks.past(launch.valid & ~self.start),
        )

        checks.cover("a launch has an odd number", launch.valid & launch.number[0])
        checks.cover("a launch has an even number", launch.valid & ~launch.number[0])
        checks.cover("the launch number wraps to zero", launch.valid & (launch.number == 0))
        checks.cover("the launch counter is unreadable", self.failed)
        checks.cover("the launch counter waits behind the run's reads", self.read & run_is_reading)
        checks.cover("the run's reads wait behind the counter", run.ar.valid & ~self.idle)
