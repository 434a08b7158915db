"""Turns the places that a chip reports into the packets, WQEs and names of its program."""

import numpy as np

from hccl_compiler._packets import packets_of
from hccl_compiler.program import NONE, Program


class Places:
    """Of one rank. A chip knows a packet by its stream, and its place among those that it has."""

    def __init__(self, program: Program, rank: int) -> None:
        self.program, self.rank = program, rank
        self._subgraphs = program.subgraphs[program.subgraphs["rank"] == rank]
        listed = program.packets[program.packets["rank"] == rank]
        self._packets = packets_of(listed, self._subgraphs)

    @property
    def streams(self) -> list[int]:
        return np.unique(self._packets["stream"]).tolist()

    def packet(self, stream: int, place: int) -> np.void | None:
        """None past the stream's end, and for a packet that the image adds to start the streams."""
        own = self._packets[self._packets["stream"] == stream]
        return own[place] if 0 <= place < len(own) else None

    def wqe(self, stream: int, place: int, subgraph: int, index: int) -> np.void | None:
        if (packet := self.packet(stream, place)) is None:
            return None
        peers = self._subgraphs[self._subgraphs["packet"] == packet["packet"]]
        if subgraph >= len(peers) or index >= peers[subgraph]["count"]:
            return None
        return self.program.wqes[int(peers[subgraph]["first"]) + index]

    def stream_name(self, stream: int) -> str:
        names = self.program.streams
        return f"stream {stream}" + (f" {names[stream]!r}" if stream < len(names) else "")

    def packet_name(self, stream: int, place: int) -> str:
        """With the number that the program gives it, and what it is part of."""
        if (packet := self.packet(stream, place)) is None:
            is_added = stream == place == 0 and self.streams
            return "the packet that starts the others" if is_added else "no packet of the program"
        parts = []
        if packet["operation"] != NONE:
            parts.append(self.operation_name(int(packet["operation"])))
        if packet["task"] != NONE:
            parts.append(f"task {self.program.tasks[packet['task']].name!r}")
        return f"packet {packet['packet']}" + (f" ({' and '.join(parts)})" if parts else "")

    def operation_name(self, index: int) -> str:
        operation = self.program.operations[index]
        kind = operation.collective.kind.value
        return f"{kind} {operation.name!r}" if operation.name else f"operation {index}, {kind}"


def has_names(program: Program) -> bool:
    """Whether it has more to tell than one run of packets, which the chip's own numbers name."""
    return bool(program.tasks or program.tensors or program.packets["stream"].any())
