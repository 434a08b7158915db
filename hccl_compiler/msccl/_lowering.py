"""Turns each thread block into a subgraph.

An MSCCL send never waits for its receive. So each message is a WRITE to a slot of its own in the
peer's inbox, followed by a WRITE that raises a counter, on which the receiving step WAITs.
"""

from collections import Counter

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

        self.steps: list[Step] = []
        """The step that each WQE of the program comes from."""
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

    def _assign_slots(self) -> tuple[dict[Step, int], int]:
        slots: dict[Step, int] = {}
        most = 0
        for gpu in self.algorithm.gpus:
            used = 0
            for step in (s for block in gpu.blocks for s in block.steps if s.effect.receives):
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
        stores = np.array(
            [
                (number, start, start + step.chunks * self.layout.chunk_bytes)
                for number, block in enumerate(blocks)
                for step in block.steps
                if step.destination
                for start in [self.layout.address(rank, step, step.destination)]
            ],
            np.int64,
        ).reshape(-1, 3)
        for number, block in enumerate(blocks):
            wqes = self._builder.subgraph(rank, engine=number % chip.engines, window=window)
            foreign = stores[stores[:, 0] != number, 1:]
            writer = _BlockWriter(self, rank, block, number, wqes, foreign)
            for index, step in enumerate(block.steps):
                before = len(wqes)
                writer.add(step, announce=(number, index) in awaited)
                self.steps += [step] * (len(wqes) - before)
                if len(self.steps) > _MAX_WQES:
                    raise HcclError(f"the algorithm needs more than {_MAX_WQES:,} WQEs")


class _BlockWriter:
    """Local work is fenced, as steps run in order. Sends complete in the background."""

    def __init__(
        self,
        lowering: Lowering,
        rank: int,
        block: Block,
        number: int,
        wqes: SubgraphBuilder,
        foreign_stores: np.typing.NDArray[np.int64],
    ) -> None:
        self._lowering, self._rank, self._block, self._number = lowering, rank, block, number
        self._wqes, self._foreign_stores = wqes, foreign_stores
        self._being_sent: list[tuple[int, int]] = []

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
        if any(start < target + size and target < stop for start, stop in self._being_sent):
            flow |= Flow.SYNC
            self._being_sent.clear()
        for at in range(0, size, MAX_LENGTH):
            length, a, b = min(MAX_LENGTH, size - at), operands[0] + at, operands[-1] + at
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
        for at in range(0, size, MAX_LENGTH):
            length = min(MAX_LENGTH, size - at)
            self._wqes.write(end, source + at, lowering.slot(receive) + at, length, lowering.inbox)
        self._being_sent.append((source, source + size))
        # Once the peer hears of this send, another block may reuse its source, so the NIC must be
        # done with that by then.
        starts, stops = self._foreign_stores.T
        reused = bool(((starts < source + size) & (source < stops)).any())
        self._wqes.write(
            end,
            lowering.numbers.address + lowering.number[receive] * FLAG_BYTES,
            lowering.counter(block, _ARRIVALS),
            FLAG_BYTES,
            lowering.counters,
            flow=Flow.SYNC if reused else 0,
        )
