"""A timeline of WQEs, in the Chrome trace format that Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._files import write_whole
from hccl_compiler.program import Program
from rtl.spec.wqe import NETWORK_OPCODES, Mode, Opcode, ReduceOp

Timeline = tuple[NDArray[np.int64], NDArray[np.int64]]
"""For each of a program's WQEs, the cycles from the launch to its issue and to its completion."""


def write_trace(
    path: Path, program: Program, issued: NDArray[np.int64], completed: NDArray[np.int64]
) -> None:
    """Each rank is a process, with a track for each engine, NMC and NIC.

    A WQE is a slice from its issue to its completion, on the track of the block that executes it.
    The file is written whole or not at all.
    """
    write_whole(path, _json_parts(_events(program, issued, completed)))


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
    for number, (rank, packet, engine, _, count, first) in enumerate(program.subgraphs.tolist()):
        for index in range(first, first + count):
            wqe = program.wqes[index]
            opcode = Opcode(wqe["opcode"])
            details = {"wqe": index - first, "subgraph": number, "packet": packet, "engine": engine}
            details |= {"opcode": opcode.name, "bytes": int(wqe["length"])} | _extras(wqe)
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


def _extras(wqe: np.void) -> dict[str, int]:
    """A REDUCE's `bytes` are those of each operand, and a WRITE's leave out its flag."""
    if wqe["opcode"] == Opcode.REDUCE:
        return {"operands": 1 if wqe["op"] == ReduceOp.COPY else int(wqe["count"]) or 2}
    if not int(wqe["mode"]) & Mode.SIGNAL:
        return {}
    return (
        {"flags_awaited": int(wqe["count"])} if wqe["opcode"] == Opcode.WAIT else {"signals": True}
    )
