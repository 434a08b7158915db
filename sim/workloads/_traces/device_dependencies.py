"""Works out what each kernel waited for, and where the host waited for the device.

A trace with `cuda_sync` events says so. Most have only the calls that wait, without the streams
that they name. Then the order of the calls gives the candidates, and time stamps rule some out.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hccl_compiler.collective import Kind
from sim.workloads._traces.calls import MESSAGES
from sim.workloads._traces.cpu import NEEDS_GRADIENTS
from sim.workloads._traces.events import RUNTIME, SYNC, Event, Site, group_name_of, sequence_of
from sim.workloads._traces.kernels import Kernel
from sim.workloads._traces.records import RECORD
from sim.workloads._traces.trace import Trace

LATENCY_US = 10
"""The most that a launch, or the start of a kernel, is taken to need. Any more is a wait."""
_SKEW_US = 2
"""By how much time stamps may be wrong."""
_CAUSE_US = 3 * LATENCY_US
"""What ended this shortly before something late went on is taken to have held it up."""
_FULL_QUEUE = 500
"""With this many kernels outstanding, a slow launch has waited for room in the device's queue."""

_STREAM_WAIT = re.compile(r"(cuda|cu|hip)StreamWaitEvent")
_HOST_WAIT = re.compile(r"(?:cuda|cu|hip)(?:(Device|Ctx|Stream|Event)Synchronize|(Free)$)")
_GUESSED = (
    "The trace does not say which stream waits for which, so that is inferred from the order of "
    "its calls. enable_cuda_sync_events records it."
)


@dataclass(eq=False)
class Block:
    """The host waits from `start` until these kernels have ended, which was at `resume`."""

    start: float
    resume: float
    after: list[Kernel]

    @property
    def order_us(self) -> float:
        return self.start


def find_dependencies(
    trace: Trace, events: list[Event], sites: list[Site], kernels: list[Kernel]
) -> list[Kernel | Block]:
    """The host's program. Fills in each kernel's `after`, `issue_us` and `gap_us`."""
    syncs = {each.correlation: each for each in events if each.category == SYNC}
    streams = _Streams(kernels, syncs)
    moments: list[tuple[float, int, Kernel | Event]] = [(k.order_us, 1, k) for k in kernels]
    moments += [(each.start, 0, each) for each in _stream_waits(events, sites, streams.is_told)]
    moments += [(each.end, 2, each) for each in events if each.category == RUNTIME]
    program: list[Kernel | Block] = []
    for _, role, item in sorted(moments, key=lambda moment: moment[:2]):
        if isinstance(item, Kernel):
            streams.launch(item)
            program.append(item)
        elif role == 0:
            streams.wait(item)
        elif held_by := streams.holding_up(item):
            resume = min(max(item.start, *(kernel.end for kernel in held_by)), item.end)
            program.append(Block(item.start, resume, held_by))

    if not streams.is_told and len({kernel.stream for kernel in kernels}) > 1:
        trace.warnings.append(_GUESSED)
    if streams.unexplained_us > 0.05 * max(kernel.end for kernel in kernels):
        trace.warnings.append(
            "For more than 5% of the trace, kernels were held up by something that it does not "
            "show, so events may be missing. The figures leave out that delay, and count any "
            "missing wait of the host as its work."
        )
    return program


def _stream_waits(events: list[Event], sites: list[Site], is_told: bool) -> list[Event]:
    """Where the program makes a stream wait, leaving out what NCCL does to order its own."""
    waits = [e for e in events if e.category == RUNTIME and _STREAM_WAIT.match(e.name)]
    if is_told:
        return waits
    by_thread = defaultdict[object, list[Site]](list)
    records = []
    for site in sites:
        by_thread[site.event.thread].append(site)
        inner = [each for each in site.inner if each.args.get("Collective name") == "wait"]
        records += inner if site.calls else [site.event] * (site.event.name == RECORD)
    kept, followed = [], set[Site]()
    for wait in waits:
        before = by_thread[wait.thread]
        at = bisect_right(before, wait.start, key=lambda site: site.event.start)
        site = before[at - 1] if at else None
        if site and wait.start <= site.event.end:
            continue
        if site and site not in followed and any(c.kind == Kind.ALL_REDUCE for c in site.calls):
            followed.add(site)
            if wait.start - site.event.end < 10 * LATENCY_US:
                continue  # DDP's callback on the future, which has a stream of its own
        kept.append(wait)
    return kept + records + [each for each in events if NEEDS_GRADIENTS.match(each.name)]


class _Streams:
    """The device's streams, as the host's program fills them."""

    def __init__(self, kernels: list[Kernel], syncs: dict[int | None, Event]) -> None:
        self._syncs = syncs
        self.is_told = any(sync.args.get("wait_on_stream", -1) >= 0 for sync in syncs.values())
        self.unexplained_us = 0.0
        self._by_end = sorted(kernels, key=lambda kernel: kernel.end)
        self._launched: set[Kernel] = set()
        self._last: dict[str, Kernel] = {}
        self._of_thread: dict[object, Kernel] = {}
        self._collectives = defaultdict[str, list[Kernel]](list)
        self._by_sequence: dict[tuple[str, int | None], Kernel] = {}
        self._fronts = defaultdict[str, list[tuple[int, list[Kernel]]]](list)
        """For each stream, what its next kernel waits for, as of each correlation id."""
        self._named: list[Kernel] = []
        self._has_waited = False

    def wait(self, event: Event) -> None:
        if not self.is_told:
            key = group_name_of(event), sequence_of(event) if event.name == RECORD else None
            named = self._by_sequence.get(key)
            self._named += [named] if named else []
            self._has_waited |= not named
        elif sync := self._syncs.get(event.correlation):
            stream = f"stream {sync.args.get('stream')}"
            front = _latest([*self._front(stream), *self._recorded_by(sync)])
            self._fronts[stream].append((event.correlation or 0, front))

    def launch(self, kernel: Kernel) -> None:
        previous, launch = self._last.get(kernel.stream), kernel.launch
        waited = self._front(kernel.stream) + self._take_guesses(kernel.start)
        if kernel.calls and not self.is_told:  # NCCL's stream waits for the caller's
            waited += [each for each in self._last.values() if not each.calls]
        waited = [each for each in waited if each.end <= kernel.start + _SKEW_US]
        ready_us = max((each.end for each in (*waited, previous) if each), default=0)
        if launch:
            kernel.issue_us = min(kernel.start, launch.end + LATENCY_US)
            ready_us = max(ready_us, kernel.issue_us)
        if kernel.start - ready_us > LATENCY_US or not launch:
            since_us = max(ready_us, kernel.start - _CAUSE_US) if launch else ready_us
            if cause := self._last_to_end(since_us, kernel.start):
                waited, ready_us = [*waited, cause], cause.end
        # With no launch to go by, the whole gap is the host's.
        late_us = max(kernel.start - ready_us, 0)
        kernel.gap_us = min(late_us, LATENCY_US) if launch else late_us
        self.unexplained_us += late_us - kernel.gap_us
        kernel.after = [each for each in _latest(waited) if each.stream != kernel.stream]

        self._launched.add(kernel)
        self._last[kernel.stream] = self._of_thread[launch and launch.thread] = kernel
        self._fronts[kernel.stream].append((kernel.event.correlation or 0, [kernel]))
        if kernel.calls:
            self._collectives[kernel.stream].append(kernel)
        for call in kernel.calls:
            if call.sequence is not None and call.kind not in MESSAGES:  # those count apart
                self._by_sequence[call.group_name, call.sequence] = kernel

    def holding_up(self, call: Event) -> list[Kernel]:
        """The kernels for which a call of the runtime waited."""
        found, own = _HOST_WAIT.match(call.name), self._of_thread.get(call.thread)
        scope = found and (found[1] or found[2])
        if scope in ("Device", "Ctx"):
            return list(self._last.values())
        sync, waited = self._syncs.get(call.correlation), list[Kernel]()
        is_copy = own and own.launch is call and "DtoH" in own.event.name
        if scope == "Free":
            waited = list(self._last.values())
        elif scope and sync:
            stream = f"stream {sync.args.get('stream')}"
            waited = self._front(stream) if scope == "Stream" else self._recorded_by(sync)
        elif scope:
            waited = [*([own] if own else []), *self._take_guesses(call.end, keep=True)]
        elif own and is_copy and "Pinned" not in own.event.name:
            waited = [own]
        elif call.end - call.start < _CAUSE_US or not self._may_block(call):
            return []
        cause = self._last_to_end(max(call.start, call.end - _CAUSE_US), call.end)
        waited = [*waited, cause] if cause else waited
        return _latest(each for each in waited if each.end <= call.end + _SKEW_US)

    def _may_block(self, call: Event) -> bool:
        ended = bisect_right(self._by_end, call.start, key=lambda kernel: kernel.end)
        return "Memcpy" in call.name or len(self._launched) - ended >= _FULL_QUEUE

    def _front(self, stream: str, before: int | None = None) -> list[Kernel]:
        fronts = self._fronts[stream]
        at = len(fronts) if before is None else bisect_left(fronts, before, key=lambda f: f[0])
        return fronts[at - 1][1] if at else []

    def _recorded_by(self, sync: Event) -> list[Kernel]:
        record = int(sync.args.get("wait_on_cuda_event_record_corr_id", -1))
        return self._front(f"stream {sync.args.get('wait_on_stream')}", record)

    def _take_guesses(self, by_us: float, *, keep: bool = False) -> list[Kernel]:
        """What the waits since the last launch may have been for."""
        guesses = list(self._named)
        if self._has_waited:
            guesses += self._last.values()
            for collectives in self._collectives.values():
                ended = bisect_right(collectives, by_us + _SKEW_US, key=lambda each: each.end)
                guesses += collectives[max(ended - 1, 0) : ended]
        if not keep:
            self._named, self._has_waited = [], False
        return guesses

    def _last_to_end(self, since_us: float, by_us: float) -> Kernel | None:
        at = bisect_right(self._by_end, by_us + _SKEW_US, key=lambda kernel: kernel.end)
        while at and (kernel := self._by_end[at - 1]).end > since_us:
            if kernel in self._launched:
                return kernel
            at -= 1
        return None


def _latest(kernels: Iterable[Kernel]) -> list[Kernel]:
    """The last of each stream, which implies those before it."""
    in_order = sorted(kernels, key=lambda kernel: kernel.start)
    return list({kernel.stream: kernel for kernel in in_order}.values())
