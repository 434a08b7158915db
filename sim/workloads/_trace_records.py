"""Reads the communication records of one rank's PyTorch execution trace."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hccl_compiler._decoding import decode
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS

SCHEMAS = ("1.0.1", "1.1.0", "1.1.1")
"""1.1.1 adds the strides of tensors, which do not matter here."""

_RECORD = "record_param_comms"
_GROUPS = "## process_group:init ##"
_OPERATOR_PREFIX = "c10d::"
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_TENSOR_FIELDS = 6
_TENSOR_ELEMENTS, _TENSOR_ELEMENT_BYTES = 3, 4


@dataclass(frozen=True, kw_only=True)
class Record:
    node: int
    name: str
    """As PyTorch spells it."""
    group_name: str
    """The same on every rank."""
    group_size: int | None
    group_ranks: tuple[int, ...] | None
    sequence: str
    rank: int
    """Within the group. For a rooted collective it may be the root's, and for a send the peer's."""
    dtype: str
    element_bytes: int
    input_count: int
    output_count: int
    input_splits: tuple[int, ...]
    output_splits: tuple[int, ...]
    in_barrier: bool
    """NCCL performs a barrier as an AllReduce, which is recorded too."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    name: str
    records: tuple[Record, ...]
    unrecorded: Counter[str]
    """The c10d operators that have no record."""


def read_trace(name: str, text: bytes) -> Trace | None:
    """None for JSON that is no execution trace."""
    try:
        document = json.loads(decode(text, "it"), object_hook=_trimmed)
    except (ValueError, RecursionError) as error:
        raise HcclError(f"{name} is not valid JSON, and may be cut short: {error}") from None
    if not isinstance(document, dict) or not document.keys() & {"schema", "nodes"}:
        return None
    if str(schema := document.get("schema")).split("-")[0] not in SCHEMAS:
        raise HcclError(
            f"{name} has the unknown schema {schema!r:.40}; the known ones are "
            + ", ".join(SCHEMAS)
        )
    where = "the list of nodes"
    try:
        nodes = {node["id"]: node for node in document["nodes"]}
        reader, records = _Reader(nodes), list[Record]()
        for number, node in sorted(nodes.items()):
            where = f"node {number}"
            if node["name"] == _GROUPS:
                reader.learn_groups(node)
            elif node["name"] == _RECORD:
                records.append(reader.record(node))
        return Trace(name=name, records=tuple(records), unrecorded=reader.unrecorded())
    except _MALFORMED as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise HcclError(f"{name}: {where} does not follow schema {schema}: {detail}") from None


def _trimmed(item: dict[str, Any]) -> dict[str, Any]:
    """Most of a trace is the operands of compute nodes, which need not stay in memory."""
    if "inputs" not in item or item.get("name") in (_RECORD, _GROUPS):
        return item
    return {key: item[key] for key in ("id", "name", "parent", "ctrl_deps") if key in item}


class _Reader:
    def __init__(self, nodes: dict[int, Any]) -> None:
        self._nodes = nodes
        self._ranks: dict[str, tuple[int, ...]] = {}
        self._addresses: dict[object, str] = {}
        self._recorded: set[int] = set()
        self._barriers: set[int] = set()

    def learn_groups(self, node: Any) -> None:
        try:
            groups = json.loads(_operands(node, "input")[0][0])
        except json.JSONDecodeError:  # PyTorch cuts long strings short; the records say enough
            return
        for group in groups:
            ranks = [int(rank) for rank in group.get("ranks", ())]
            ranks = ranks or range(_whole(group.get("group_size", 0), MAX_RANKS))
            for key in ("pg_name", "pg_id", "backend_id"):
                if key in group and ranks:
                    self._ranks[str(group[key])] = tuple(ranks)

    def record(self, node: Any) -> Record:
        """All schemas list: tensors if any, sequence, group, rank, name, and the two splits."""
        values, types = _operands(node, "input")
        at = types.index("String") if "String" in types else 0
        if at < 3 or len(values) < at + 3:
            raise ValueError("its inputs are not those of a collective")
        sequence, group, rank, name, input_splits, output_splits = values[at - 3 : at + 3]
        attributes = {each["name"]: each["value"] for each in node.get("attrs", ())}
        inputs = list(_tensors(values[: at - 3]))
        output_values, output_types = _operands(node, "output")
        outputs = list(_tensors(output_values))
        dtype = re.search(r"Tensor\(([^)]*)\)", " ".join([*types, *output_types]))

        key = str(group[0] if isinstance(group, list) else group)
        if not isinstance(group, list) and "pg_name" not in attributes and group:
            # An address, which differs from rank to rank. The order of first use does not.
            group_name = self._addresses.setdefault(group, str(len(self._addresses)))
        else:
            group_name = key = str(attributes.get("pg_name", key))
        size, ranks = self._members(key, attributes)

        operator = self._operator_of(node)
        in_barrier = operator in self._barriers
        if operator is not None:
            self._recorded.add(operator)
            if name == "barrier":
                self._barriers.add(operator)
        return Record(
            node=node["id"],
            name=str(attributes.get("collective_name", name)),
            group_name=group_name,
            group_size=size or len(input_splits) or None,
            group_ranks=ranks,
            sequence=str(sequence),
            rank=int(rank),
            dtype=dtype[1] if dtype else "",
            element_bytes=next((width for _, width in inputs + outputs), 1),
            input_count=_whole(attributes.get("in_msg_nelems", sum(n for n, _ in inputs))),
            output_count=_whole(attributes.get("out_msg_nelems", sum(n for n, _ in outputs))),
            # The attributes hold these too, but as text that is cut short for a large group.
            input_splits=tuple(map(_whole, input_splits)),
            output_splits=tuple(map(_whole, output_splits)),
            in_barrier=in_barrier,
        )

    def unrecorded(self) -> Counter[str]:
        return Counter(
            node["name"]
            for number, node in self._nodes.items()
            if node["name"].startswith(_OPERATOR_PREFIX)
            and self._operator_of(node) is None
            and number not in self._recorded
        )

    def _members(self, key: str, attributes: dict[str, Any]) -> tuple[int, tuple[int, ...] | None]:
        if ranks := self._ranks.get(key):
            return len(ranks), ranks
        size = _whole(attributes.get("pg_size", 0), MAX_RANKS)
        start, stride = (attributes.get(f"global_rank_{part}", -1) for part in ("start", "stride"))
        if size and 0 <= start < MAX_RANKS and 0 < stride < MAX_RANKS:
            return size, tuple(range(start, start + size * stride, stride))
        return size, None

    def _operator_of(self, node: Any) -> int | None:
        """The outermost c10d operator that encloses `node`."""
        found, seen = None, {node["id"]}
        while (parent := node.get("parent", node.get("ctrl_deps"))) in self._nodes:
            if parent in seen:
                break
            seen.add(parent)
            node = self._nodes[parent]
            found = parent if node["name"].startswith(_OPERATOR_PREFIX) else found
        return found


def _operands(node: Any, side: str) -> tuple[list[Any], list[str]]:
    operands = node[f"{side}s"]
    if isinstance(operands, dict):
        return operands["values"], operands["types"]
    return operands, node[f"{side}_types"]


def _tensors(value: Any) -> Iterator[tuple[int, int]]:
    """The elements and the bytes an element of each tensor in nested lists."""
    if not isinstance(value, list):
        return
    if len(value) == _TENSOR_FIELDS and isinstance(value[0], int):
        yield _whole(value[_TENSOR_ELEMENTS]), _whole(value[_TENSOR_ELEMENT_BYTES], 16)
    else:
        for item in value:
            yield from _tensors(item)


def _whole(value: object, most: int = 1 << 44) -> int:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise ValueError(f"{value!r:.40} is not a count from 0 to {most:,}")
    return value
