"""Runs encoded WQEs by the rules of docs/programs.md, with no notion of time."""

import operator
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from rtl.spec.config import MAX_WINDOW
from rtl.spec.wqe import (
    FLAG_BYTES,
    NETWORK_OPCODES,
    RECV_TAKING_OPCODES,
    REMOTE_WRITE_OPCODES,
    Compare,
    DType,
    Flow,
    Opcode,
    ReduceOp,
)
from sim.errors import SimulationError
from sim.reference._decode import Fields, why_bad
from sim.reference._schedule import Schedule
from sim.reference._state import QueuePair, Rank, Subgraph, Work
from sim.reference.arithmetic import reduce_bytes
from sim.reference.memory import OutOfBoundsError, RankMemory

_FENCE = int(Flow.FENCE)
_HOLDS: dict[int, Callable[[int, int], bool]] = {
    Compare.EQ: operator.eq,
    Compare.NE: operator.ne,
    Compare.GE: operator.ge,
    Compare.LT: operator.lt,
}
_STALLS_SHOWN = 8


class ProgramFaultError(SimulationError):
    """The program would fault or hang on the device. The message names rank, engine and WQE."""


class Machine:
    """Issuing a WQE, reading its data, writing that, and completing are separate steps."""

    def __init__(self, program: Program, memories: Sequence[RankMemory], seed: int | None) -> None:
        self._program = program
        self._chip = program.system.chip
        self._schedule = Schedule(seed)
        self._ranks = [Rank(memory) for memory in memories]
        self._regions = {region.rkey: region for region in program.regions}
        self._qps = _connect(program)
        columns = ["rank", "packet", "engine", "window", "count", "first"]
        for row in program.subgraphs[columns].tolist():
            subgraph = Subgraph(len(self._ranks[row[0]].waiting), *row)
            if subgraph.engine >= self._chip.engines or not 1 <= subgraph.window <= MAX_WINDOW:
                raise ProgramFaultError(f"{subgraph}: bad engine or window in its descriptor")
            self._ranks[subgraph.rank].waiting.append(subgraph)
        for rank in self._ranks:
            self._schedule.later(rank, self._dispatch, rank)

    def run(self) -> None:
        """Run until nothing more can happen."""
        self._schedule.run()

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

    def _dispatch(self, rank: Rank) -> None:
        while rank.waiting:
            subgraph = rank.waiting[0]
            engine = subgraph.engine
            if (
                (rank.running and subgraph.packet != rank.packet)
                or rank.slots_used[engine] == self._chip.engine.subgraph_slots
                or rank.credits_used[engine] + subgraph.window > self._chip.engine_credits
            ):
                return
            rank.running[subgraph.number] = rank.waiting.popleft()
            rank.packet = subgraph.packet
            rank.slots_used[engine] += 1
            rank.credits_used[engine] += subgraph.window
            rows = self._program.wqes[subgraph.first : subgraph.first + subgraph.count]
            subgraph.wqes = list(map(Fields._make, rows[list(Fields._fields)].tolist()))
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
            rank = self._ranks[subgraph.rank]
            del rank.running[subgraph.number]
            rank.slots_used[subgraph.engine] -= 1
            rank.credits_used[subgraph.engine] -= subgraph.window
            subgraph.wqes = []
            self._schedule.later(rank, self._dispatch, rank)

    def _issue(self, subgraph: Subgraph) -> None:
        wqe = subgraph.wqes[subgraph.issued]
        work = Work(subgraph, subgraph.issued, wqe)
        if reason := why_bad(wqe, work.index, self._chip):
            raise ProgramFaultError(f"{work}: bad WQE: {reason}")
        subgraph.issued += 1
        if wqe.opcode == Opcode.NOP:
            return
        subgraph.in_flight[work.index] = work
        if wqe.flow & _FENCE or wqe.opcode == Opcode.WAIT:
            subgraph.held_by = work.index
        if wqe.opcode in NETWORK_OPCODES:
            self._post(work)
        elif wqe.opcode == Opcode.REDUCE:
            self._later(self._reduce, work)
        elif wqe.opcode == Opcode.SET:
            work.data = np.array([wqe.value], "<u4").view(np.uint8)
            self._later(self._write_back, work)
        elif wqe.opcode == Opcode.WAIT:
            self._later(self._poll, work)
        else:
            raise NotImplementedError(f"the reference engine has no {Opcode(wqe.opcode).name}")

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
        """The bytes that `work` is about to write."""
        self._wake_watchers(rank, work.wqe.target, length)
        try:
            return self._ranks[rank].memory.writable(work.wqe.target, length)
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
        source = self._read(work, wqe.source, wqe.length)
        if wqe.op == ReduceOp.COPY:
            result[:] = source
        else:
            operand = self._read(work, wqe.operand, wqe.length)
            reduce_bytes(ReduceOp(wqe.op), DType(wqe.dtype), source, operand, result)

    def _write_back(self, work: Work) -> None:
        assert work.data is not None
        self._target(work, work.subgraph.rank, len(work.data))[:] = work.data
        work.data = None
        self._later(self._complete, work)

    def _flag(self, work: Work) -> int:
        return int.from_bytes(self._read(work, work.wqe.source, FLAG_BYTES).tobytes(), "little")

    def _poll(self, work: Work) -> None:
        if _HOLDS[work.wqe.compare](self._flag(work), work.wqe.value):
            self._later(self._complete, work)
        else:
            self._ranks[work.subgraph.rank].watchers.setdefault(work.wqe.source, []).append(work)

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
        if work.wqe.opcode in REMOTE_WRITE_OPCODES and not work.landed:
            self._require_region(work)
            self._land(work, work, peer.rank)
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

    def _require_region(self, work: Work) -> None:
        wqe = work.wqe
        region = self._regions.get(wqe.rkey)
        if wqe.length and not (
            region and 0 <= wqe.target - region.address <= region.bytes - wqe.length
        ):
            raise ProgramFaultError(
                f"{work}: {wqe.length} bytes at {wqe.target:#x} "
                f"are not in a region with key {wqe.rkey:#x}"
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
        if rank.waiting and (not rank.running or rank.waiting[0].packet == rank.packet):
            stalls.insert(0, f"{rank.waiting[0]} waits for a slot and credits to start")
        return stalls

    def _awaited(self, work: Work) -> str:
        wqe = work.wqe
        if wqe.opcode == Opcode.WAIT:
            return (
                f"the word at {wqe.source:#x}, now {self._flag(work)}, "
                f"to be {Compare(wqe.compare).name} {wqe.value}"
            )
        peer = self._qps[work.subgraph.rank, wqe.nic, wqe.qp].peer.rank
        what = "a message" if wqe.opcode == Opcode.RECV else "a RECV"
        return f"{what} from rank {peer} (NIC {wqe.nic}, QP {wqe.qp})"


def _connect(program: Program) -> dict[tuple[int, int, int], QueuePair]:
    """The QPs that have both ends, by rank, NIC and number."""
    ends = program.connections[["rank", "nic", "qp", "peer", "peer_qp"]].tolist()
    qps = {(rank, nic, qp): QueuePair(rank) for rank, nic, qp, _, _ in ends}
    for rank, nic, qp, peer, peer_qp in ends:
        if (peer, nic, peer_qp) not in qps:
            raise ProgramFaultError(f"rank {rank}: QP {qp} of NIC {nic} has no other end")
        qps[rank, nic, qp].peer = qps[peer, nic, peer_qp]
    return qps
