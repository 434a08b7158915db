"""The host's side of the NIC: settings, commands and counters."""

from itertools import product
from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._clock_gate import ClockGate
from rtl.common.buses import RegisterBus
from rtl.common.register_file import RegisterFile
from rtl.nic._released import alias
from rtl.nic.egress import Neighbour
from rtl.nic.pfc import PfcSettings
from rtl.nic.records import Connection, Failure, Port, Records, Region, Sent, counts
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import COUNTERS, MIN_MTU, NicRegisters, QpCommand, QpState
from rtl.spec.registers import Access
from rtl.spec.work import Status


class Control(wiring.Component):
    """The register file, and the steps of each QP command.

    A command first fails the requester, then lets the responder's writes drain to memory, and only
    then changes the QP's connection and state. So no unit ever sees half of a new connection. The
    bus answers when all that is done. `events` gathers the other units' `counts`.
    """

    def __init__(self, records: Records, *, events: data.StructLayout) -> None:
        self._config = config = records.config
        qps = config.qps
        super().__init__(
            {
                "bus": In(RegisterBus()),
                "run": In(1),
                "port": Out(Port),
                "pfc": Out(PfcSettings),
                "loopback": Out(1),
                "retry_forever": Out(1),
                "arp_sender": In(Neighbour),
                "requester_command": Out(stream.Signature(records.command)),
                "responder_command": Out(stream.Signature(records.command)),
                "drained": In(1),
                "new_region": Out(update(Region, config.regions)),
                "new_connection": Out(update(Connection, qps)),
                "new_sent": Out(update(Sent, qps)),
                "progress": Out(Lookup(records.progress, qps)),
                "sent": Out(Lookup(Sent, qps)),
                "reception": Out(Lookup(records.reception, qps)),
                "failure": Out(Lookup(Failure, qps)),
                "send_tail": Out(Lookup(records.tail, records.queues)),
                "receive_tail": Out(Lookup(records.tail, records.queues)),
                "events": In(events),
            }
        )

    requester_order = alias("requester_command")
    responder_order = alias("responder_command")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        file = RegisterFile(NicRegisters)
        host_gate = ClockGate(platform, "host", linger=8)  # an access takes 5 cycles
        m.submodules.file = host_gate(file)
        host_gate.build(m, wake=self.bus.request_valid | file.busy)
        wiring.connect(m, wiring.flipped(self.bus), file.bus)
        config = self._config
        m.d.comb += [
            file[NicRegisters.QPS].eq(config.qps),
            file[NicRegisters.WORK_REQUESTS].eq(config.work_requests),
            file[NicRegisters.REGIONS].eq(config.regions),
            file[NicRegisters.MAX_MTU].eq(config.mtu),
            file[NicRegisters.ARP_SENDER_MAC].eq(self.arp_sender.mac),
            file[NicRegisters.ARP_SENDER_IPV4].eq(self.arp_sender.ip),
            self.loopback.eq(file[NicRegisters.LOOPBACK]),
            self.retry_forever.eq(file[NicRegisters.RETRY_FOREVER]),
            self.port.mac.eq(file[NicRegisters.MAC]),
            self.port.ip.eq(file[NicRegisters.IPV4]),
            self.port.qpn_base.eq(file[NicRegisters.QPN_BASE]),
            self.port.traffic_class.eq(file[NicRegisters.TRAFFIC_CLASS]),
            self.pfc.control.eq(file[NicRegisters.PFC_CONTROL]),
            self.pfc.xoff.eq(file[NicRegisters.PFC_XOFF]),
            self.pfc.xon.eq(file[NicRegisters.PFC_XON]),
            self.pfc.quantum.eq(file[NicRegisters.PFC_QUANTUM]),
            self.pfc.pause_time.eq(file[NicRegisters.PFC_PAUSE_TIME]),
        ]
        own = Signal(counts("refused_commands"))
        self._describe_updates(m, file)
        fsm = self._run_commands(m, file, own.refused_commands)
        self._show_qp(m, file, host_gate.domain)
        self._refuse_aliases(file)
        self._count(m, file, [own, self.events], ClockGate(platform, "counters", linger=1))

        checks = Checks(m, platform)
        self._check(checks, file, fsm)
        self._cover(checks, file, fsm, own.refused_commands)
        return m

    @property
    def _largest_mtu_code(self) -> int:
        return (self._config.mtu // MIN_MTU).bit_length()

    def _describe_updates(self, m: Module, file: RegisterFile) -> None:
        qp, policy = file[NicRegisters.QP_INDEX], file[NicRegisters.QP_POLICY]
        region, connection = self.new_region.p.row, self.new_connection.p.row
        connecting = file[NicRegisters.QP_COMMAND] == QpCommand.CONNECT
        m.d.comb += [
            self.new_region.p.index.eq(file[NicRegisters.REGION_KEY]),  # its low bits
            region.key.eq(file[NicRegisters.REGION_KEY]),
            region.start.eq(file[NicRegisters.REGION_START]),
            region.end.eq(file[NicRegisters.REGION_END]),
            self.new_connection.p.index.eq(qp),
            connection.mac.eq(file[NicRegisters.QP_PEER_MAC]),
            connection.ip.eq(file[NicRegisters.QP_PEER_IPV4]),
            connection.qpn.eq(file[NicRegisters.QP_PEER_QPN]),
            connection.mtu_shift.eq(Mux(policy.mtu == 0, self._largest_mtu_code, policy.mtu) - 1),
            connection.policy.eq(policy),
            self.new_sent.p.index.eq(qp),
            self.new_sent.p.row.next_psn.eq(self.requester_command.p.psn),
            self.requester_command.p.qp.eq(qp),
            self.requester_command.p.psn.eq(Mux(connecting, file[NicRegisters.QP_SEND_PSN], 0)),
            self.responder_command.p.qp.eq(qp),
            self.responder_command.p.psn.eq(Mux(connecting, file[NicRegisters.QP_RECEIVE_PSN], 0)),
        ]

    def _run_commands(self, m: Module, file: RegisterFile, refused: Any) -> Any:
        """Returns the state machine that takes a command through its steps."""
        command = file[NicRegisters.QP_COMMAND]
        goal = Signal(QpState)
        m.d.comb += self.responder_command.p.state.eq(goal)

        def step(state: str, port: Any, following: str) -> None:
            with m.State(state):
                m.d.comb += port.valid.eq(1)
                with m.If(port.ready):
                    m.next = following

        with m.FSM() as fsm:
            with m.State("idle"):
                with m.If(file.written(NicRegisters.REGION_KEY)):
                    m.next = "set region"
                with m.If(file.written(NicRegisters.QP_COMMAND)):
                    m.next = "check"
            step("set region", self.new_region, "idle")
            with m.State("check"):
                m.d.comb += refused.eq(file[NicRegisters.QP_INDEX] >= self._config.qps)
                with m.Switch(command):
                    with m.Case(QpCommand.RESET):
                        m.d.sync += goal.eq(QpState.RESET)
                    with m.Case(QpCommand.FAIL):
                        m.d.sync += goal.eq(QpState.ERROR)
                    with m.Case(QpCommand.CONNECT):
                        m.d.sync += goal.eq(QpState.READY)
                        with m.If(file[NicRegisters.QP_POLICY].mtu > self._largest_mtu_code):
                            m.d.comb += refused.eq(1)
                    with m.Default():
                        m.d.comb += refused.eq(1)
                m.next = "stop requester"
                with m.If(refused):
                    m.next = "idle"
            step("stop requester", self.requester_command, "stop responder")
            step("stop responder", self.responder_command, "drain")
            with m.State("drain"), m.If(self.drained):
                m.next = "set connection"
                with m.If(goal == QpState.ERROR):
                    m.next = "idle"
            step("set connection", self.new_connection, "set sent")
            step("set sent", self.new_sent, "set state")
            step("set state", self.requester_command, "idle")

        m.d.comb += [
            self.requester_command.p.state.eq(Mux(fsm.ongoing("set state"), goal, QpState.ERROR)),
            file.busy.eq(~self.run | ~fsm.ongoing("idle")),
        ]
        return fsm

    def _show_qp(self, m: Module, file: RegisterFile, domain: str) -> None:
        """Reads the tables on ports of its own, so that it works in any stall."""
        qp = file[NicRegisters.QP_INDEX][: len(self.progress.index)]
        progress, reception, failure = self.progress.row, self.reception.row, self.failure.row
        look_up(m, qp, self.progress, self.sent, self.reception, self.failure)
        look_up(m, qp, self.send_tail)
        look_up(m, qp + self._config.qps, self.receive_tail)

        status = file[NicRegisters.QP_STATUS]
        count_bits = len(progress.completed)
        # Until then the RAMs hold their power-up values, which an early read must not see.
        with m.If(self.run):
            m.d[domain] += [
                status.state.eq(progress.state),
                status.cause.eq(progress.cause),
                file[NicRegisters.QP_UNACKED_PSN].eq(progress.unacked.psn),
                file[NicRegisters.QP_NEXT_PSN].eq(self.sent.row.next_psn),
                file[NicRegisters.QP_EXPECTED_PSN].eq(reception.psn),
                file[NicRegisters.QP_SENDS].eq(
                    (self.send_tail.row.posted - progress.completed)[:count_bits]
                ),
                file[NicRegisters.QP_RECEIVES].eq(
                    (self.receive_tail.row.posted - reception.completed)[:count_bits]
                ),
            ]
            with m.If(failure.cause != Status.SUCCESS):
                m.d[domain] += [status.state.eq(QpState.ERROR), status.cause.eq(failure.cause)]

    def _refuse_aliases(self, file: RegisterFile) -> None:
        """With its high bits dropped, a wrong index or code would name another QP or command."""
        for register in (NicRegisters.QP_INDEX, NicRegisters.QP_COMMAND):
            file.refuse_writes(register, file.word[register.width :].any())
        no_such_qp = file[NicRegisters.QP_INDEX] >= self._config.qps
        for register in NicRegisters.registers():
            if register.name.startswith("QP_") and register.access is Access.READ:
                file.refuse_reads(register, no_such_qp)

    def _count(self, m: Module, file: RegisterFile, sources: list[Any], gate: ClockGate) -> None:
        """Each amount is registered first, which keeps the wide adders off the units' paths."""
        amounts = {name: source[name] for source in sources for name, _ in source.shape()}
        for counter in COUNTERS:
            name = counter.name.lower()
            amount = Signal.like(amounts[name], name=f"more_{name}")
            m.d[gate.domain] += [amount.eq(amounts[name]), file[counter].eq(file[counter] + amount)]
        gate.build(m, wake=Cat(sources).any())

    def _check(self, checks: Checks, file: RegisterFile, fsm: Any) -> None:
        for name in ("requester_command", "responder_command"):
            checks.guarantee_stable(name, getattr(self, name))
        checks.guarantee(
            "no command is written while another is under way",
            fsm.ongoing("idle"),
            when=file.written(NicRegisters.QP_COMMAND) | file.written(NicRegisters.REGION_KEY),
        )
        checks.expect(
            "only a command drains the responder", fsm.ongoing("drain"), when=self.drained
        )
        checks.expect(
            "a QP is stopped while its connection changes",
            self.progress.row.state == QpState.ERROR,
            when=self.new_connection.valid | self.new_sent.valid,
        )
        checks.guarantee(
            "a QP becomes READY only with an MTU that the NIC has",
            self.new_connection.p.row.mtu_shift < self._largest_mtu_code,
            when=self.requester_command.valid & (self.requester_command.p.state == QpState.READY),
        )

    def _cover(self, checks: Checks, file: RegisterFile, fsm: Any, refused: Any) -> None:
        code, qp = file[NicRegisters.QP_COMMAND], file[NicRegisters.QP_INDEX]
        starts = fsm.ongoing("check") & ~refused
        for command, state in product(QpCommand, QpState):
            checks.cover(
                f"{command.name} finds its QP in {state.name}",
                starts & (code == command) & (self.progress.row.state == state),
            )
        exists = qp < self._config.qps
        checks.cover("a command is refused for its QP", refused & ~exists)
        checks.cover("a command is refused for its code", refused & ~code.matches(*QpCommand))
        checks.cover(
            "a command is refused for its MTU", refused & exists & (code == QpCommand.CONNECT)
        )
        checks.cover(
            "the bus answers while a command goes on",
            self.bus.response_valid & ~fsm.ongoing("idle"),
        )
        checks.cover(
            "the host waits while the tables are cleared", self.bus.request_valid & ~self.run
        )
