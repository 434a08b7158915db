"""Reads the Chrome JSON that torch.profiler writes with Kineto."""

import math
from collections import defaultdict
from typing import Any

from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces import cpu
from sim.workloads._traces.calls import whole
from sim.workloads._traces.device_dependencies import find_dependencies
from sim.workloads._traces.device_tasks import add_device_tasks
from sim.workloads._traces.events import (
    DEVICE,
    LABEL,
    OPERATION,
    SYNC,
    Event,
    find_sites,
    number_calls,
    read_events,
)
from sim.workloads._traces.kernels import communicates, find_kernels
from sim.workloads._traces.records import OURS
from sim.workloads._traces.trace import MALFORMED, Trace, malformed, microseconds, step_of


def read_kineto(name: str, document: dict[str, Any], step: int | None) -> Trace:
    trace = Trace(name=name, format="Kineto")
    try:
        _read(trace, document, step)
    except MALFORMED as error:
        raise malformed(f"{name} is not as torch.profiler writes it", error) from None
    return trace


def _read(trace: Trace, document: dict[str, Any], step: int | None) -> None:
    job = document.get("distributedInfo") or {}
    if job.get("rank", -1) != -1:
        trace.rank = whole(job["rank"], MAX_RANKS - 1)
    if job.get("world_size", -1) != -1:
        trace.world = whole(job["world_size"], MAX_RANKS)
    groups = job.get("pg_config") or ()
    trace.learn_groups(groups.values() if isinstance(groups, dict) else groups)

    origin, events = read_events(document["traceEvents"])
    origin += microseconds(int(document.get("baseTimeNanoseconds", 0)) / 1000)
    host = [event for event in events if event.category in (OPERATION, LABEL)]
    if host and (process := host[0].thread[0]).isdecimal():
        trace.process = int(process)
    begin, end = _window(trace, host, step)
    last_us = max((e.end for e in events if e.category not in (DEVICE, SYNC)), default=0)
    trace.begin_us = origin + begin

    events = _of_one_device(trace, events)
    sites = find_sites(events, trace)
    works = cpu.find_works(host)
    on_device = [event for event in events if event.category == DEVICE]
    on_host = works or any(event.name.startswith(f"{OURS}call ") for event in host)
    if on_device and (not on_host or any(map(communicates, on_device))):
        cpu.describe_calls(sites, works)
        kernels = find_kernels(trace, events, sites, (begin, end))
        program = find_dependencies(trace, events, sites, kernels)
        program = [item for item in program if begin <= item.order_us < end]
        add_device_tasks(trace, program, begin, min(end, last_us))
    else:
        cpu.add_cpu_tasks(trace, host, sites, works, (begin, min(end, last_us + 1e-3)))
        if on_device:
            trace.warnings.append(
                "The collectives of this trace ran on the CPU, so the CPU's operators are "
                "replayed, and the device's kernels are left out."
            )
    number_calls(trace.calls)
    for task in trace.tasks:
        task.at_us += origin
        if call := task.call:
            task.name = call.label
            call.start_us = None if call.start_us is None else call.start_us + origin


def _of_one_device(trace: Trace, events: list[Event]) -> list[Event]:
    """A rank is one device: the busiest of those that communicate."""
    busy_us, communicating = defaultdict[str, float](float), set[str]()
    for event in events:
        if event.category == DEVICE:
            busy_us[event.thread[0]] += event.end - event.start
            if communicates(event):
                communicating.add(event.thread[0])
    if len(busy_us) < 2:
        return events
    kept = max(busy_us, key=lambda device: (device in communicating, busy_us[device]))
    share = 1 - busy_us[kept] / (sum(busy_us.values()) or 1)
    trace.warnings.append(
        f"A process drives {len(busy_us)} devices, and a rank is one. Only device {kept[:20]} is "
        f"replayed, which leaves out {share:.0%} of the kernels' time."
    )
    return [e for e in events if e.category not in (DEVICE, SYNC) or e.thread[0] == kept]


def _window(trace: Trace, host: list[Event], step: int | None) -> tuple[float, float]:
    """The chosen step on the host, or all that was recorded."""
    steps = {number: each for each in host if (number := step_of(each.name)) is not None}
    trace.steps = tuple(steps)
    if step is not None and step in steps:
        return steps[step].start, steps[step].end
    return 0, math.inf
