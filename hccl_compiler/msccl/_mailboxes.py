"""Where messages land, and the launch flags that tell of messages, steps and launches.

A launch must not overwrite slots that a slower peer still reads. A small inbox alternates between
two halves. A large one is not worth doubling, so its owner grants it to each sender at its launch.
"""

from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.msccl._algorithm import Algorithm, Gpu, Step
from hccl_compiler.system import System
from rtl.spec.wqe import ALTERNATES, LAUNCH_FLAG_BYTES

_SLOT_ALIGNMENT = 128
_MOST_ALTERNATING_BYTES = 256 << 20
_SHARE_OF_MEMORY = 32
"""A second half of the inbox, or the flags in SRAM, may take one part in this many."""


class Mailboxes:
    def __init__(
        self,
        algorithm: Algorithm,
        chunk_bytes: int,
        builder: ProgramBuilder,
        system: System,
        memory: Tier,
    ) -> None:
        self._slots: dict[Step, int] = {}
        size = max(self._assign_slots(gpu, chunk_bytes) for gpu in algorithm.gpus)
        room = getattr(system.memory, memory).bytes // _SHARE_OF_MEMORY
        self.alternates = size <= min(room, _MOST_ALTERNATING_BYTES)
        self._half = size if self.alternates else 0
        self.inbox = builder.region(builder.buffer("inbox", size + self._half, memory=memory))

        channels = {
            (rank, block.send_peer): block.channel
            for rank, gpu in enumerate(algorithm.gpus)
            for block in gpu.blocks
            if any(step.effect.sends for step in block.steps)
        }
        self.grants_awaited = [0] * len(algorithm.gpus)
        """By rank. They are its first flags."""
        self.grants_given: list[list[tuple[int, int, int]]] = [[] for _ in algorithm.gpus]
        """By rank: the sender to tell of each launch, a channel to it, and which of its flags."""
        for (sender, rank), channel in channels.items():
            # With two halves, a sender need only hear of the launch, which any message tells it.
            if not (self.alternates and (rank, sender) in channels):
                self.grants_given[rank].append((sender, channel, self.grants_awaited[sender]))
                self.grants_awaited[sender] += 1

        self.arrived: dict[Step, int] = {}
        """The flag of each step that receives."""
        self.done: dict[Step, int] = {}
        """The flag of each step that another depends on."""
        count = max(map(self._assign_flags, algorithm.gpus, self.grants_awaited))
        few = count * LAUNCH_FLAG_BYTES <= system.memory.sram.bytes // _SHARE_OF_MEMORY
        flags = builder.launch_flags("flags", count, memory="sram" if few else "hbm")
        self.flags = builder.region(flags)

    def flag(self, number: int) -> int:
        return self.flags.address + number * LAUNCH_FLAG_BYTES

    def slot(self, receive: Step) -> int:
        return self.inbox.address + self._slots[receive]

    def alternating(self, **addresses: int) -> dict[str, int]:
        """The fields of a WQE that move those of its addresses that are slots."""
        mode = sum(
            ALTERNATES[field].value
            for field, address in addresses.items()
            if 0 <= address - self.inbox.address < self._half
        )
        return {"mode": mode, "alternate": self._half} if mode else {}

    def _assign_slots(self, gpu: Gpu, chunk_bytes: int) -> int:
        used = 0
        for step in (step for step in gpu.steps if step.effect.receives):
            self._slots[step] = used
            used += -(-step.chunks * chunk_bytes // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
        return used

    def _assign_flags(self, gpu: Gpu, used: int) -> int:
        for step in gpu.steps:
            if step.effect.receives:
                self.arrived[step], used = used, used + 1
            if step.dependency and (awaited := gpu.step(*step.dependency)) not in self.done:
                self.done[awaited], used = used, used + 1
        return used
