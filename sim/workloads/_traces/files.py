"""Finds the format of each file, and hands it to that format's reader."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from sim.workloads._archives import documents
from sim.workloads._traces.chakra import read_chakra
from sim.workloads._traces.execution import read_execution_trace
from sim.workloads._traces.kineto import read_kineto
from sim.workloads._traces.parsing import parse_json
from sim.workloads._traces.trace import Job, Trace, listed, require_few_tasks

_CHAKRA_NAME = re.compile(r"\.et(\.\w+)?$", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*\{\s*"\w+"')


def read_traces(job: Job, paths: Sequence[Path], step: int | None) -> list[Trace]:
    """Those that have the step. Adds the groups of a Chakra job to `job`."""
    traces, strangers = list[Trace](), list[str]()
    tasks = 0
    for name, raw in documents(paths):
        found = _read(name, raw, step)
        if isinstance(found, Trace):
            traces.append(found)
            require_few_tasks(job.name, tasks := tasks + len(found.tasks))
        elif found and all(map(_is_group, found.values())):
            job.groups |= {key: tuple(ranks) for key, ranks in found.items()}
        else:
            strangers.append(name)
    if any(trace.calls for trace in traces):  # the rest may be timelines, such as our own
        strangers += [trace.name for trace in traces if _is_of_no_rank(trace)]
        traces = [trace for trace in traces if not _is_of_no_rank(trace)]
    if not traces:
        raise HcclError(f"{job.name} holds no execution trace, Kineto trace or Chakra trace")
    if strangers:
        job.guesses.append(
            f"these files are no traces of a rank, and are left out: {listed(strangers)}"
        )
    return _with_step(job, traces, step)


def _read(name: str, raw: bytes, step: int | None) -> Trace | dict[str, Any]:
    """JSON that is no trace is given as it is."""
    if _CHAKRA_NAME.search(name) and not _JSON_START.match(raw):
        return read_chakra(name, raw, step)
    document = parse_json(name, raw)
    if "traceEvents" in document:
        return read_kineto(name, document, step)
    if document.keys() & {"schema", "nodes"}:
        return read_execution_trace(name, document, step)
    return document


def _is_of_no_rank(trace: Trace) -> bool:
    return trace.format == "Kineto" and trace.rank is None and not trace.calls


def _is_group(ranks: Any) -> bool:
    is_list = isinstance(ranks, list) and bool(ranks)
    return is_list and all(type(rank) is int and 0 <= rank < MAX_RANKS for rank in ranks)


def _with_step(job: Job, traces: list[Trace], step: int | None) -> list[Trace]:
    steps = sorted({number for trace in traces for number in trace.steps})
    if step is None:
        if len(steps) > 1:
            job.notes.append(f"the trace has the steps {listed(steps)}; --step picks one")
        return traces
    if step not in steps:
        known = f"its steps are {listed(steps)}" if steps else "the profiler's step() marks them"
        raise HcclError(f"{job.name} has no step {step}; {known}")
    # One that marks no steps can still describe the calls of a Kineto trace.
    is_timed = any(trace.format == "Kineto" for trace in traces)
    return [
        trace
        for trace in traces
        if step in trace.steps or (is_timed and trace.format == "execution" and not trace.steps)
    ]
