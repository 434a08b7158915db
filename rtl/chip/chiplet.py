"""A network chiplet: several NICs behind one stop on the on-chip network."""

from amaranth import Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.chip.host_port import RegisterRouter
from rtl.chip.network import Distributor, chiplet_nics, merge
from rtl.common._health import Health
from rtl.common.buses import AxiRead, AxiWrite, Frames, RegisterBus
from rtl.common.replicate import replicated
from rtl.common.streams import chain
from rtl.nic.nic import Nic
from rtl.spec.config import ChipConfig
from rtl.spec.registers import nic_base
from rtl.spec.work import ExtendedRoutedRequest, Outcome

NIC_MODULE = "mtia_nic"


def nic_ports(config: ChipConfig, *, pause_input: bool = False) -> wiring.Signature:
    """What one NIC shows outside the chip."""
    width = config.nic.width
    return wiring.Signature(
        {
            "read": Out(AxiRead(width)),
            "write": Out(AxiWrite(width)),
            "tx": Out(Frames(width)),
            "rx": In(Frames(width, back_pressure=False)),
        }
        | ({"rx_pause": In(1)} if pause_input else {})
    )


def expose(m: Module, block: object, outside: wiring.PureInterface) -> None:
    """Connects each of the ports in `outside` to the block's member of the same name."""
    for name, member in outside.signature.members.items():
        if member.is_signature:
            wiring.connect(m, getattr(block, name), wiring.flipped(getattr(outside, name)))
        elif member.flow == In:
            m.d.comb += getattr(block, name).eq(getattr(outside, name))
        else:
            m.d.comb += getattr(outside, name).eq(getattr(block, name))


class Chiplet(wiring.Component):
    def __init__(self, config: ChipConfig, *, index: int, pause_input: bool = False) -> None:
        self._config = config
        self._pause_input = pause_input
        self._numbers = chiplet_nics(config, index)
        ports = nic_ports(config, pause_input=pause_input)
        super().__init__(
            {
                "registers": In(RegisterBus()),
                "requests": In(stream.Signature(ExtendedRoutedRequest)),
                "completions": Out(stream.Signature(Outcome)),
                "nic": Out(ports).array(config.nics_per_chiplet),
                "health": Out(Health()).array(config.nics_per_chiplet),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.router = router = RegisterRouter([[nic_base(n)] for n in self._numbers])
        m.submodules.doorbells = doorbells = Distributor(
            ExtendedRoutedRequest, key=lambda routed: routed.nic, keys=[[n] for n in self._numbers]
        )
        wiring.connect(m, wiring.flipped(self.registers), router.i)
        chain(m, self.requests, doorbells.i)

        outcomes = []
        for index, number in enumerate(self._numbers):
            nic = Nic(
                self._config.nic,
                clock_hz=self._config.clock_hz,
                extended=True,
                pause_input=self._pause_input,
            )
            m.submodules[f"nic{number}"] = replicated(platform, NIC_MODULE, nic)
            wiring.connect(m, router.o[index], nic.registers)
            wiring.connect(m, nic.health, wiring.flipped(self.health[index]))
            expose(m, nic, self.nic[index])
            outcome = stream.Signature(Outcome).create(path=(f"outcome{number}",))
            outcomes.append(outcome)
            m.d.comb += [
                nic.doorbell.payload.eq(doorbells.o[index].p.request),
                nic.doorbell.valid.eq(doorbells.o[index].valid),
                doorbells.o[index].ready.eq(nic.doorbell.ready),
                outcome.p.tag.eq(nic.completions.p.tag),
                outcome.p.status.eq(nic.completions.p.status),
                outcome.valid.eq(nic.completions.valid),
                nic.completions.ready.eq(outcome.ready),
            ]
        _ = merge(m, "outcomes", outcomes, self.completions)
        return m
