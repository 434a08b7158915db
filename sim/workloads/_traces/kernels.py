"""The device's work in a Kineto trace, each piece with its launch and the calls it performs."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

from hccl_compiler.collective import Kind
from sim.workloads._traces.calls import EXCHANGES, MESSAGES, Call, kind_of
from sim.workloads._traces.events import DEVICE, RUNTIME, Event, Site, from_metadata
from sim.workloads._traces.records import fill
from sim.workloads._traces.trace import Trace

_COMMUNICATES = re.compile(r"(void )?([nr]ccl|msccl)", re.IGNORECASE)
_NAMED_KIND = re.compile(r"Kernel_([A-Za-z]+)")
_OTHER_LIBRARY = re.compile(r"deep_ep|nvshmem|cross_device_reduce|multimem|shot_all_reduce")
_NO_KERNEL = "the trace has no kernel for it"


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


def _stream(event: Event) -> str:
    return f"stream {str(event.args.get('stream', event.thread[1])).removeprefix('stream ')}"


class _CallFinder:
    """Joins NCCL's kernels, in the order of their launches, to the host's records."""

    def __init__(self, trace: Trace, sites: list[Site]) -> None:
        self._trace = trace
        self.unclaimed = dict.fromkeys(site for site in sites if site.calls)
        self.absorbed: set[Kernel] = set()
        self._first: dict[Site, Kernel] = {}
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
        sites = self._by_thread[launch.thread]
        at = bisect_right(sites, launch.start, key=lambda site: site.event.start)
        if at and launch.start <= sites[at - 1].event.end:
            return [sites[at - 1]]
        # A batch, as of batch_isend_irecv, is launched as one kernel after its last call.
        named, first = _from_name(kernel.event.name).kind, at
        while first and sites[first - 1] in self.unclaimed:
            kind = sites[first - 1].calls[0].kind
            if named not in (None, kind) and not (named == Kind.ALL_TO_ALL and kind in MESSAGES):
                break
            first -= 1
        return sites[first:at]


def _external_id(event: Event) -> int | None:
    return int(event.args.get("External id", event.args.get("external id", 0))) or None


def _from_name(name: str) -> Call:
    """As in `ncclDevKernel_AllReduce_Sum_f32_RING_LL`. AllToAll runs as SendRecv."""
    word = found[1] if (found := _NAMED_KIND.search(name)) else name[:40]
    return Call(name=word, kind=Kind.ALL_TO_ALL if word == "SendRecv" else kind_of(word))
