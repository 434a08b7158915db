"""Runs encoded WQEs by the rules of docs/programs.md, with no notion of time."""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from rtl.spec.wqe import (
    FLAG_BYTES,
    LAUNCH_FLAG_BYTES,
    NETWORK_OPCODES,
    RECV_TAKING_OPCODES,
    REMOTE_WRITE_OPCODES,
    Compare,
    DType,
    Flow,
    Opcode,
    ReduceOp,
)
from sim.reference._control import Control
from sim.reference._decode import COLUMNS, Fields, why_bad
from sim.reference._schedule import Schedule
from sim.reference._state import ProgramFaultError, QueuePair, Rank, Subgraph, Work
from sim.reference._values import over_capacity
from sim.reference.arithmetic import reduce_many
from sim.reference.memory import OutOfBoundsError, RankMemory

_FENCE = int(Flow.FENCE)
_HOLDS: dict[int, Callable[[int, int], bool]] = {
    Compare.EQ: operator.eq,
    Compare.NE: operator.ne,
    Compare.GE: operator.ge,
    Compare.LT: operator.lt,
}
_STALLS_SHOWN = 8


class Machine:
    """Issuing a WQE, reading its data, writing that, and completing are separate steps."""

    def __init__(
        self,
        program: Program,
        memories: Sequence[RankMemory],
        schedule: Schedule,
        on_end: Callable[[int], None] = lambda rank: None,
    ) -> None:
        self._program = program
        self._chip = program.system.chip
        self._schedule = schedule
        machine = weakref.proxy(self)  # in a cycle, the memories would wait for the collector
        admit, on_store = partial(Machine._admit, machine), partial(Machine._wake_watchers, machine)
        self._control = Control(program, memories, schedule, admit, on_store, on_end)
        self._ranks = self._control.ranks
        self._regions = {region.rkey: region for region in program.regions}
        self._qps = _connect(program)

    def launch(self, number: int) -> None:
        """Start a rank that is idle. It moves as the schedule runs, and then calls `on_end`."""
        self._control.launch(self._ranks[number])

    def store_flag(self, rank: int, address: int, value: int) -> None:
        """Write a word from outside the program."""
        self._ranks[rank].memory.write(address, value.to_bytes(FLAG_BYTES, "little"))
        self._wake_watchers(rank, address, FLAG_BYTES)

    def require_finished(self) -> None:
        stalls = [stall for rank in self._ranks for stall in self._stalls(rank)]
        if stalls:
            lines = stalls[:_STALLS_SHOWN]
            if len(stalls) > len(lines):
                lines.append(f"and {len(stalls) - len(lines)} more")
            raise ProgramFaultError("\n  ".join(["deadlock:", *lines]))

    # Subgraphs

    def _admit(self, subgraph: Subgraph) -> None:
        rows = self._program.wqes[subgraph.first : subgraph.first + subgraph.count]
        subgraph.wqes = list(map(Fields._make, rows[COLUMNS].tolist()))
        subgraph.issued, subgraph.held_by = 0, -1
        self._wake(subgraph)

    def _wake(self, subgraph: Subgraph) -> None:
        if not subgraph.awake:
            subgraph.awake = True
            self._schedule.later(subgraph, self._advance, subgraph)

    def _advance(self, subgraph: Subgraph) -> None:
        while subgraph.issued < subgraph.count and subgraph.may_issue():
            self._issue(subgraph)
            if self._schedule.shuffled:
                self._schedule.later(subgraph, self._advance, subgraph)
                return
        subgraph.awake = False
        if subgraph.issued == subgraph.count and not subgraph.in_flight:
            subgraph.wqes = []
            self._control.finish(subgraph)

    def _issue(self, subgraph: Subgraph) -> None:
        wqe = subgraph.wqes[subgraph.issued]
        launch = self._ranks[subgraph.rank].launch or 0
        if wqe.mode and launch % 2 == 0:
            wqe = wqe.in_even_launch()
        work = Work(subgraph, subgraph.issued, wqe, launch=launch)
        counted = self._program.launch_counter is not None
        if reason := why_bad(wqe, work.index, self._chip, counted=counted):
            raise ProgramFaultError(f"{work}: bad WQE: {reason}")
        subgraph.issued += 1
        if wqe.opcode == Opcode.NOP:
            return
        if wqe.sized:
            if (part := self._part(work)) is None:
                return
            wqe = work.wqe = part
        subgraph.in_flight[work.index] = work
        if wqe.flow & _FENCE or wqe.opcode == Opcode.WAIT:
            subgraph.held_by = work.index
        if wqe.opcode in NETWORK_OPCODES:
            self._post(work)
        elif wqe.opcode == Opcode.REDUCE:
            self._later(self._reduce, work)
        elif wqe.opcode == Opcode.SET:
            if wqe.signals:
                wqe = work.wqe = wqe._replace(target=work.flag_word(wqe.target), value=launch)
            work.data = _word(wqe.value)
            self._later(self._write_back, work)
        elif wqe.opcode == Opcode.WAIT:
            self._later(self._poll, work)
        else:
            raise NotImplementedError(f"the reference engine has no {Opcode(wqe.opcode).name}")

    def _part(self, work: Work) -> Fields | None:
        address, most = work.wqe.spare2, work.wqe.most_elements()
        elements = self._flag(work, address)
        if most is not None and elements > most:
            cause = _excess(self._program, work.subgraph.rank, address, elements, most)
            raise ProgramFaultError(f"{work}: {cause}")
        return work.wqe.for_count(elements)

    def _later(self, step: Callable[[Work], None], work: Work) -> None:
        self._schedule.later((work.subgraph, step), step, work)

    def _complete(self, work: Work) -> None:
        del work.subgraph.in_flight[work.index]
        work.subgraph.receives_in_flight -= work.wqe.opcode == Opcode.RECV
        self._wake(work.subgraph)

    # Memory

    def _read(self, work: Work, address: int, length: int) -> NDArray[np.uint8]:
        try:
            return self._ranks[work.subgraph.rank].memory.read(address, length)
        except OutOfBoundsError as error:
            raise ProgramFaultError(f"{work}: reads out of bounds: {error}") from None

    def _target(self, work: Work, rank: int, length: int) -> NDArray[np.uint8]:
        return self._writable(work, rank, work.wqe.target, length)

    def _writable(self, work: Work, rank: int, address: int, length: int) -> NDArray[np.uint8]:
        """The bytes that `work` is about to write."""
        self._wake_watchers(rank, address, length)
        try:
            return self._ranks[rank].memory.writable(address, length)
        except OutOfBoundsError as error:
            raise ProgramFaultError(f"{work}: writes out of bounds: {error}") from None

    def _reduce(self, work: Work) -> None:
        wqe = work.wqe
        if self._schedule.shuffled:
            result = work.data = np.empty(wqe.length, np.uint8)
            self._later(self._write_back, work)
        else:
            result = self._target(work, work.subgraph.rank, wqe.length)
            self._later(self._complete, work)
        operands = [self._read(work, address, wqe.length) for address in wqe.operands()]
        if wqe.op == ReduceOp.COPY:
            result[:] = operands[0]
        else:
            reduce_many(ReduceOp(wqe.op), DType(wqe.dtype), operands, result)

    def _write_back(self, work: Work) -> None:
        assert work.data is not None
        self._target(work, work.subgraph.rank, len(work.data))[:] = work.data
        work.data = None
        self._later(self._complete, work)

    def _flag(self, work: Work, word: int) -> int:
        return int.from_bytes(self._read(work, word, FLAG_BYTES).tobytes(), "little")

    def _blocking_word(self, work: Work) -> int | None:
        """The address of a word that holds a WAIT up, if one does."""
        wqe = work.wqe
        if not wqe.signals:
            holds = _HOLDS[wqe.compare](self._flag(work, wqe.source), wqe.value)
            return None if holds else wqe.source
        flags = self._read(work, wqe.source, wqe.number * LAUNCH_FLAG_BYTES).view("<u4")
        lowered = np.flatnonzero(flags[1 - work.launch % 2 :: 2] != work.launch)
        if not len(lowered):
            return None
        return work.flag_word(wqe.source + int(lowered[0]) * LAUNCH_FLAG_BYTES)

    def _poll(self, work: Work) -> None:
        word = self._blocking_word(work)
        if word is None:
            self._later(self._complete, work)
        else:
            self._ranks[work.subgraph.rank].watchers.setdefault(word, []).append(work)

    def _wake_watchers(self, rank: int, address: int, length: int) -> None:
        watchers = self._ranks[rank].watchers
        for word in [word for word in watchers if address - FLAG_BYTES < word < address + length]:
            for work in watchers.pop(word):
                self._later(self._poll, work)

    # Network

    def _post(self, work: Work) -> None:
        wqe = work.wqe
        qp = self._qps.get((work.subgraph.rank, wqe.nic, wqe.qp))
        if qp is None:
            raise ProgramFaultError(f"{work}: QP {wqe.qp} of NIC {wqe.nic} is not connected")
        if wqe.opcode == Opcode.RECV:
            work.subgraph.receives_in_flight += 1
            qp.receives.append(work)
            self._wake_sender(qp.peer)
            return
        qp.sends.append(work)
        self._wake_sender(qp)
        if self._schedule.shuffled:
            self._later(self._fetch, work)

    def _fetch(self, work: Work) -> None:
        """Read a message early. If it lands first, it is read then, as a retransmission is."""
        if not work.landed:
            work.data = self._read(work, work.wqe.source, work.wqe.length).copy()

    def _wake_sender(self, qp: QueuePair) -> None:
        if qp.sends and not qp.awake:
            qp.awake = True
            self._schedule.later(qp, self._deliver, qp)

    def _deliver(self, qp: QueuePair) -> None:
        qp.awake = False
        work, peer = qp.sends[0], qp.peer
        wqe = work.wqe
        if work.wqe.opcode in REMOTE_WRITE_OPCODES and not work.landed:
            self._require_region(work, wqe.rkey, wqe.target, wqe.length)
            self._land(work, work, peer.rank)
            if wqe.signals:  # the flag is a message of its own, and may come much later
                self._wake_sender(qp)
                return
        if wqe.signals:
            word = work.flag_word(wqe.operand)
            self._require_region(work, wqe.value, word, FLAG_BYTES)
            self._writable(work, peer.rank, word, FLAG_BYTES)[:] = _word(work.launch)
        if work.wqe.opcode in RECV_TAKING_OPCODES:
            if not peer.receives:
                return
            receive = peer.receives.popleft()
            if work.wqe.opcode == Opcode.SEND:
                if receive.wqe.length < work.wqe.length:
                    raise ProgramFaultError(
                        f"{receive}: has room for {receive.wqe.length} bytes, "
                        f"but {work} sends {work.wqe.length}"
                    )
                self._land(work, receive, peer.rank)
            peer.received.append(receive)
            self._schedule.later((peer, "receives"), self._complete_oldest, peer.received)
        qp.sent.append(qp.sends.popleft())
        self._schedule.later((qp, "sends"), self._complete_oldest, qp.sent)
        self._wake_sender(qp)

    def _land(self, message: Work, addressee: Work, rank: int) -> None:
        wqe, data = message.wqe, message.data
        if data is None:
            data = self._read(message, wqe.source, wqe.length)
        self._target(addressee, rank, wqe.length)[:] = data
        message.landed, message.data = True, None

    def _require_region(self, work: Work, key: int, address: int, length: int) -> None:
        region = self._regions.get(key)
        if length and not (region and 0 <= address - region.address <= region.bytes - length):
            raise ProgramFaultError(
                f"{work}: {length} bytes at {address:#x} are not in a region with key {key:#x}"
            )

    def _complete_oldest(self, queue: deque[Work]) -> None:
        self._complete(queue.popleft())

    # Deadlock

    def _stalls(self, rank: Rank) -> list[str]:
        stalls = [
            f"{work} waits for {self._awaited(work)}"
            for subgraph in rank.running.values()
            for work in list(subgraph.in_flight.values())[:1]
        ]
        return [*self._control.unadmitted(rank), *stalls, *self._control.held(rank)]

    def _awaited(self, work: Work) -> str:
        wqe = work.wqe
        if wqe.opcode == Opcode.WAIT:
            word = self._blocking_word(work) or wqe.source
            wanted = (
                f"the launch's number, {work.launch}"
                if wqe.signals
                else f"{Compare(wqe.compare).name} {wqe.value}"
            )
            return f"the word at {word:#x}, now {self._flag(work, word)}, to be {wanted}"
        peer = self._qps[work.subgraph.rank, wqe.nic, wqe.qp].peer.rank
        what = "a message" if wqe.opcode == Opcode.RECV else "a RECV"
        return f"{what} from rank {peer} (NIC {wqe.nic}, QP {wqe.qp})"


def _excess(program: Program, rank: int, address: int, elements: int, most: int) -> str:
    """Names the pair, if the count is one of an operation's."""
    for operation in program.operations:
        group, room = operation.collective.group, operation.collective.capacity
        if room == most and rank in group and operation.counts is not None:
            receiver = (address - operation.counts) // FLAG_BYTES
            if 0 <= receiver < len(group):
                return over_capacity(operation, group.index(rank), receiver, elements)
    return (
        f"OVER_CAPACITY: the count at {address:#x} is {elements:,} elements, "
        f"but there is room for {most:,}"
    )


def _word(value: int) -> NDArray[np.uint8]:
    return np.array([value], "<u4").view(np.uint8)


def _connect(program: Program) -> dict[tuple[int, int, int], QueuePair]:
    """The QPs that have both ends, by rank, NIC and number."""
    ends = program.connections[["rank", "nic", "qp", "peer", "peer_qp"]].tolist()
    qps = {(rank, nic, qp): QueuePair(rank) for rank, nic, qp, _, _ in ends}
    for rank, nic, qp, peer, peer_qp in ends:
        if (peer, nic, peer_qp) not in qps:
            raise ProgramFaultError(f"rank {rank}: QP {qp} of NIC {nic} has no other end")
        qps[rank, nic, qp].peer = qps[peer, nic, peer_qp]
    return qps
