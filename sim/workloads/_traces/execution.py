"""Reads a PyTorch execution trace. It has the order of a rank's calls, and no times."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces import records
from sim.workloads._traces.calls import EXCHANGES, MESSAGES, SEND, Call, whole
from sim.workloads._traces.records import IDLE, OPERATOR, OURS, RECORD, Argument
from sim.workloads._traces.trace import (
    MALFORMED,
    Program,
    Task,
    Trace,
    malformed,
    span_of_step,
    step_of,
)

SCHEMAS = ("1.0.1", "1.0.2", "1.0.3", "1.0.4", "1.1.0", "1.1.1")
GROUPS = "## process_group:init ##"

_FUNCTIONAL = "_c10d_functional::"
_TENSOR_FIELDS = 6
_STORAGE, _ELEMENTS = 1, 3
_NO_TIMES = (
    "An execution trace holds no times, so the figures leave out all compute. "
    "For the whole iteration, give the Kineto trace too."
)


def trimmed_node(node: dict[str, Any]) -> dict[str, Any]:
    """Most of a trace is the operands of compute nodes, which need not stay in memory."""
    name = node.get("name")
    if not isinstance(name, str) or name.startswith((OPERATOR, RECORD, GROUPS, _FUNCTIONAL)):
        return node
    kept = {key: node[key] for key in ("id", "name", "parent", "ctrl_deps") if key in node}
    if name.startswith("aten::"):
        kept["reads"] = _storages(node)
    return kept


def read_execution_trace(name: str, document: dict[str, Any], step: int | None) -> Trace:
    if str(schema := document.get("schema")).split("-")[0] not in SCHEMAS:
        raise HcclError(
            f"{name} has the unknown schema {schema!r:.40}; the known ones are "
            + ", ".join(SCHEMAS)
        )
    trace = Trace(name=name, format="execution")
    reader = _Reader(trace)
    try:
        trace.process = document.get("pid") if isinstance(document.get("pid"), int) else None
        reader.read({whole(node["id"]): node for node in document["nodes"]}, step)
    except MALFORMED as error:
        raise malformed(f"{name}: {reader.where} does not follow schema {schema}", error) from None
    return trace


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.where = "the list of nodes"
        self._trace, self._program = trace, Program(trace)
        self._nodes: dict[int, Any] = {}
        self._ours: dict[str, Task] = {}
        self._open: set[Task] = set()
        """The calls that nothing has waited for yet."""
        self._by_storage = defaultdict[int, list[Task]](list)
        """Those that write each storage."""
        self._by_sequence = defaultdict[tuple[str, int | None], list[Task]](list)

    def read(self, nodes: dict[int, Any], step: int | None) -> None:
        self._nodes = nodes = dict(sorted(nodes.items()))
        starts: dict[int, int] = {}
        inside = defaultdict[int, list[Any]](list)
        for number, node in nodes.items():
            self.where = f"node {number}"
            if (found := step_of(node["name"])) is not None:
                starts[found] = number
            elif node["name"] == GROUPS:
                self._learn_groups(node)
            elif node["name"] == RECORD:
                inside[self._operator_of(node)].append(node)
        self._trace.steps = tuple(starts)
        first, end = span_of_step(starts, step)
        for number, node in nodes.items():
            if first <= number < end:
                self.where = f"node {number}"
                self._follow(node, inside.get(number, []))
        records.warn_of_gaps(self._trace, self._ours)
        if any("reads" in node for node in nodes.values()):
            self._trace.warnings.append(_NO_TIMES)

    def _follow(self, node: Any, inside: list[Any]) -> None:
        name = node["name"]
        if name.startswith(OURS):
            self._follow_ours(node)
        elif inside or name.startswith(OPERATOR):
            operator = self._operator(node) if name.startswith(OPERATOR) else None
            found = [self._record(each) for each in inside]
            self.where = f"node {node['id']}"
            self._wait_for_storages(_storages(node))
            for call in records.combine(operator, found, None):
                self._launch(call, node)
            for record in found:
                if record.name in IDLE:
                    record.left_out = IDLE[record.name]
                    self._trace.lost.append(record)
                if record.name == "wait":
                    self._wait(self._by_sequence.pop((record.group_name, record.sequence), []))
        elif self._open:
            self._wait_for_storages(node.get("reads", ()))

    def _follow_ours(self, node: Any) -> None:
        event, facts = node["name"].split()[0].removeprefix(OURS), records.facts_of(node["name"])
        if event == "call":
            self._ours[facts["id"]] = self._launch(records.from_facts(facts, self._trace), None)
            self._ours[facts["id"]].name = f"node {node['id']}"
        elif task := self._ours.get(facts.get("id", "")):
            if event == "wait":
                self._wait([task])
            elif event == "source" and task.call:
                task.call.peer = int(facts["peer"])

    def _launch(self, call: Call, node: Any) -> Task:
        """A collective blocks unless the trace says otherwise, as older ones cannot."""
        if node:
            call.label = call.label or f"node {node['id']}"
        blocks = call.kind not in MESSAGES and call.blocks is not False
        task = self._program.launch(call)
        if blocks or call.blocks:
            self._program.wait(task)
        else:
            self._open.add(task)
            for storage in _storages(node, only_first=True) if node and call.kind != SEND else ():
                self._by_storage[storage].append(task)
            if call.kind not in MESSAGES:
                self._by_sequence[call.group_name, call.sequence].append(task)
        # Nothing says when gloo's sends are waited for, so none may hold up its sender.
        call.is_buffered = call.kind == SEND
        return task

    def _wait(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task in self._open:
                self._open.remove(task)
                self._program.wait(task)

    def _wait_for_storages(self, storages: tuple[int, ...]) -> None:
        """What reads a call's output must have waited for it."""
        for storage in storages:
            self._wait(self._by_storage.pop(storage, []))

    def _learn_groups(self, node: Any) -> None:
        try:
            groups = json.loads(_operands(node, "input")[0][0])
        except json.JSONDecodeError:  # PyTorch cuts long strings short; the records say enough
            return
        self._trace.learn_groups(groups)

    def _operator(self, node: Any) -> Call:
        call = records.from_operator(node["name"], _arguments(node, "input"))
        caller = self._parent(node)
        if caller and caller["name"].startswith(_FUNCTIONAL):  # its last argument names the group
            name = _operands(caller, "input")[0][-1]
            if isinstance(name, str) and name in self._trace.groups:
                call.group_name, call.group = name, self._trace.groups[name]
        return call

    def _record(self, node: Any) -> Call:
        """All schemas list: tensors if any, sequence, group, rank, name, and the two splits.

        Later ones add the group's first rank and stride, its size, and a flag, or only the size.
        """
        self.where = f"node {node['id']}"
        values, types = _operands(node, "input")
        at = types.index("String") if "String" in types else 0
        if at < 3 or len(values) < at + 3:
            raise ValueError("its inputs are not those of a collective")
        sequence, group, rank, name, input_splits, output_splits, *rest = values[at - 3 :]
        facts = {each["name"]: each["value"] for each in node.get("attrs", ())}
        is_async = rest.pop() if rest and isinstance(rest[-1], bool) else None
        start, stride, size = [None, None, None, *rest[:3]][-3:]
        call = records.from_record(
            str(facts.get("collective_name", name)),
            _arguments(node, "input")[0] if at > 3 else Argument(),
            next(iter(_arguments(node, "output")), Argument()),
            int(rank),
            whole(facts.get("pg_size", size or len(input_splits)), MAX_RANKS),
        )
        # The attributes are wrong for uneven lists, and their splits are cut short.
        if call.input_count is None and "in_msg_nelems" in facts:
            call.input_count = whole(facts["in_msg_nelems"])
        if call.output_count is None and "out_msg_nelems" in facts:
            call.output_count = whole(facts["out_msg_nelems"])
        if call.kind in EXCHANGES:
            call.input_splits = tuple(map(whole, input_splits)) or call.input_splits or ()
            call.output_splits = tuple(map(whole, output_splits)) or call.output_splits or ()
        sequence = sequence[0] if isinstance(sequence, list) else sequence
        call.sequence = sequence if isinstance(sequence, int) else None
        call.label, call.blocks = self.where, None if is_async is None else not is_async

        key = str(facts.get("pg_name", group[0] if isinstance(group, list) else group or ""))
        call.group_name = key
        if not isinstance(group, list) and "pg_name" not in facts and group:
            # An address, which differs from rank to rank.
            call.group_name, call.worker = "", key
        call.group = self._trace.groups.get(key) or records.regular_group(
            facts.get("global_rank_start", start),
            facts.get("global_rank_stride", stride),
            call.group_size,
        )
        return call

    def _parent(self, node: Any) -> Any:
        return self._nodes.get(node.get("parent", node.get("ctrl_deps")))

    def _operator_of(self, record: Any) -> int:
        """The c10d operator that encloses it, or else the outermost record."""
        node, found, seen = record, record["id"], {record["id"]}
        while (node := self._parent(node)) and node["id"] not in seen:
            if node["name"].startswith(OPERATOR):
                return node["id"]
            found = node["id"] if node["name"] == RECORD else found
            seen.add(node["id"])
        return found


def _operands(node: Any, side: str) -> tuple[list[Any], list[str]]:
    operands = node[f"{side}s"]
    if isinstance(operands, dict):
        return operands["values"], operands["types"]
    return operands, node[f"{side}_types"]


def _arguments(node: Any, side: str) -> list[Argument]:
    arguments = []
    for value, spelled in zip(*_operands(node, side), strict=False):
        if dtype := re.search(r"Tensor\(([^)]*)\)", spelled):
            counts = tuple(whole(tensor[_ELEMENTS]) for tensor in _tensors(value, spelled))
            arguments.append(Argument(counts, "" if "nullptr" in dtype[1] else dtype[1]))
        else:
            arguments.append(Argument(value=None if isinstance(value, str) else value))
    return arguments


def _storages(node: Any, *, only_first: bool = False) -> tuple[int, ...]:
    try:
        operands = list(zip(*_operands(node, "input"), strict=False))[: 1 if only_first else None]
        return tuple(int(each[_STORAGE]) for pair in operands for each in _tensors(*pair))
    except MALFORMED:  # they only refine the order
        return ()


def _tensors(value: Any, spelled: str) -> Iterator[list[Any]]:
    if "Tensor" not in spelled or not isinstance(value, list):
        return
    if len(value) == _TENSOR_FIELDS and isinstance(value[0], int):
        yield value
    else:
        for item in value:
            yield from _tensors(item, spelled)
