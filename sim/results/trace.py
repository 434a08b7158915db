"""A timeline of WQEs and tasks, in the Chrome trace format that Perfetto opens."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._binding import Splits, bind
from hccl_compiler._files import write_whole
from hccl_compiler.program import NONE, Program
from rtl.spec.wqe import NETWORK_OPCODES, Mode, Opcode, ReduceOp

Timeline = tuple[NDArray[np.int64], NDArray[np.int64]]
"""For each of a program's WQEs, the cycles from the launch to its issue and to its completion."""


def write_trace(
    path: Path,
    program: Program,
    issued: NDArray[np.int64],
    completed: NDArray[np.int64],
    *,
    task_cycles: NDArray[np.int64] | None = None,
    splits: Splits | None = None,
) -> None:
    """Each rank is a process, with a track for each engine, NMC and NIC.

    A WQE is a slice from its issue to its completion, on the track of the block that executes it.
    The last two arguments are those of the `Result`. The first adds a track for the grid, and the
    second gives sized WQEs their real bytes. The file is written whole or not at all.
    """
    if splits is not None and len(splits):
        program = bind(program, splits)
    events = chain(_events(program, issued, completed), _task_events(program, task_cycles))
    write_whole(path, _json_parts(events))


def _json_parts(events: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    yield b'{"displayTimeUnit":"ns","traceEvents":['
    for count, event in enumerate(events):
        yield (b",\n" if count else b"\n") + json.dumps(event, separators=(",", ":")).encode()
    yield b"\n]}\n"


def _events(
    program: Program, issued: NDArray[np.int64], completed: NDArray[np.int64]
) -> Iterator[dict[str, Any]]:
    us_per_cycle = 1e6 / program.system.chip.clock_hz
    for rank in range(program.ranks):
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    places = _places(program)
    for number, (rank, packet, engine, _, count, first) in enumerate(program.subgraphs.tolist()):
        for index in range(first, first + count):
            wqe = program.wqes[index]
            opcode = Opcode(wqe["opcode"])
            size = "most_bytes" if int(wqe["mode"]) & Mode.SIZED else "bytes"
            details = {"wqe": index - first, "subgraph": number, "packet": packet, "engine": engine}
            details |= {"opcode": opcode.name, size: int(wqe["length"])} | _extras(wqe)
            details |= places.get((rank, packet), {})
            if opcode in NETWORK_OPCODES:
                track = f"NIC {wqe['nic']:02} {'receive' if opcode is Opcode.RECV else 'send'}"
                details["qp"] = int(wqe["qp"])
            else:
                track = f"{'NMC' if opcode is Opcode.REDUCE else 'engine'} {engine:02}"
            # Asynchronous slices may overlap, and Perfetto groups them by name.
            common = {"name": track, "cat": "wqe", "pid": rank + 1, "id2": {"local": hex(index)}}
            yield common | {
                "ph": "b",
                "ts": round(issued[index] * us_per_cycle, 4),
                "args": details,
            }
            yield common | {"ph": "e", "ts": round(completed[index] * us_per_cycle, 4)}


def _task_events(
    program: Program, task_cycles: NDArray[np.int64] | None
) -> Iterator[dict[str, Any]]:
    """The grid runs one task at a time, so these can be plain slices, which show their names."""
    us_per_cycle = 1e6 / program.system.chip.clock_hz
    rows: list[list[int]] = [] if task_cycles is None else task_cycles.tolist()
    for rank in sorted({row[0] for row in rows}):
        yield {"ph": "M", "name": "thread_name", **_grid(program, rank), "args": {"name": "grid"}}
    for rank, index, *cycles in rows:
        start, end = (round(cycle * us_per_cycle, 3) for cycle in cycles)
        span = {"ts": start, "dur": round(end - start, 3), "args": {"task": index}}
        name = program.tasks[index].name
        yield {"ph": "X", "name": name, "cat": "task", **_grid(program, rank), **span}


def _grid(program: Program, rank: int) -> dict[str, int]:
    """Perfetto wants a thread's number to be unique among all processes."""
    return {"pid": rank + 1, "tid": program.ranks + rank + 1}


def _places(program: Program) -> dict[tuple[int, int], dict[str, Any]]:
    """By rank and packet, its stream and its operation. Each goes by its name, if it has one."""
    places: dict[tuple[int, int], dict[str, Any]] = {}
    columns = program.packets[["rank", "packet", "stream", "operation"]]
    for rank, packet, stream, operation in columns.tolist():
        place = {"stream": program.streams[stream] if stream < len(program.streams) else stream}
        if operation != NONE:
            place["operation"] = program.operations[operation].name or operation
        places[rank, packet] = place
    return places


def _extras(wqe: np.void) -> dict[str, int]:
    """A REDUCE's `bytes` are those of each operand, and a WRITE's leave out its flag."""
    if wqe["opcode"] == Opcode.REDUCE:
        return {"operands": 1 if wqe["op"] == ReduceOp.COPY else int(wqe["count"]) or 2}
    if not int(wqe["mode"]) & Mode.SIGNAL:
        return {}
    return (
        {"flags_awaited": int(wqe["count"])} if wqe["opcode"] == Opcode.WAIT else {"signals": True}
    )
