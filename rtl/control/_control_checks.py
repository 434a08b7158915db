"""The assertions and cover points of `Control`, about how runs start and end."""

from typing import Any

from amaranth import Cat, Value

from rtl.common._checks import Checks
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.work import Status


def check_control(checks: Checks, control: Any) -> None:
    file, streams, past = control._file, control._streams, checks.past
    state, fault = file[ControlRegisters.STATE], file[ControlRegisters.FAULT]
    aborts = file.written(ControlRegisters.ABORT)
    running, faulted = state == RunState.RUNNING, state == RunState.FAULTED
    is_over = faulted | (state == RunState.DONE)
    checks.guarantee(
        "the interrupt is high only when a run is over", is_over, when=control.interrupt
    )
    checks.guarantee(
        "a run's end raises the interrupt", control.interrupt, when=is_over & past(running)
    )
    checks.guarantee(
        "a run that is over has a cause of failure just if it has faulted",
        faulted == (fault.status != Status.SUCCESS),
        when=is_over,
    )
    checks.guarantee(
        "the first fault is kept until an abort",
        faulted & (fault.as_value() == past(fault)),
        when=past(faulted & ~aborts),
    )

    # A NIC's news takes two cycles to reach `state`, and an engine's three.
    ends_well = (state == RunState.DONE) & past(running)
    qp_failed, walking = _qp_failed(control), ~streams.stop
    writing = Cat(nic.writing for nic in control.nics).any()
    for text, obstacle in {
        "a read, a subgraph or a task is outstanding": ~streams.idle,
        "a QP has failed": past(past(qp_failed)),
        "a NIC's write may yet fail": past(past(writing)),
        "an engine has faulted": past(past(past(_faulty_engines(control).any() & walking))),
    }.items():
        checks.guarantee(f"a run is not DONE while {text}", ~obstacle, when=ends_well)
    checks.guarantee(
        "a QP that fails during a run isolates the chip",
        control.isolate,
        when=past(past(past(qp_failed & walking) & qp_failed)) & (running | faulted),
    )
    checks.guarantee(
        "the chip stays isolated until an abort",
        control.isolate & (running | faulted),
        when=past(control.isolate & ~aborts),
    )
    _check_aborts(checks, control)


def _check_aborts(checks: Checks, control: Any) -> None:
    streams, past = control._streams, checks.past
    aborting, draining = streams.forget, control._file[ControlRegisters.DRAINING]
    was_aborting, faulty = past(aborting), _faulty_engines(control)
    checks.expect(
        "an engine reports its fault until an abort",
        past(faulty) & ~faulty == 0,
        when=~was_aborting,
    )
    checks.guarantee(
        "an abort lasts until every engine has drained, and nothing is outstanding",
        past(Cat(link.drained for link in control.engines).all()) & streams.idle,
        when=was_aborting & ~aborting,
    )
    checks.guarantee("no stream moves on until an abort has drained", streams.stop, when=draining)


def cover_control(checks: Checks, control: Any) -> None:
    file, past = control._file, checks.past
    state, fault = file[ControlRegisters.STATE], file[ControlRegisters.FAULT]
    draining = file[ControlRegisters.DRAINING]
    running, faulted = state == RunState.RUNNING, state == RunState.FAULTED
    for each in RunState:
        for command in (ControlRegisters.LAUNCH, ControlRegisters.ABORT):
            text = f"the host writes {command.name} in the state {each.name}"
            checks.cover(text, file.written(command) & (state == each))
    checks.cover(
        "the host acknowledges the interrupt",
        file.written(ControlRegisters.ACKNOWLEDGE) & control.interrupt,
    )
    checks.cover("a run is empty", control._streams.start & (control._streams.length == 0))
    checks.cover("an abort is answered before it has drained", draining & ~file.busy)
    checks.cover("a launch waits for an abort", running & draining)
    checks.cover("a run's end waits for a NIC's write", running & past(control.nics[0].ending))

    statuses = [Status.BAD_PACKET, Status.MEMORY_ERROR, Status.TIMED_OUT]
    statuses += [Status.TASK_FAILED] if control._has_grid else []
    for status in statuses:
        checks.cover(f"a run ends with {status.name}", faulted & (fault.status == status))
    checks.cover("a run ends with an engine's fault", faulted & fault.has_engine)
    if len(control._streams.reports) > 1:
        checks.cover("a fault names a side stream", faulted & (fault.stream != 0))
    if len(control.engines) > 1:
        checks.cover("all engines have faulted", _faulty_engines(control).all())

    was_naming = faulted & past(running & control.isolate)
    checks.cover("an engine names the WQE of a failed QP", was_naming & fault.has_engine)
    checks.cover("no engine names the WQE of a failed QP", was_naming & ~fault.has_engine)
    checks.cover("a QP has failed before the launch", control._streams.start & _qp_failed(control))
    checks.cover(
        "a QP fails after another fault", control.isolate & past(faulted & ~control.isolate)
    )


def _qp_failed(control: Any) -> Value:
    return Cat(nic.status != Status.SUCCESS for nic in control.nics).any()


def _faulty_engines(control: Any) -> Value:
    return Cat(link.fault.status != Status.SUCCESS for link in control.engines)
