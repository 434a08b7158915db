"""The device's work in a Kineto trace, each piece with its launch and the calls it performs."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

from hccl_compiler.collective import Kind
from sim.workloads._traces.calls import EXCHANGES, MESSAGES, Call, Group, kind_of
from sim.workloads._traces.events import DEVICE, RUNTIME, Event, Site, from_metadata
from sim.workloads._traces.records import fill
from sim.workloads._traces.trace import Trace

_COMMUNICATES = re.compile(r"(void )?([nr]ccl|msccl)", re.IGNORECASE)
_NAMED_KIND = re.compile(r"Kernel_([A-Za-z]+)")
_OTHER_LIBRARY = re.compile(r"deep_ep|nvshmem|cross_device_reduce|multimem|shot_all_reduce")
_NO_KERNEL = "the trace has no kernel for it"
_NO_RECORD = "neither the kernel's name nor a record of the host says which collective it is"


@dataclass(eq=False)
class Kernel:
    """A kernel, a copy or a fill."""

    event: Event
    stream: str
    launch: Event | None
    calls: list[Call] = field(default_factory=list)
    order_us: float = 0
    """Its place in the host's program."""
    after: list["Kernel"] = field(default_factory=list)
    """Those of other streams that it waits for."""
    issue_us: float | None = None
    """When its launch had reached the device."""
    gap_us: float = 0
    """How long the device takes to start it, once it may."""

    @property
    def start(self) -> float:
        return self.event.start

    @property
    def end(self) -> float:
        return self.event.end


def find_kernels(
    trace: Trace, events: list[Event], sites: list[Site], window: tuple[float, float]
) -> list[Kernel]:
    """In the order of their launches."""
    launches = {each.correlation: each for each in reversed(events) if each.category == RUNTIME}
    launches.pop(None, None)
    kernels = [
        Kernel(each, _stream(each), launches.get(each.correlation))
        for each in events
        if each.category == DEVICE
    ]
    next_us = defaultdict[str, float](lambda: float("inf"))
    for kernel in reversed(kernels):  # a stream's own order holds, whatever the clocks say
        own_us = kernel.launch.start if kernel.launch else kernel.start
        kernel.order_us = next_us[kernel.stream] = min(own_us, next_us[kernel.stream])
    kernels.sort(key=lambda kernel: kernel.order_us)

    finder = _CallFinder(trace, sites)
    for kernel in kernels:
        if communicates(kernel.event):
            finder.attach(kernel)
    _guess_groups([call for kernel in kernels for call in kernel.calls])
    for site in finder.unclaimed:
        if window[0] <= site.event.start < window[1]:
            for call in site.calls:
                call.left_out = _NO_KERNEL
                trace.lost += [call] if call.group_size != 1 else []
    if other := next((k for k in kernels if _OTHER_LIBRARY.search(k.event.name)), None):
        trace.warnings.append(
            f"Kernels such as {other.event.name[:40]} communicate without NCCL. The trace does "
            "not give their bytes, so they are timed as compute."
        )
    return [kernel for kernel in kernels if kernel not in finder.absorbed]


def communicates(kernel: Event) -> bool:
    return bool(_COMMUNICATES.match(kernel.name)) or "Collective name" in kernel.args


def _guess_groups(calls: list[Call]) -> None:
    """A kernel with no record, as of a CUDA graph, is likely on a group that uses its stream."""
    groups = defaultdict[object, dict[Group, None]](dict)
    for call in calls:
        if call.group:
            groups[call.worker][call.group] = None
    for call in calls:
        if not call.group:
            call.likely_groups = tuple(groups[call.worker])


def _stream(event: Event) -> str:
    return f"stream {str(event.args.get('stream', event.thread[1])).removeprefix('stream ')}"


class _CallFinder:
    """Joins NCCL's kernels, in the order of their launches, to the host's records."""

    def __init__(self, trace: Trace, sites: list[Site]) -> None:
        self._trace = trace
        self.unclaimed = dict.fromkeys(site for site in sites if site.calls)
        self.absorbed: set[Kernel] = set()
        self._first: dict[Site, Kernel] = {}
        self._sites = list(self.unclaimed)
        self._by_thread = defaultdict[object, list[Site]](list)
        self._by_id: dict[object, Site] = {}
        for site in self.unclaimed:
            self._by_thread[site.event.thread].append(site)
            self._by_id |= {_external_id(each): site for each in (site.event, *site.inner)}
        self._by_id.pop(None, None)

    def attach(self, kernel: Kernel) -> None:
        own = from_metadata(kernel.event, self._trace)
        sites = self._sites_of(kernel)
        if sites and (first := self._first.get(sites[0])):  # one call in several kernels
            first.event.end = max(first.end, kernel.end)
            self.absorbed.add(kernel)
            self._time(first)
            return
        for site in sites:
            del self.unclaimed[site]
            self._first[site] = kernel
        kernel.calls = [call for site in sites for call in site.calls]
        if own and own.kind and len(kernel.calls) == 1 and own.kind == kernel.calls[0].kind:
            fill(kernel.calls[0], own)
        elif own and own.kind and len(kernel.calls) == 1 and own.kind in EXCHANGES:
            kernel.calls = [fill(own, kernel.calls[0])]
        elif not kernel.calls:
            kernel.calls = [own if own and own.kind else _from_name(kernel.event.name)]
        self._time(kernel)

    def _time(self, kernel: Kernel) -> None:
        """Messages of a batch run side by side, and collectives in turn."""
        in_turn = sum(call.kind not in MESSAGES for call in kernel.calls)
        start_us, each_us = kernel.start, (kernel.end - kernel.start) / max(in_turn, 1)
        for call in kernel.calls:
            call.start_us, call.time_us, call.worker = start_us, each_us, kernel.stream
            start_us += 0 if call.kind in MESSAGES else each_us

    def _sites_of(self, kernel: Kernel) -> list[Site]:
        if not (launch := kernel.launch):
            site = self._by_id.get(_external_id(kernel.event))
            return [site] if site else []
        # NCCL may launch from a thread of its own, and some releases number threads in two ways.
        sites = self._by_thread.get(launch.thread, self._sites)
        at = bisect_right(sites, launch.start, key=lambda site: site.event.start)
        if at and launch.start <= sites[at - 1].event.end:
            return [sites[at - 1]]
        if "Graph" in launch.name:  # its calls were made when it was captured
            return []
        # A batch, as of batch_isend_irecv, is launched after its last call.
        first = at
        while first and sites[first - 1] in self.unclaimed and _may_run(kernel, sites[first - 1]):
            first -= 1
        if first == at and at and (other := self._first.get(sites[at - 1])):
            is_batch = other.launch and other.launch.start > sites[at - 1].event.end
            if is_batch and (other.stream, other.event.name) == (kernel.stream, kernel.event.name):
                return [sites[at - 1]]  # a large batch takes several kernels
        return sites[first:at]


def _may_run(kernel: Kernel, site: Site) -> bool:
    """Not a call that gloo has run, nor one on a single rank, which needs no kernel."""
    call, named = site.calls[0], _from_name(kernel.event.name).kind
    if call.time_us is not None or call.group_size == 1:
        return False
    return named in (None, call.family) or (named == Kind.ALL_TO_ALL and call.kind in MESSAGES)


def _external_id(event: Event) -> int | None:
    return int(event.args.get("External id", event.args.get("external id", 0))) or None


def _from_name(name: str) -> Call:
    """As in `ncclDevKernel_AllReduce_Sum_f32_RING_LL`. AllToAll runs as SendRecv."""
    word = found[1] if (found := _NAMED_KIND.search(name)) else name[:40]
    kind = Kind.ALL_TO_ALL if word == "SendRecv" else kind_of(word)
    return Call(name=word, kind=kind, left_out=None if kind else _NO_RECORD)
