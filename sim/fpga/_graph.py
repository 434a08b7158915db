"""The part of an image that describes one rank's streams, tasks and tensors."""

from dataclasses import asdict
from typing import Any

from hccl_compiler._packets import packets_of, places_in_streams
from hccl_compiler.program import NONE, Program, Task, Tensor
from rtl.spec.wqe import ELEMENT_BYTES


def is_graph(program: Program) -> bool:
    """Whether a host must know more of the program than its operations."""
    return bool(program.tensors or program.tasks or program.packets["stream"].any())


def describe_graph(program: Program, rank: int) -> dict[str, Any]:
    held = program.packets["task"][program.packets["rank"] == rank]
    return {
        "tensors": [_tensor(tensor, rank) for tensor in program.tensors],
        "tasks": [_task(program.tasks[n], n) for n in sorted(set(held.tolist()) - {NONE})],
        "streams": _streams(program, rank),
    }


def _tensor(tensor: Tensor, rank: int) -> dict[str, Any]:
    length = tensor.lengths[tensor.ranks.index(rank)] if rank in tensor.ranks else 0
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name.lower(),
        "address": tensor.address,
        "bytes": length * ELEMENT_BYTES[tensor.dtype],
        "input": tensor.is_input,
        "counts": tensor.counts,
    }


def _task(task: Task, number: int) -> dict[str, Any]:
    return {
        "number": number,
        "name": task.name,
        "function": task.function,
        "reads": task.reads,
        "writes": task.writes,
        "cycles": None if task.kernel else task.cycles,
        "kernel": task.kernel and asdict(task.kernel) | {"steps": task.steps},
    }


def _streams(program: Program, rank: int) -> list[dict[str, Any]]:
    """Each stream's packets are as the chip counts them, so that a host can look up a fault."""
    packets = packets_of(program.packets, program.subgraphs)
    packets = packets[packets["rank"] == rank]
    places = places_in_streams(packets).tolist()
    semaphores = {
        number: {"stream": stream, "count": place + 1}
        for (_, number, stream, *_), place in zip(packets.tolist(), places, strict=True)
    }
    awaits: dict[int, list[dict[str, int]]] = {}
    for _, number, after in program.dependencies[program.dependencies["rank"] == rank].tolist():
        awaits.setdefault(number, []).append(semaphores[after])
    own = [index for index, each in enumerate(program.operations) if rank in each.collective.group]
    listed = {index: place for place, index in enumerate(own)}

    def describe(number: int | None, task: int, operation: int) -> dict[str, Any]:
        return {
            "packet": number,
            "awaits": [] if number is None else awaits.get(number, []),
            "task": None if task == NONE else task,
            "operation": listed.get(operation),
        }

    streams: dict[int, list[dict[str, Any]]] = {}
    for _, number, stream, task, operation in packets.tolist():
        streams.setdefault(stream, []).append(describe(number, task, operation))
    if streams:  # the packet that `image` adds, to start the other streams
        streams.setdefault(0, [describe(None, NONE, NONE)])
    names = dict(enumerate(program.streams))
    return [
        {"stream": stream, "name": names.get(stream), "packets": streams[stream]}
        for stream in sorted(streams)
    ]
