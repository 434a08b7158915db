"""Turns each thread block into a subgraph.

An MSCCL send never waits for its receive. So each message is a WRITE to a slot of its own in the
peer's inbox, followed by a WRITE that raises a counter, on which the receiving step WAITs.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder, QueuePair, SubgraphBuilder
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, Block, Step
from hccl_compiler.msccl._layout import Layout
from hccl_compiler.system import System
from rtl.spec.wqe import FLAG_BYTES, MAX_LENGTH, Flow

_MAX_WQES = 1 << 22
_WINDOW = 16
_SLOT_ALIGNMENT = 128
_PROGRESS, _ARRIVALS = range(2)  # each block has two counters, which hold a step's number plus one


class Lowering:
    def __init__(
        self, algorithm: Algorithm, collective: Collective, system: System, memory: Tier
    ) -> None:
        self.algorithm, self.collective, self._system = algorithm, collective, system
        builder = self._builder = ProgramBuilder(system, collective.members)
        self.layout = Layout(algorithm, collective, builder, memory)
        blocks = [block for gpu in algorithm.gpus for block in gpu.blocks]
        self.number = {step: i + 1 for block in blocks for i, step in enumerate(block.steps)}
        counting = np.arange(max(self.number.values(), default=0) + 1, dtype="<u4").tobytes()
        self.numbers = builder.buffer("numbers", len(counting), memory="sram", initial=counting)
        words = 2 * max(len(gpu.blocks) for gpu in algorithm.gpus)
        counters = builder.buffer("counters", words * FLAG_BYTES, memory="sram", initial=b"")
        self.counters = builder.region(counters)
        self._slots, inbox_bytes = self._assign_slots()
        self.inbox = builder.region(builder.buffer("inbox", inbox_bytes, memory=memory))
        self._ends: dict[tuple[int, int, int], QueuePair] = {}
        self._load: Counter[tuple[int, int]] = Counter()

        self._refuse_too_many_wqes()
        self.origins: list[str] = []
        """Where in the file each WQE of the program comes from."""
        for rank in range(collective.members):
            self._lower_gpu(rank)
        self.program = builder.build()

    def counter(self, block: int, which: int) -> int:
        return self.counters.address + (2 * block + which) * FLAG_BYTES

    def slot(self, receive: Step) -> int:
        return self.inbox.address + self._slots[receive]

    def end(self, rank: int, peer: int, channel: int) -> QueuePair:
        """Each channel between two ranks gets a pair of QPs, on the least used NIC that serves."""
        if (rank, peer, channel) not in self._ends:
            network = self._system.network
            near = rank // network.rack_size == peer // network.rack_size
            nics = range(0 if near else network.scale_up_nics, network.nics)
            if not nics:
                raise HcclError(f"no NIC of {self._system.name} joins ranks {rank} and {peer}")
            nic = min(nics, key=lambda nic: self._load[rank, nic] + self._load[peer, nic])
            self._load.update([(rank, nic), (peer, nic)])
            ends = self._builder.connect(rank, peer, nic=nic)
            self._ends[rank, peer, channel], self._ends[peer, rank, channel] = ends
        return self._ends[rank, peer, channel]

    def _refuse_too_many_wqes(self) -> None:
        count = 0
        for step in self.number:
            effect = step.effect
            pieces = -(-step.chunks * self.layout.chunk_bytes // MAX_LENGTH)
            computes = effect.stores or (effect.receives and effect.reads)
            waits = bool(step.dependency) + effect.receives
            count += waits + pieces * computes + (pieces + 1) * effect.sends
        if count > _MAX_WQES:
            raise HcclError(f"the algorithm needs more than the limit of {_MAX_WQES:,} WQEs")

    def _assign_slots(self) -> tuple[dict[Step, int], int]:
        slots: dict[Step, int] = {}
        most = 0
        for gpu in self.algorithm.gpus:
            used = 0
            for step in (step for step in gpu.steps if step.effect.receives):
                slots[step] = used
                size = step.chunks * self.layout.chunk_bytes
                used += -(-size // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
            most = max(most, used)
        return slots, most

    def _lower_gpu(self, rank: int) -> None:
        blocks, chip = self.algorithm.gpus[rank].blocks, self._system.chip
        at_once = min(-(-len(blocks) // chip.engines), chip.engine.subgraph_slots)
        window = max(1, min(_WINDOW, chip.engine_credits // max(at_once, 1)))
        awaited = {step.dependency for block in blocks for step in block.steps}
        stores = [
            [
                (self.layout.address(rank, step, place), step.chunks * self.layout.chunk_bytes)
                for step in block.steps
                if (place := step.destination)
            ]
            for block in blocks
        ]
        all_stores = _Ranges(store for of_block in stores for store in of_block)
        packet = self._copy_input(rank, window)
        for number, block in enumerate(blocks):
            engine = number % chip.engines
            wqes = self._builder.subgraph(rank, packet=packet, engine=engine, window=window)
            writer = _BlockWriter(
                self, rank, block, number, wqes, all_stores, _Ranges(stores[number])
            )
            for index, step in enumerate(block.steps):
                before = len(wqes)
                writer.add(step, announce=(number, index) in awaited)
                self.origins += [step.where] * (len(wqes) - before)

    def _copy_input(self, rank: int, window: int) -> int:
        """Copies the input in a first packet, if it must be. Returns the packet for the blocks."""
        if rank not in self.layout.input_copies:
            return 0
        copy, original, size = self.layout.input_copies[rank]
        wqes = self._builder.subgraph(rank, packet=0, window=window)
        for at, length in _pieces(size):
            wqes.copy(copy + at, original + at, length)
        self.origins += [f"the copy of the input of gpu {rank}"] * len(wqes)
        return 1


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
        number: int,
        wqes: SubgraphBuilder,
        all_stores: _Ranges,
        own_stores: _Ranges,
    ) -> None:
        self._lowering, self._rank, self._block, self._number = lowering, rank, block, number
        self._wqes, self._all_stores, self._own_stores = wqes, all_stores, own_stores
        self._being_sent = _Ranges()

    def add(self, step: Step, *, announce: bool) -> None:
        lowering, effect = self._lowering, step.effect
        size = step.chunks * lowering.layout.chunk_bytes
        source, destination = (
            None if place is None else lowering.layout.address(self._rank, step, place)
            for place in (step.source, step.destination)
        )
        if step.dependency:
            block, index = step.dependency
            self._wqes.wait(lowering.counter(block, _PROGRESS), index + 1)
        if effect.receives:
            self._wqes.wait(lowering.counter(self._number, _ARRIVALS), lowering.number[step])
        # A result that the step does not store stays in its first operand, which is then a slot of
        # the inbox or the unchanged source of a send.
        operands = [lowering.slot(step)] if effect.receives else []
        operands += [
            x for x in (destination if effect.accumulates else None, source) if x is not None
        ]
        if operands:
            result = operands[0] if destination is None else destination
            if operands != [result]:
                self._compute(result, operands, size)
            if effect.sends:
                self._send(step, result if len(operands) > 1 else operands[0], size)
        if announce:
            progress = lowering.counter(self._number, _PROGRESS)
            self._wqes.set(progress, lowering.number[step], flow=Flow.FENCE)

    def _compute(self, target: int, operands: list[int], size: int) -> None:
        collective, flow = self._lowering.collective, Flow.FENCE
        if self._being_sent.overlapping(target, size):
            flow |= Flow.SYNC
            self._being_sent = _Ranges()
        for at, length in _pieces(size):
            a, b = operands[0] + at, operands[-1] + at
            if len(operands) == 1:
                self._wqes.copy(target + at, a, length, flow=flow)
            else:
                self._wqes.reduce(
                    target + at, a, b, length, collective.dtype, collective.op, flow=flow
                )

    def _send(self, step: Step, source: int, size: int) -> None:
        lowering = self._lowering
        end = lowering.end(self._rank, self._block.send_peer, self._block.channel)
        block, receive = lowering.algorithm.receiver[step]
        for at, length in _pieces(size):
            self._wqes.write(end, source + at, lowering.slot(receive) + at, length, lowering.inbox)
        self._being_sent.add(source, size)
        # Once the peer hears of this send, another block may reuse its source, so the NIC must be
        # done with that by then.
        own = self._own_stores.overlapping(source, size)
        reused = self._all_stores.overlapping(source, size) > own
        self._wqes.write(
            end,
            lowering.numbers.address + lowering.number[receive] * FLAG_BYTES,
            lowering.counter(block, _ARRIVALS),
            FLAG_BYTES,
            lowering.counters,
            flow=Flow.SYNC if reused else 0,
        )
