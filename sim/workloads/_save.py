"""Writes a workload as a table that `load_workload` reads again."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hccl_compiler._files import write_whole
from hccl_compiler._printable import printable, quoted
from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from sim.inputs.names import ROOTED
from sim.inputs.sizes import count_for_size, size_of
from sim.workloads._columns import Cells, reads_as_empty
from sim.workloads._limits import MAX_TABLE_BYTES
from sim.workloads._mesh import format_ranks
from sim.workloads._row_kinds import RECV, SEND, UNITS
from sim.workloads._workload import Communication, Compute, Node, Receive, Send, Step, Workload

_COLUMNS = (
    *("name", "collective", "size", "block_bytes", "dtype", "op", "root", "time_us", "flops"),
    *("memory_bytes", "group", "where", "to", "stream", "after", "repeat", "algorithm"),
    *("chunk_bytes", "recorded_us", "splits"),
)
_KIND_OF_UNIT = {unit: kind for kind, unit in UNITS.items()}
_FORMULA_STARTS = ("=", "+", "-", "@")
_LONGEST_CELL = 32_000  # a spreadsheet holds little more


def save_workload(workload: Workload, path: str | os.PathLike[str]) -> None:
    """Saves the workload as CSV, with its ranks listed, so that it needs no mesh.

    A name is changed only where a table could not hold it or tell it from another. Splits that are
    too long for a cell go into files beside the table.
    """
    path = Path(path)
    rows = list(_graph_rows(workload.nodes) if workload.nodes else _list_rows(workload.steps))
    if not rows:
        raise HcclError(f"{quoted(workload.name)} is empty, so there is nothing to save")
    matrices: dict[str, str] = {}
    for row in rows:
        if len(matrix := row.get("splits", "")) > _LONGEST_CELL:
            name = f"./{path.stem}.splits-{len(matrices) + 1}.txt"
            row["splits"] = matrices.setdefault(matrix, name)

    columns = [column for column in _COLUMNS if any(column in row for row in rows)]
    lines = [f"## {printable(remark)}" for remark in (*workload.notes, *workload.warnings)]
    lines += [",".join(columns)]
    lines += [",".join(_cell(row.get(column, "")) for column in columns) for row in rows]
    table = "".join(f"{line}\n" for line in lines).encode()
    if len(table) > MAX_TABLE_BYTES:
        raise HcclError(f"{path} would be larger than the limit of {MAX_TABLE_BYTES >> 20} MiB")
    for matrix, name in matrices.items():
        write_whole(path.parent / name, [matrix.replace("],", "],\n").encode(), b"\n"])
    write_whole(path, [table])


def _list_rows(steps: Sequence[Step]) -> Iterator[Cells]:
    for step in steps:
        cells = _step_cells(step) | _collective_cells(step.collective, [step.collective.group])
        yield {"name": _text(step.name), **cells}


def _graph_rows(nodes: Sequence[Node]) -> Iterator[Cells]:
    names = _names(nodes)
    for node, name in zip(nodes, names, strict=True):
        common = {"name": name, "stream": _text(node.stream)}
        if node.after:
            common["after"] = "+".join(dict.fromkeys(names[place] for place in node.after))
        yield from (common | cells for cells in _node_cells(node))


def _names(nodes: Sequence[Node]) -> list[str]:
    """A name that a row refers to must be that of one node, and must not look like a list."""
    names = [_text(node.name) for node in nodes]
    sends = {place: node.send for place, node in enumerate(nodes) if isinstance(node, Receive)}
    named = {sends.get(place, place) for node in nodes for place in node.after} | {*sends.values()}
    taken = Counter(name for place, name in enumerate(names) if place not in sends)
    for place in sorted(named):
        if taken[names[place]] > 1 or "+" in names[place]:
            name = f"{names[place].replace('+', '&')} ({place + 1})"
            while name in taken:
                name += "'"
            names[place] = name
            taken[name] = 1
    return [names[sends.get(place, place)] for place in range(len(nodes))]


def _node_cells(node: Node) -> Iterator[Cells]:
    """One row, unless the node's groups differ in what they move."""
    where = {"where": format_ranks(node.ranks)}
    if isinstance(node, Compute):
        yield where | _compute_cells(node)
    elif isinstance(node, Communication):
        alike: dict[Collective, list[tuple[int, ...]]] = {}
        for each in node.collectives:
            alike.setdefault(replace(each, group=range(each.members)), []).append(each.group)
        common = _step_cells(node.step)
        if node.recorded_us is not None:
            common["recorded_us"] = _number(node.recorded_us)
        cells = _send_cells if isinstance(node, Send) else _collective_cells
        yield from (common | cells(each, groups) for each, groups in alike.items())
    else:
        yield where | {"collective": RECV}


def _compute_cells(node: Compute) -> Cells:
    cells = {"collective": _KIND_OF_UNIT[node.unit]}
    if node.time_us is not None:
        cells["time_us"] = _number(node.time_us)
    else:
        cells |= {"flops": _number(node.flops), "memory_bytes": _number(node.memory_bytes)}
        cells["dtype"] = node.dtype.name.lower()
    return cells | ({"repeat": str(node.repeat)} if node.repeat > 1 else {})


def _step_cells(step: Step) -> Cells:
    given = {"repeat": step.repeat, "algorithm": step.algorithm, "chunk_bytes": step.chunk_bytes}
    usual = {"repeat": 1, "algorithm": "auto", "chunk_bytes": None}
    return {column: str(value) for column, value in given.items() if value != usual[column]}


def _send_cells(collective: Collective, pairs: Sequence[tuple[int, ...]]) -> Cells:
    senders, receivers = zip(*pairs, strict=True)
    return {
        "collective": SEND,
        "size": str(max(size_of(collective), collective.element_bytes)),
        "dtype": collective.dtype.name.lower(),
        "where": format_ranks(senders),
        "to": format_ranks(receivers),
    }


def _collective_cells(collective: Collective, groups: Sequence[tuple[int, ...]]) -> Cells:
    kind, listed = collective.kind, "/".join(map(format_ranks, groups))
    # A lone number would be refused, as it is more often meant as a count.
    cells = {"collective": str(kind), "group": f"[{listed}]" if listed.isdigit() else listed}
    if kind is Kind.BARRIER:
        return cells
    cells["dtype"] = collective.dtype.name.lower()
    if kind in REDUCING:
        cells["op"] = collective.op.name.lower()
    if kind in ROOTED:
        cells["root"] = str(collective.root)
    if kind is Kind.ALL_TO_ALL_V:
        if collective.splits is None:
            raise HcclError("a dynamic all_to_all_v cannot be saved without its splits")
        return cells | {"splits": json.dumps(collective.splits, separators=(",", ":"))}
    size, element_bytes = size_of(collective), collective.element_bytes
    if count_for_size(kind, collective.members, size, element_bytes) == collective.count:
        return cells | {"size": str(size)}
    return cells | {"block_bytes": str(collective.count * element_bytes)}


def _number(value: float) -> str:
    return str(int(value)) if value == int(value) else repr(float(value))


def _text(name: str) -> str:
    """A name that neither a spreadsheet nor our reader will take for something else."""
    text = " ".join(printable(name).split())
    return f"'{text}" if text.startswith(_FORMULA_STARTS) or reads_as_empty(text) else text


def _cell(text: str) -> str:
    needs_quotes = any(mark in text for mark in (",", '"', "#", "//", "```"))
    return '"{}"'.format(text.replace('"', '""')) if needs_quotes else text
