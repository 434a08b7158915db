"""Turns each thread block into a subgraph.

An MSCCL send never waits for its receive. So each message is a WRITE to a slot of its own in the
peer's inbox. It raises a launch flag of its own, on which the receiving step WAITs.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator

from hccl_compiler._topology import Topology
from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder, QueuePair, SubgraphBuilder
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, Block, Step
from hccl_compiler.msccl._layout import Layout
from hccl_compiler.msccl._mailboxes import Mailboxes
from hccl_compiler.system import System
from rtl.spec.wqe import MAX_AWAITED_FLAGS, MAX_LENGTH, Flow

_MAX_WQES = 1 << 22
_WINDOW = 16


class Lowering:
    def __init__(
        self, algorithm: Algorithm, collective: Collective, system: System, memory: Tier
    ) -> None:
        self.algorithm, self.collective, self._system = algorithm, collective, system
        builder = self._builder = ProgramBuilder(system, collective.members)
        self.layout = Layout(algorithm, collective, builder, memory)
        self.mailboxes = Mailboxes(algorithm, self.layout.chunk_bytes, builder, system, memory)
        self._topology = Topology(system, collective.members)
        self._ends: dict[tuple[int, int, int], QueuePair] = {}
        self._load: Counter[tuple[int, int]] = Counter()

        self._refuse_too_many_wqes()
        self.origins: list[str] = []
        """Where in the file each WQE of the program comes from."""
        for rank in range(collective.members):
            self._lower_gpu(rank)
        self.program = builder.build()

    def end(self, rank: int, peer: int, channel: int) -> QueuePair:
        """Each channel between two ranks gets a pair of QPs, on the least used NIC that serves."""
        if (rank, peer, channel) not in self._ends:
            if not (nics := self._topology.nics_between(rank, peer)):
                raise self._topology.cut_between(rank, peer)
            nic = min(nics, key=lambda nic: self._load[rank, nic] + self._load[peer, nic])
            self._load.update([(rank, nic), (peer, nic)])
            ends = self._builder.connect(rank, peer, nic=nic)
            self._ends[rank, peer, channel], self._ends[peer, rank, channel] = ends
        return self._ends[rank, peer, channel]

    def _refuse_too_many_wqes(self) -> None:
        count = 0
        for step in (step for gpu in self.algorithm.gpus for step in gpu.steps):
            effect = step.effect
            pieces = -(-step.chunks * self.layout.chunk_bytes // MAX_LENGTH)
            computes = effect.stores or (effect.receives and effect.reads)
            waits = bool(step.dependency) + effect.receives
            count += waits + pieces * computes + (pieces + 1) * effect.sends
        if count > _MAX_WQES:
            raise HcclError(f"the algorithm needs more than the limit of {_MAX_WQES:,} WQEs")

    def _lower_gpu(self, rank: int) -> None:
        blocks, chip = self.algorithm.gpus[rank].blocks, self._system.chip
        at_once = min(-(-len(blocks) // chip.engines), chip.engine.subgraph_slots)
        window = max(1, min(_WINDOW, chip.engine_credits // max(at_once, 1)))
        stores = [
            [
                (self.layout.address(rank, step, place), step.chunks * self.layout.chunk_bytes)
                for step in block.steps
                if (place := step.destination)
            ]
            for block in blocks
        ]
        all_stores = _Ranges(store for of_block in stores for store in of_block)
        packet = self._prepare(rank, window)
        for number, block in enumerate(blocks):
            engine = number % chip.engines
            wqes = self._builder.subgraph(rank, packet=packet, engine=engine, window=window)
            # The first block is sure of a slot, so its grants cannot wait for another rank.
            keeps_pace = number == 0 and self.mailboxes.alternates
            if keeps_pace:
                self._announce_launch(rank, wqes)
            writer = _BlockWriter(self, rank, block, wqes, all_stores, _Ranges(stores[number]))
            for step in block.steps:
                before = len(wqes)
                writer.add(step)
                self.origins += [step.where] * (len(wqes) - before)
            if keeps_pace:
                self._await_grants(rank, wqes)

    def _prepare(self, rank: int, window: int) -> int:
        """Does in a first packet what the blocks must wait for. Returns the packet for them."""
        wqes = self._builder.subgraph(rank, packet=0, window=window)
        granted = not self.mailboxes.alternates
        if granted or not self.algorithm.gpus[rank].blocks:
            self._announce_launch(rank, wqes)
        if rank in self.layout.input_copies:
            copy, original, size = self.layout.input_copies[rank]
            for at, length in _pieces(size):
                wqes.copy(copy + at, original + at, length)
                self.origins.append(f"the copy of the input of gpu {rank}")
        if granted:
            self._await_grants(rank, wqes)
        return 1 if len(wqes) else 0

    def _announce_launch(self, rank: int, wqes: SubgraphBuilder) -> None:
        mailboxes, grants = self.mailboxes, self.mailboxes.grants_given[rank]
        for sender, channel, flag in grants:
            end, flags = self.end(rank, sender, channel), mailboxes.flags
            wqes.write_and_signal(end, 0, 0, 0, flags, mailboxes.flag(flag), flags)
        wqes.signal(self._builder.launch_counter())
        self.origins += [f"the launch of gpu {rank}"] * (len(grants) + 1)

    def _await_grants(self, rank: int, wqes: SubgraphBuilder) -> None:
        count = self.mailboxes.grants_awaited[rank]
        for first in range(0, count, MAX_AWAITED_FLAGS):
            wqes.wait_for_signals(self.mailboxes.flag(first), min(count - first, MAX_AWAITED_FLAGS))
            self.origins.append(f"the launch of gpu {rank}")


def _pieces(size: int) -> Iterator[tuple[int, int]]:
    """The offset and the length of each WQE that it takes to move `size` bytes."""
    return ((at, min(MAX_LENGTH, size - at)) for at in range(0, size, MAX_LENGTH))


class _Ranges:
    """Ranges of addresses, each given by its start and its size."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        ranges = [(start, size) for start, size in ranges if size]
        self._starts = sorted(start for start, _ in ranges)
        self._stops = sorted(start + size for start, size in ranges)

    def add(self, start: int, size: int) -> None:
        if size:
            bisect.insort(self._starts, start)
            bisect.insort(self._stops, start + size)

    def overlapping(self, start: int, size: int) -> int:
        """How many begin before the given range ends, less those that end before it begins."""
        begun = bisect.bisect_left(self._starts, start + size)
        return begun - bisect.bisect_right(self._stops, start)


class _BlockWriter:
    """Local work is fenced, as steps run in order. Sends complete in the background."""

    def __init__(
        self,
        lowering: Lowering,
        rank: int,
        block: Block,
        wqes: SubgraphBuilder,
        all_stores: _Ranges,
        own_stores: _Ranges,
    ) -> None:
        self._lowering, self._rank, self._block = lowering, rank, block
        self._wqes, self._all_stores, self._own_stores = wqes, all_stores, own_stores
        self._being_sent = _Ranges()

    def add(self, step: Step) -> None:
        lowering, mailboxes, effect = self._lowering, self._lowering.mailboxes, step.effect
        size = step.chunks * lowering.layout.chunk_bytes
        source, destination = (
            None if place is None else lowering.layout.address(self._rank, step, place)
            for place in (step.source, step.destination)
        )
        if step.dependency:
            awaited = lowering.algorithm.gpus[self._rank].step(*step.dependency)
            self._wqes.wait_for_signals(mailboxes.flag(mailboxes.done[awaited]))
        if effect.receives:
            self._wqes.wait_for_signals(mailboxes.flag(mailboxes.arrived[step]))
        # A result that the step does not store stays in its first operand, which is then a slot of
        # the inbox or the unchanged source of a send.
        operands = [mailboxes.slot(step)] if effect.receives else []
        operands += [
            x for x in (destination if effect.accumulates else None, source) if x is not None
        ]
        if operands:
            result = operands[0] if destination is None else destination
            if operands != [result]:
                self._compute(result, operands, size)
            if effect.sends:
                self._send(step, result if len(operands) > 1 else operands[0], size)
        if step in mailboxes.done:
            self._wqes.signal(mailboxes.flag(mailboxes.done[step]))

    def _compute(self, target: int, operands: list[int], size: int) -> None:
        collective, flow = self._lowering.collective, Flow.FENCE
        if self._being_sent.overlapping(target, size):
            flow |= Flow.SYNC
            self._being_sent = _Ranges()
        addresses = dict(zip(("source", "operand"), operands, strict=False), target=target)
        fields = {"flow": flow, **self._lowering.mailboxes.alternating(**addresses)}
        for at, length in _pieces(size):
            a, b = operands[0] + at, operands[-1] + at
            if len(operands) == 1:
                self._wqes.copy(target + at, a, length, **fields)
            else:
                self._wqes.reduce(
                    target + at, a, b, length, collective.dtype, collective.op, **fields
                )

    def _send(self, step: Step, source: int, size: int) -> None:
        lowering, mailboxes, wqes = self._lowering, self._lowering.mailboxes, self._wqes
        end = lowering.end(self._rank, self._block.send_peer, self._block.channel)
        receive = lowering.algorithm.receiver[step]
        slot, inbox = mailboxes.slot(receive), mailboxes.inbox
        flag = mailboxes.flag(mailboxes.arrived[receive]), mailboxes.flags
        self._being_sent.add(source, size)
        # Once the peer hears of this send, another block may reuse its source, so the NIC must be
        # done with that by then.
        own = self._own_stores.overlapping(source, size)
        reused = self._all_stores.overlapping(source, size) > own
        fields = mailboxes.alternating(source=source, target=slot)
        for at, length in _pieces(size):
            if at + length == size and not reused:
                wqes.write_and_signal(end, source + at, slot + at, length, inbox, *flag, **fields)
                return
            wqes.write(end, source + at, slot + at, length, inbox, **fields)
        wqes.write_and_signal(end, 0, 0, 0, inbox, *flag, flow=Flow.SYNC if reused else 0)
