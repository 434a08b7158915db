"""The events of a run, and the order that the hardware keeps among them.

Events lie on chains. Those of a chain have consecutive numbers and happen in that order:

- a subgraph: the issue of each WQE, then the subgraph's end;
- a stream of a rank: the start and the end of each packet, between which its task runs. Every rank
  has a stream 0, which begins with its launch, and ends with its finish, after all other streams;
- a direction of a QP: for each message, its data landing, then its acceptance, which takes a RECV
  if the message needs one, and raises its launch flag if it signals;
- a trigger, which is a chain of one event.

A completion is no event of its own. All that matters is the first issue that waits for it.
"""

import numpy as np

from hccl_compiler.verifier._arrays import (
    NONE,
    Array,
    Int,
    first,
    ints,
    least_from_here,
    offsets,
    run_starts,
)
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.config import MAX_STREAMS
from rtl.spec.wqe import Flow, Opcode

Edges = tuple[Array, Array]
"""Each event of the first array happens before its partner in the second."""


def joined(*edges: Edges) -> Edges:
    return np.concatenate([e[0] for e in edges]), np.concatenate([e[1] for e in edges])


class Events:
    def __init__(self, wqes: Wqes, messages: Messages) -> None:
        program = wqes.program
        table, packets = program.subgraphs, wqes.packets
        mains, of_packet = np.arange(program.ranks) * MAX_STREAMS, packets.rank * MAX_STREAMS
        streams = np.union1d(mains, of_packet + packets.stream)
        stream, is_main = (
            np.searchsorted(streams, of_packet + packets.stream),
            streams % MAX_STREAMS == 0,
        )
        triggers = {
            (member, operation.trigger)
            for operation in program.operations
            for member in operation.collective.group
            if operation.trigger is not None
        }
        lengths = [
            ints(table["count"]) + 1,
            2 * (np.bincount(stream, minlength=len(streams)) + is_main),
            2 * np.unique(messages.qp, return_counts=True)[1],
            np.ones(len(triggers), np.int64),
        ]
        self.chain_starts = offsets(np.concatenate(lengths))
        self.count = int(self.chain_starts[-1])
        self.chain: Array = np.repeat(
            np.arange(len(self.chain_starts) - 1), np.diff(self.chain_starts)
        )
        """Subgraph i is chain i."""
        _, _, first_landing, first_trigger, _ = offsets(ints([n.sum() for n in lengths]))

        self.issue: Array = np.arange(wqes.count) + wqes.subgraph
        self.subgraph_start: Array = self.chain_starts[: len(table)]
        self.subgraph_end: Array = self.subgraph_start + ints(table["count"])
        bounds = self.chain_starts[len(table) : len(table) + len(streams) + 1]
        opening, closing = bounds[:-1], bounds[1:] - 1
        self.launch: Array = opening[is_main]
        self.finish: Array = closing[is_main]
        self.packet_start: Array = (opening + is_main)[stream] + 2 * packets.place
        """For each packet. The next event is its end."""
        self.packet_start_of_subgraph: Array = self.packet_start[packets.of_subgraph]
        self.landing: Array = first_landing + 2 * np.arange(len(messages.send))
        self._on_qps = range(first_landing, first_trigger)
        self.trigger = {word: int(first_trigger) + i for i, word in enumerate(sorted(triggers))}
        """By rank and address."""
        self.completed = self._first_to_await(wqes, messages)
        """For each WQE, the first event of its subgraph that comes after its completion."""

        matched = messages.receive != NONE
        receive, accepted = messages.receive[matched], self.landing[matched] + 1
        rank_of_other = streams[~is_main] // MAX_STREAMS
        self._fixed_edges = joined(
            (self.packet_start_of_subgraph, self.subgraph_start),
            (self.subgraph_end, self.packet_start_of_subgraph + 1),
            (self.launch[rank_of_other], opening[~is_main]),
            (closing[~is_main], self.finish[rank_of_other]),
            (self.packet_start[packets.awaited] + 1, self.packet_start[packets.waiting]),
            (self.issue[receive], accepted),
            (accepted, self.completed[receive]),
        )
        self.edges = joined(
            self._fixed_edges,
            (self.issue[messages.send], self.landing),
            (self.landing + 1, self.completed[messages.send]),
        )
        sends = wqes.are(Opcode.SEND)[messages.send]
        self.retry_edges: Edges = self.issue[messages.receive[sends]], self.landing[sends]
        """A SEND is retried until its RECV is posted."""

    def edges_for_all_counts(self, wqes: Wqes, messages: Messages) -> Edges:
        """Those that hold whichever sized WQEs are empty.

        A sized message may be all that makes a subgraph wait for an earlier one of its QP, so only
        the subgraph's end counts as waiting for any.
        """
        plain = ~wqes.is_sized[messages.send]
        send, landing = messages.send[plain], self.landing[plain]
        ends = self.subgraph_end[wqes.subgraph[send]]
        return joined(self._fixed_edges, (self.issue[send], landing), (landing + 1, ends))

    def packet_at(self, event: Int) -> int | None:
        """The packet that starts or ends at an event, if any does."""
        return first((self.packet_start == event) | (self.packet_start + 1 == event))

    def are_on_qps(self, events: Array) -> Array:
        """Which are the landing or the acceptance of a message."""
        return (events >= self._on_qps.start) & (events < self._on_qps.stop)

    def along_chains(self) -> Edges:
        along = np.flatnonzero(self.chain[1:] == self.chain[:-1])
        return along, along + 1

    def _first_to_await(self, wqes: Wqes, messages: Messages) -> Array:
        issue, flow, back = self.issue, wqes["flow"], wqes["wqe_sync"]
        window = ints(wqes.program.subgraphs["window"])[wqes.subgraph]
        holds = (flow & Flow.FENCE.value != 0) | wqes.are(Opcode.WAIT, Opcode.NOP)
        completed = np.minimum(self.subgraph_end[wqes.subgraph], issue + np.where(holds, 1, window))
        syncs = np.flatnonzero(back)
        np.minimum.at(completed, syncs - back[syncs], issue[syncs])
        for flag, awaited in ((Flow.SYNC, True), (Flow.RX_SYNC, wqes.are(Opcode.RECV))):
            flagged = np.where(flow & flag.value != 0, issue, self.count)
            following = np.minimum.accumulate(np.append(flagged, self.count)[:0:-1])[::-1]
            np.minimum(completed, following, out=completed, where=awaited)
        # A QP completes its sends in order, and its receives.
        for queue in (messages.send, messages.receive):
            posted, qp = queue[queue != NONE], messages.qp[queue != NONE]
            completed[posted] = least_from_here(completed[posted], run_starts(qp))
        return completed
