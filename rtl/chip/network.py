"""The on-chip network, which takes any engine's work requests to any NIC and completions back.

It is one shared path each way, as a line-rate chip posts only about one request in fifty cycles.
Nothing waits long at the head of it, because an engine reserves room before it posts.
"""

from collections.abc import Callable, Sequence
from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import Arbiter, SkidBuffer, chain, fires
from rtl.spec.config import ChipConfig
from rtl.spec.work import ExtendedRoutedRequest, Outcome


class Distributor(wiring.Component):
    """Sends each payload to the output whose list of `keys` holds `key(payload)`. Latency 1."""

    def __init__(
        self, shape: Any, *, key: Callable[[Any], Value], keys: Sequence[Sequence[int]]
    ) -> None:
        self._shape, self._key, self._keys = shape, key, keys
        channel = stream.Signature(shape)
        super().__init__({"i": In(channel), "o": Out(channel).array(len(keys))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        if len(self.o) == 1:
            chain(m, self.i, self.o[0])
            return m
        m.submodules.held = held = SkidBuffer(self._shape)
        chain(m, self.i, held.i)
        chosen = Signal(len(self.o))
        m.d.comb += [
            chosen.eq(Cat(self._key(held.o.payload).matches(*keys) for keys in self._keys)),
            held.o.ready.eq((chosen & Cat(output.ready for output in self.o)).any()),
        ]
        for index, output in enumerate(self.o):
            m.d.comb += [
                output.payload.eq(held.o.payload),
                output.valid.eq(held.o.valid & chosen[index]),
            ]
        self._check(Checks(m, platform), held.o, chosen)
        return m

    def _check(self, checks: Checks, head: Any, chosen: Signal) -> None:
        checks.expect(
            "a transfer on the on-chip network names a block that exists",
            self._key(self.i.payload).matches(*(key for keys in self._keys for key in keys)),
            when=self.i.valid,
        )
        checks.guarantee(
            "a transfer on the on-chip network goes to one block",
            sum(chosen) == 1,
            when=head.valid,
        )
        checks.cover("a block holds up a path of the on-chip network", ~self.i.ready & self.i.valid)


def merge(m: Module, name: str, sources: Sequence[Any], sink: Any) -> Value | int:
    """Connects many streams to one, and gives the index of the source of what `sink` sees."""
    if len(sources) == 1:
        chain(m, sources[0], sink)
        return 0
    m.submodules[name] = arbiter = Arbiter(sink.payload.shape(), inputs=len(sources))
    for source, port in zip(sources, arbiter.i, strict=True):
        chain(m, source, port)
    chain(m, arbiter.o, sink)
    return arbiter.source


def chiplet_nics(config: ChipConfig, chiplet: int) -> range:
    return range(chiplet * config.nics_per_chiplet, (chiplet + 1) * config.nics_per_chiplet)


class Network(wiring.Component):
    """Joins the engines to the chiplets. Keeps the order of what one block sends to another."""

    def __init__(self, config: ChipConfig) -> None:
        self._config = config
        requests, outcomes = stream.Signature(ExtendedRoutedRequest), stream.Signature(Outcome)
        super().__init__(
            {
                "from_engines": In(requests).array(config.engines),
                "to_chiplets": Out(requests).array(config.chiplets),
                "from_chiplets": In(outcomes).array(config.chiplets),
                "to_engines": Out(outcomes).array(config.engines),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config = self._config
        m.submodules.outbound = outbound = Distributor(
            ExtendedRoutedRequest,
            key=lambda routed: routed.nic,
            keys=[chiplet_nics(config, chiplet) for chiplet in range(config.chiplets)],
        )
        m.submodules.inbound = inbound = Distributor(
            Outcome,
            key=lambda outcome: outcome.tag.engine,
            keys=[[engine] for engine in range(config.engines)],
        )
        engine = merge(m, "requests", self.from_engines, outbound.i)
        m.d.comb += outbound.i.p.request.tag.engine.eq(engine)
        _ = merge(m, "completions", self.from_chiplets, inbound.i)
        for source, sink in zip(
            [*outbound.o, *inbound.o], [*self.to_chiplets, *self.to_engines], strict=True
        ):
            chain(m, source, sink)
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        credits = self._config.engine_credits
        for requests, completions in zip(self.from_engines, self.to_engines, strict=True):
            checks.expect_stable("an engine with a work request", requests)
            posted = checks.count(
                "posted", credits.bit_length(), up=fires(requests), down=fires(completions)
            )
            checks.expect(
                "an engine posts no more work requests than it has credits",
                posted < credits,
                when=fires(requests),
            )
            checks.expect(
                "an engine gets no more completions than it has posted work requests",
                posted != 0,
                when=completions.valid,
            )
            checks.cover("an engine has used all its credits", posted == credits)
        for completions in self.from_chiplets:
            checks.expect_stable("a chiplet with a completion", completions)
        for output in (*self.to_chiplets, *self.to_engines):
            checks.guarantee_stable("the on-chip network", output)

        checks.cover("all engines post at once", Cat(i.valid for i in self.from_engines).all())
        checks.cover(
            "all chiplets complete at once", Cat(i.valid for i in self.from_chiplets).all()
        )
