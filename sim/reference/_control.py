"""The reference engine's control block and grid: launches, streams, packets and tasks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hccl_compiler._packets import packets_of
from hccl_compiler.program import NONE, Program
from rtl.spec.config import MAX_WINDOW
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES
from sim.reference._schedule import Schedule
from sim.reference._state import Packet, ProgramFaultError, Rank, Stream, Subgraph
from sim.reference._tasks import apply_task, require_functions
from sim.reference.memory import OutOfBoundsError, RankMemory

_LAUNCHES = 1 << 8 * FLAG_BYTES


class Control:
    """Hands subgraphs to `admit`, and hears of their ends through `finish`.

    `on_store` gets the rank, address and length of all that a task writes.
    """

    def __init__(
        self,
        program: Program,
        memories: Sequence[RankMemory],
        schedule: Schedule,
        admit: Callable[[Subgraph], None],
        on_store: Callable[[int, int, int], None],
        on_end: Callable[[int], None],
    ) -> None:
        require_functions(program)
        self._program, self._chip, self._schedule = program, program.system.chip, schedule
        self._admit, self._on_store, self._on_end = admit, on_store, on_end
        self.ranks = [
            Rank(number, memories[number], streams)
            for number, streams in enumerate(_streams_by_rank(program))
        ]

    def launch(self, rank: Rank) -> None:
        rank.launch = (self._last_launch(rank) + 1) % _LAUNCHES
        for stream in rank.streams:
            stream.ended = 0
        self._wake(rank)

    def finish(self, subgraph: Subgraph) -> None:
        rank = self.ranks[subgraph.rank]
        del rank.running[subgraph.number]
        rank.slots_used[subgraph.engine] -= 1
        rank.credits_used[subgraph.engine] -= subgraph.window
        subgraph.stream.unfinished -= 1
        for stream in rank.streams:
            if stream is subgraph.stream or stream.waiting:
                self._schedule.later(stream, self._dispatch, stream)

    def unadmitted(self, rank: Rank) -> Iterator[str]:
        for stream in rank.streams:
            if stream.waiting:
                yield f"{stream.waiting[0]} waits for a slot and credits to start"

    def held(self, rank: Rank) -> Iterator[str]:
        for stream in rank.streams if rank.launch is not None else ():
            if (packet := stream.packet) and (other := packet.awaited):
                yield (
                    f"{packet} waits for packet {other.number}: for the semaphore of "
                    f"{other.stream.name or 'stream 0'}, now {other.stream.ended}, "
                    f"to reach {other.place + 1}"
                )

    def _last_launch(self, rank: Rank) -> int:
        counter = self._program.launch_counter
        if counter is None:
            return 0
        if counter % LAUNCH_FLAG_BYTES:
            raise ProgramFaultError(f"the launch counter at {counter:#x} is misaligned")
        try:
            odd, even = rank.memory.read(counter, LAUNCH_FLAG_BYTES).view("<u4").tolist()
        except OutOfBoundsError as error:
            raise ProgramFaultError(f"the launch counter is out of bounds: {error}") from None
        return odd if odd == (even + 1) % _LAUNCHES else even

    def _wake(self, rank: Rank, but: Stream | None = None) -> None:
        for stream in rank.streams:
            if stream is not but and not stream.begun:
                self._schedule.later(stream, self._dispatch, stream)

    def _dispatch(self, stream: Stream) -> None:
        rank = self.ranks[stream.rank]
        if rank.launch is None:
            return
        while packet := stream.packet:
            if not stream.begun:
                if packet.awaited:
                    return
                self._begin(rank, packet)
            while stream.waiting and self._has_room(rank, stream.waiting[0]):
                subgraph = stream.waiting.popleft()
                rank.running[subgraph.number] = subgraph
                rank.slots_used[subgraph.engine] += 1
                rank.credits_used[subgraph.engine] += subgraph.window
                self._admit(subgraph)
            if stream.unfinished:
                return
            stream.begun = False
            stream.ended += 1
            self._wake(rank, but=stream)
        if not any(each.packet for each in rank.streams):
            rank.launch = None
            self._on_end(rank.number)

    def _begin(self, rank: Rank, packet: Packet) -> None:
        stream = packet.stream
        stream.begun, stream.unfinished = True, len(packet.subgraphs)
        stream.waiting.extend(packet.subgraphs)
        if packet.task:
            stream.unfinished += 1
            rank.grid.append(packet)
            if len(rank.grid) == 1:
                self._schedule.later(packet, self._compute, rank)

    def _has_room(self, rank: Rank, subgraph: Subgraph) -> bool:
        return (
            rank.slots_used[subgraph.engine] < self._chip.engine.subgraph_slots
            and rank.credits_used[subgraph.engine] + subgraph.window <= self._chip.engine_credits
        )

    def _compute(self, rank: Rank) -> None:
        """A real grid reads and writes at any time in a task, so these are separate steps."""
        packet, writes = rank.grid[0], list[tuple[int, Any]]()
        assert packet.task
        try:
            apply_task(
                self._program,
                packet.task,
                rank.number,
                rank.memory.read,
                lambda address, data: writes.append((address, data)),
            )
        except OutOfBoundsError as error:
            raise ProgramFaultError(f"{packet}: its task reads out of bounds: {error}") from None
        self._schedule.later((packet, "writes"), self._end_task, (rank, writes))

    def _end_task(self, subject: tuple[Rank, list[tuple[int, Any]]]) -> None:
        rank, writes = subject
        packet = rank.grid.popleft()
        for address, data in writes:
            try:
                rank.memory.write(address, data)
            except OutOfBoundsError as error:
                raise ProgramFaultError(
                    f"{packet}: its task writes out of bounds: {error}"
                ) from None
            self._on_store(rank.number, address, len(data))
        packet.stream.unfinished -= 1
        self._schedule.later(packet.stream, self._dispatch, packet.stream)
        if rank.grid:
            self._schedule.later(rank.grid[0], self._compute, rank)


def _streams_by_rank(program: Program) -> list[list[Stream]]:
    """Every rank has a stream 0, if only an empty one."""
    chip, listed = program.system.chip, packets_of(program.packets, program.subgraphs)
    several = bool(listed["stream"].any())

    def new_stream(rank: int, number: int) -> Stream:
        given = f" ({program.streams[number]})" if number < len(program.streams) else ""
        return Stream(rank, f"stream {number}{given}" if several else "")

    streams = [{0: new_stream(rank, 0)} for rank in range(program.ranks)]
    packets: dict[tuple[int, int], Packet] = {}
    for rank, number, in_stream, task in listed[["rank", "packet", "stream", "task"]].tolist():
        stream = streams[rank].setdefault(in_stream, new_stream(rank, in_stream))
        packet = packets[rank, number] = Packet(number, stream, len(stream.packets), None)
        stream.packets.append(packet)
        if in_stream >= chip.streams:
            raise ProgramFaultError(f"{packet}: bad packet: the chip has no such stream")
        if not NONE <= task < len(program.tasks):
            raise ProgramFaultError(f"{packet}: bad packet: the program has no task {task}")
        packet.task = None if task == NONE else program.tasks[task]

    def find(rank: int, number: int) -> Packet:
        if (rank, number) not in packets:
            raise ProgramFaultError(f"rank {rank} needs packet {number}, which it does not list")
        return packets[rank, number]

    for rank, number, after in program.dependencies[["rank", "packet", "after"]].tolist():
        find(rank, number).after.append(find(rank, after))
    counts = [0] * program.ranks
    columns = ["rank", "packet", "engine", "window", "count", "first"]
    for row in program.subgraphs[columns].tolist():
        packet = find(*row[:2])
        subgraph = Subgraph(packet.stream, counts[row[0]], *row)
        counts[subgraph.rank] += 1
        if subgraph.engine >= chip.engines or not 1 <= subgraph.window <= MAX_WINDOW:
            raise ProgramFaultError(f"{subgraph}: bad engine or window in its descriptor")
        packet.subgraphs.append(subgraph)
    return [list(by_number.values()) for by_number in streams]
