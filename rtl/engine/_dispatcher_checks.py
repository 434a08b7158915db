"""The assertions and cover points of a `Dispatcher`.

`units` has the ports by which work leaves it, each under the name of what it carries.
"""

from typing import Any

from amaranth import Cat, Value

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.engine.checker import _has_mode
from rtl.engine.reader import _check_read
from rtl.spec.firmware import SlotCommands
from rtl.spec.registers import Register
from rtl.spec.work import Status
from rtl.spec.wqe import MODES, Mode, Opcode


def check_dispatcher(checks: Checks, dispatcher: Any, fsm: Any, units: dict[str, Any]) -> None:
    command, faulted = dispatcher.commands.payload, dispatcher.fault.status != Status.SUCCESS
    begins = fires(dispatcher.commands) & ~dispatcher.abort & ~faulted
    is_live = dispatcher.live.bit_select(command.slot, 1)

    def does(register: Register) -> Value:
        return begins & (command.offset == register.offset)

    checks.expect("firmware accepts into a free slot", ~is_live, when=does(SlotCommands.ACCEPT))
    checks.expect("firmware finishes a live slot", is_live, when=does(SlotCommands.FINISH))
    checks.expect(
        "firmware issues from a live slot",
        dispatcher.live.bit_select(dispatcher._command.slot, 1),
        when=dispatcher.issued.valid & ~checks.past(dispatcher.abort),
    )
    for name, unit in units.items():
        checks.guarantee_stable(name, unit)
    _check_read(checks.guarantee, dispatcher.reads)
    offers = sum(unit.valid for unit in units.values())
    handed_over = Cat(fires(unit) for unit in units.values()).any() & ~dispatcher._counting
    owed = checks.count("owed", 1, up=dispatcher.started, down=handed_over)
    checks.guarantee(
        "what has started is offered to exactly one unit, and nothing else is",
        offers == dispatcher.started + owed + dispatcher._counting,
    )
    checks.guarantee("nothing starts after a fault", ~dispatcher.started, when=faulted)

    if dispatcher._extended:
        posts = dispatcher._command.offset == SlotCommands.POST.offset
        has_wqe = posts & ~dispatcher.idle & ~fsm.ongoing("await launch")
        asks, answered = fires(dispatcher.reads) & dispatcher._counting, dispatcher.counts.valid
        counting = checks.count("counting", 1, up=asks, down=answered)
        checks.expect(
            "the launch stays the same while a WQE is being issued",
            dispatcher.launch.as_value() == checks.past(dispatcher.launch.as_value()),
            when=has_wqe,
        )
        checks.expect("only a count that was asked for comes", counting, when=answered)
        checks.guarantee(
            "no WQE issues in a pending launch", ~dispatcher.launch.pending, when=has_wqe
        )


def cover_dispatcher(checks: Checks, dispatcher: Any, fsm: Any, units: dict[str, Any]) -> None:
    wqe, issues = dispatcher._wqe, dispatcher.issued.valid
    for opcode in Opcode:
        checks.cover(f"{opcode.name} issues", issues & (wqe.opcode == opcode))
    for name, unit in units.items():
        checks.cover(f"{name} waits for its unit", unit.valid & ~unit.ready)
    failed = checks.past(fsm.ongoing("fail"))
    checks.cover("firmware reports a failure on a QP", failed & dispatcher.fault.has_qp)
    checks.cover("firmware reports a failure on no QP", failed & ~dispatcher.fault.has_qp)
    discards = fires(dispatcher.commands) & (dispatcher.fault.status != Status.SUCCESS)
    checks.cover("a fault discards a command", discards)
    checks.cover("an abort finds a WQE about to issue", issues & dispatcher.abort)
    if not dispatcher._extended:
        return
    for opcode, modes in MODES.items():
        for mode in modes:
            found = issues & (wqe.opcode == opcode) & _has_mode(wqe, mode)
            checks.cover(f"{opcode.name} issues with {mode.name}", found)
    empty = issues & dispatcher._route.nop & _has_mode(wqe, Mode.SIZED)
    checks.cover("a sized WQE has nothing to do", empty)
    for state in ("await launch", "size"):
        checks.cover(f"an abort finds the state '{state}'", fsm.ongoing(state) & dispatcher.abort)
