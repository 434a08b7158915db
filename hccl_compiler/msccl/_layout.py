"""Where an algorithm's input, output and scratch chunks lie in memory."""

from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import UNDIVIDED, Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._algorithm import Algorithm, Place, Step

_SMALLER_BUFFER = {
    Kind.ALL_GATHER: "i",
    Kind.GATHER: "i",
    Kind.REDUCE_SCATTER: "o",
    Kind.SCATTER: "o",
}


def chunks_in_block(algorithm: Algorithm) -> int:
    """The chunks in the `count` elements of a collective."""
    blocks = 1 if algorithm.kind in UNDIVIDED else len(algorithm.gpus)
    if algorithm.chunks % blocks:
        raise HcclError(f"nchunksperloop={algorithm.chunks} does not divide among {blocks} GPUs")
    return algorithm.chunks // blocks


class Layout:
    """A buffer that is one block is padded to whole chunks. Others have no room for padding."""

    def __init__(
        self, algorithm: Algorithm, collective: Collective, builder: ProgramBuilder, memory: Tier
    ) -> None:
        self._algorithm = algorithm
        share, count = chunks_in_block(algorithm), collective.count
        if count % share and algorithm.kind not in UNDIVIDED:
            raise HcclError(f"the count must be a multiple of {share} chunks, and {count} is not")
        self.chunk_bytes = -(-count // share) * collective.element_bytes
        smaller = _SMALLER_BUFFER.get(algorithm.kind)
        self._chunks = {name: share if name == smaller else algorithm.chunks for name in "io"}

        def allocate(name: str, chunks: int) -> list[int]:
            address = builder.buffer(name, chunks * self.chunk_bytes, memory=memory).address
            return [address] * collective.members

        if collective.in_place:
            whole = allocate("data", algorithm.chunks)
            shares = [base + rank * share * self.chunk_bytes for rank, base in enumerate(whole)]
            self._bases = {name: shares if name == smaller else whole for name in "io"}
        else:
            self._bases = {
                "i": allocate("input", self._chunks["i"]),
                "o": allocate("output", self._chunks["o"]),
            }
        self._bases["s"] = allocate("scratch", max(gpu.scratch_chunks for gpu in algorithm.gpus))
        builder.operation(collective, self._bases["i"], self._bases["o"], algorithm=algorithm.name)

    def address(self, rank: int, step: Step, place: Place) -> int:
        chunks = self._chunks.get(place.buffer, self._algorithm.gpus[rank].scratch_chunks)
        if place.chunk + step.chunks > chunks:
            raise HcclError(
                f"{step.where} uses chunks {place.chunk} to {place.chunk + step.chunks - 1} "
                f"of buffer {place.buffer}, which has {chunks}"
            )
        return self._bases[place.buffer][rank] + place.chunk * self.chunk_bytes
