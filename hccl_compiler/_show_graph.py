"""The lines of a listing that show streams, tasks and tensors.

A program that the verifier refuses must be readable too, so no index is trusted.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._packets import places_in_streams
from hccl_compiler._printable import printable
from hccl_compiler.program import NONE, Program, Task, Tensor
from rtl.spec.wqe import DType

_MOST_ROWS = 40


def ranks_text(ranks: tuple[int, ...]) -> str:
    if ranks and ranks == tuple(range(ranks[0], ranks[0] + len(ranks))):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"ranks {' '.join(map(str, ranks))}"


def summary(program: Program) -> Iterator[str]:
    streams, packets = np.unique(program.packets["stream"], return_counts=True)
    sections = {
        "streams": [
            f"{_numbered(stream, program.streams)}: packets {count:,} over all ranks"
            for stream, count in zip(streams.tolist(), packets.tolist(), strict=True)
        ],
        "tasks": [_task(program, task) for task in program.tasks],
        "tensors": [_tensor(program, tensor) for tensor in program.tensors],
    }
    for title, rows in sections.items():
        if rows:
            yield f"\n{title}"
            yield from (f"  {row}" for row in rows[:_MOST_ROWS])
        if rows[_MOST_ROWS:]:
            yield f"  ... and {len(rows) - _MOST_ROWS:,} more"


def packet_headings(program: Program, rank: int) -> Iterator[tuple[int, str]]:
    """The number of each packet that the rank lists, and the lines that stand above its WQEs."""
    packets, waits = _of_rank(program.packets, rank), _of_rank(program.dependencies, rank)
    awaits: dict[int, str] = {
        packet: f"until the semaphore of stream {_numbered(stream, program.streams)} is {place + 1}"
        for (packet, stream), place in zip(
            packets[["packet", "stream"]].tolist(), places_in_streams(packets).tolist(), strict=True
        )
    }
    tasks = [task.name for task in program.tasks]
    operations = [each.name or str(each.collective.kind) for each in program.operations]
    for packet, stream, task, operation in packets[
        ["packet", "stream", "task", "operation"]
    ].tolist():
        heading = f"\nrank {rank}, packet {packet}: stream {_numbered(stream, program.streams)}"
        if operation != NONE:
            heading += f", operation {_numbered(operation, operations)}"
        for after in waits["after"][waits["packet"] == packet].tolist():
            heading += (
                f"\n        AWAIT     packet {after}, {awaits.get(after, 'which is missing')}"
            )
        if task != NONE:
            heading += f"\n        TASK      {_numbered(task, tasks)}"
        yield packet, heading


def _of_rank(table: NDArray[np.void], rank: int) -> NDArray[np.void]:
    low, high = np.searchsorted(table["rank"], [rank, rank + 1])
    return table[low:high]


def _numbered(index: int, names: Sequence[str]) -> str:
    return f"{index} ({printable(names[index])})" if 0 <= index < len(names) else str(index)


def _tensor_names(program: Program, indices: Sequence[int]) -> str:
    tensors = program.tensors
    return " ".join(
        printable(tensors[x].name) if 0 <= x < len(tensors) else f"?{x}" for x in indices
    )


def _task(program: Program, task: Task) -> str:
    parts = [f"{task.cycles:,} cycles"]
    if task.kernel is not None:
        parts = [f"{task.steps:,} steps of {printable(task.kernel.name)}"]
    for verb, indices in (("reads", task.reads), ("writes", task.writes)):
        if indices:
            parts.append(f"{verb} {_tensor_names(program, indices)}")
    if task.function is not None:
        parts.append(f"function {printable(task.function)}")
    return f"{printable(task.name)}: {', '.join(parts)}"


def _tensor(program: Program, tensor: Tensor) -> str:
    least, most = min(tensor.lengths, default=0), max(tensor.lengths, default=0)
    length = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    parts = [f"{length} x {DType(tensor.dtype).name.lower()}", ranks_text(tensor.ranks)]
    if tensor.is_input:
        parts.append("input")
    if tensor.counts is not None:
        parts.append(f"slots filled by {_tensor_names(program, [tensor.counts])}")
    return f"{printable(tensor.name)}: {', '.join(parts)}"
