"""Where an algorithm's input, output and scratch chunks lie in memory."""

from hccl_compiler._kinds import UNDIVIDED
from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, Place, Step
from hccl_compiler.msccl._collective import chunks_in_block

_BUFFER_OF_ONE_BLOCK = {
    Kind.ALL_GATHER: "i",
    Kind.GATHER: "i",
    Kind.REDUCE_SCATTER: "o",
    Kind.SCATTER: "o",
}


class Layout:
    """An undivided buffer is padded to whole chunks. Others have no room for padding."""

    def __init__(
        self, algorithm: Algorithm, collective: Collective, builder: ProgramBuilder, memory: Tier
    ) -> None:
        self._algorithm, kind, count = algorithm, collective.kind, collective.count
        block = chunks_in_block(algorithm, kind)
        if count % block and kind not in UNDIVIDED:
            raise HcclError(f"the count must be a multiple of {block} chunks, and {count} is not")
        self.chunk_bytes = -(-count // block) * collective.element_bytes
        whole = block if kind in UNDIVIDED else block * collective.members
        smaller = _BUFFER_OF_ONE_BLOCK.get(kind)
        self._chunks = {name: block if name == smaller else whole for name in "io"}

        def allocate(name: str, chunks: int) -> list[int]:
            address = builder.buffer(name, chunks * self.chunk_bytes, memory=memory).address
            return [address] * collective.members

        if collective.in_place:
            data = allocate("data", whole)
            blocks = [base + rank * block * self.chunk_bytes for rank, base in enumerate(data)]
            self._bases = {name: blocks if name == smaller else data for name in "io"}
        else:
            self._bases = {
                "i": allocate("input", self._chunks["i"]),
                "o": allocate("output", self._chunks["o"]),
            }
        self._bases["s"] = allocate("scratch", max(gpu.scratch_chunks for gpu in algorithm.gpus))
        builder.operation(collective, self._bases["i"], self._bases["o"], algorithm=algorithm.name)

        self.input_copies: dict[int, tuple[int, int, int]] = {}
        """Out of place, an input must stay as it is, so a rank whose steps write to it works on a
        copy. For each such rank: the copy's address, the input's address and their bytes."""
        writers = [
            rank
            for rank, gpu in enumerate(algorithm.gpus)
            if not collective.in_place
            and collective.input_count(rank)
            and any(step.stores_in("i") for step in gpu.steps)
        ]
        if writers:
            copy, size = allocate("input_copy", self._chunks["i"]), self._chunks["i"]
            for rank in writers:
                inputs = self._bases["i"]
                self.input_copies[rank] = copy[rank], inputs[rank], size * self.chunk_bytes
                inputs[rank] = copy[rank]

        # `msccl ncclize --no-scratch` names scratch chunks as if they followed the output.
        self._scratch_follows_output = [
            not collective.in_place
            and gpu.scratch_chunks > 0
            and not any(step.stores_in("s") for step in gpu.steps)
            for gpu in algorithm.gpus
        ]

    def address(self, rank: int, step: Step, place: Place) -> int:
        buffer, first = place.buffer, place.chunk
        if buffer == "o" and first >= self._chunks["o"] and self._scratch_follows_output[rank]:
            buffer, first = "s", first - self._chunks["o"]
        chunks = self._chunks.get(buffer, self._algorithm.gpus[rank].scratch_chunks)
        if first + step.chunks > chunks:
            raise HcclError(
                f"{step.where} uses chunks {place.chunk} to {place.chunk + step.chunks - 1} "
                f"of buffer {place.buffer}, which has {chunks + place.chunk - first}"
            )
        return self._bases[buffer][rank] + first * self.chunk_bytes
