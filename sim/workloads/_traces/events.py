"""The events of a Kineto trace, and the calls that its host events record."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces import records
from sim.workloads._traces.calls import (
    EXCHANGES,
    MESSAGES,
    UNKNOWN,
    Call,
    group_in,
    kind_of,
    numbers_in,
    type_name,
    whole,
)
from sim.workloads._traces.records import OPERATOR, RECORD, Argument
from sim.workloads._traces.trace import Trace, microseconds

OPERATION, LABEL, RUNTIME, DEVICE, SYNC = "operation", "label", "runtime", "device", "sync"
_CATEGORIES = {
    **dict.fromkeys(("cpu_op", "operator", ""), OPERATION),
    "user_annotation": LABEL,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"), RUNTIME),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"), DEVICE),
    "cuda_sync": SYNC,
}
_DEVICE_LABEL = re.compile(r"[nrx]ccl:")
_KEPT_WHOLE = re.compile(rf"{OPERATOR}|{RECORD}|_c10d_functional::|\w+:[^:]")
_KEPT = ("correlation", "stream", "External id", "external id")
_COLLECTIVE = "Collective name"


@dataclass(slots=True, eq=False)
class Event:
    category: str
    name: str
    thread: tuple[str, str]
    """With its process first."""
    start: float
    end: float
    args: dict[str, Any]

    @property
    def correlation(self) -> int | None:
        return None if (number := self.args.get("correlation")) is None else int(number)


@dataclass(eq=False)
class Site:
    """Where the host made a call: its outermost event, and the calls that this holds."""

    event: Event
    inner: list[Event] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    @property
    def is_for_a_device(self) -> bool:
        """gloo leaves no such event."""
        names = (each.name for each in (self.event, *self.inner))
        return any(name == RECORD or _DEVICE_LABEL.match(name) for name in names)


def trimmed_event(event: dict[str, Any]) -> dict[str, Any] | None:
    """Most of a trace is stacks and shapes, which need not stay in memory."""
    if event["ph"] != "X" or (category := _category(event)) is None:
        return None
    args = event.get("args")
    if not isinstance(args, dict) or category == SYNC or _COLLECTIVE in args:
        return event
    if not _KEPT_WHOLE.match(str(event.get("name"))):
        event["args"] = {key: args[key] for key in _KEPT if key in args}
    return event


def read_events(raw: Iterable[Any]) -> tuple[float, list[Event]]:
    """The earliest time stamp, and the events timed from it. An outer one comes before an inner."""
    # CUPTI gives zeros for the times of a kernel that it failed to measure.
    found = [e for e in raw if e and e.get("ph") == "X" and (e["ts"] or e.get("dur"))]
    origin = min((microseconds(event["ts"]) for event in found), default=0)
    events = []
    for event in found:
        start = microseconds(event["ts"]) - origin
        end = start + max(microseconds(event.get("dur", 0)), 0)
        thread = str(event.get("pid")), str(event.get("tid"))
        args = dict(event.get("args") or {})
        events.append(Event(_category(event) or "", str(event["name"]), thread, start, end, args))
    return origin, sorted(events, key=lambda event: (event.start, -event.end))


def find_sites(events: Iterable[Event], trace: Trace) -> list[Site]:
    sites: list[Site] = []
    latest: dict[object, Site] = {}
    for event in events:
        is_record = event.name.startswith(OPERATOR) or event.name == RECORD
        if event.category in (OPERATION, LABEL) and (is_record or _DEVICE_LABEL.match(event.name)):
            site = latest.get(event.thread)
            # A label may last until its call has ended, and so enclose later calls.
            if site and event.start < site.event.end and not _DEVICE_LABEL.match(site.event.name):
                site.inner.append(event)
            else:
                latest[event.thread] = Site(event)
                sites.append(latest[event.thread])
    for site in sites:
        site.calls = _calls_at([site.event, *site.inner], trace)
    return sites


def from_metadata(event: Event, trace: Trace) -> Call | None:
    """From the facts that PyTorch 2.2 and later add to `record_param_comms` and to its kernel."""
    args = event.args
    if _COLLECTIVE not in args:
        return None
    size = whole(int(args.get("Group size", 0)), MAX_RANKS)
    inputs, outputs = (
        Argument((whole(int(args[key])),) if key in args else None, str(args.get("dtype", "")))
        for key in ("In msg nelems", "Out msg nelems")
    )
    rank = int(args["Rank"]) if "Rank" in args else None
    call = records.from_record(str(args[_COLLECTIVE]), inputs, outputs, rank, size)
    call.group_name = group_name_of(event)
    call.group = (
        group_in(args.get("Process Group Ranks"), size)
        or trace.groups.get(call.group_name)
        or records.regular_group(
            args.get("Global rank start"), args.get("Global rank stride"), size
        )
    )
    call.sequence = int(args["Seq"]) if "Seq" in args else None
    peer = args.get("Dst Rank", args.get("Src Rank"))
    if call.kind in MESSAGES and call.group and peer in call.group:
        call.peer = call.group.index(peer)
    if call.kind in EXCHANGES:
        call.input_splits, call.output_splits = (
            numbers_in(args[key], size) if key in args else None
            for key in ("In split size", "Out split size")
        )
        if call.name == "all_to_all" and call.output_splits and UNKNOWN not in call.output_splits:
            call.output_count = sum(call.output_splits)  # of a list, which repeats its input's
    elif call.name == "all_gather":  # of a list, for which it is the rank's share times the size
        call.output_count = None
    elif call.name == "reduce_scatter":
        call.input_count = None
    return call


def tensors_of(label: Event) -> Argument:
    arguments = [each for each in _arguments(label) if each.counts]
    counts = tuple(count for each in arguments for count in each.counts or ())
    return Argument(counts, type_name(arguments[0].dtype) if arguments else "")


def number_calls(calls: Iterable[Call]) -> None:
    seen = defaultdict[str, int](int)
    for call in calls:
        word = call.family or call.name
        seen[word] += 1
        call.label = f"{word} {seen[word]}"


def group_name_of(record: Event) -> str:
    return str(record.args.get("Process Group Name", record.args.get("Process Group ID", "")))


def sequence_of(record: Event) -> int | None:
    """Older releases give it as the first argument that is no tensor."""
    if "Seq" in record.args:
        return int(record.args["Seq"])
    first = next((each for each in _arguments(record) if not each.counts and not each.dtype), None)
    return first.value if first and type(first.value) is int else None


def _category(event: dict[str, Any]) -> str | None:
    return _CATEGORIES.get(str(event.get("cat", "")).lower())


def _calls_at(events: list[Event], trace: Trace) -> list[Call]:
    operator, found, label = None, list[Call](), None
    for event in events:
        if event.name.startswith(OPERATOR):
            operator = operator or records.from_operator(event.name, _arguments(event))
        elif event.name != RECORD:
            label = label or records.from_label(event.name, tensors_of(event))
        elif record := from_metadata(event, trace):
            record.sequence = sequence_of(event)
            found.append(record)
    if operator and label and label.kind != kind_of(operator.name):
        label.input_count = None  # it is of one part of the call
    return records.combine(operator, found, label)


def _arguments(event: Event) -> list[Argument]:
    """Only `record_shapes=True` records them."""
    shapes = event.args.get("Input Dims", event.args.get("Input dims")) or []
    types = event.args.get("Input type") or ["float"] * len(shapes)
    values = event.args.get("Concrete Inputs") or [""] * len(shapes)
    arguments = []
    for shape, spelled, value in zip(shapes, types, values, strict=False):
        if spelled == "TensorList":
            arguments.append(Argument(tuple(whole(math.prod(map(whole, each))) for each in shape)))
        elif spelled in ("", "Scalar", "ScalarList", "Int", "Bool", "GenericList"):
            plain = re.fullmatch(r"True|False|-?\d+|\[[\d, ]*\]", value)
            arguments.append(Argument(value=json.loads(value.lower()) if plain else None))
        else:
            arguments.append(Argument((whole(math.prod(map(whole, shape))),), spelled))
    return arguments
