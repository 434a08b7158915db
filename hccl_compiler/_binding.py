"""Gives the plain program that a dynamic one acts as, for given splits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._names import suggestion
from hccl_compiler._printable import printable
from hccl_compiler.columns import Ints, Mask, joined
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    MAX_LENGTH,
    SIZING_FIELDS,
    SLICES,
    WQE_DTYPE,
    Mode,
    Opcode,
    ReduceOp,
    sized_part,
)

COUNT_BYTES = 4

Matrix = Sequence[Sequence[int]] | Ints
Splits = Matrix | Mapping[int, Matrix] | Mapping[str, Matrix] | Mapping[int | str, Matrix]

_UNKNOWN = -1


def bind(program: Program, splits: Splits | None) -> Program:
    """The program with each sized WQE replaced by the plain one that it acts as, or by a NOP.

    `splits` maps the index or the name of each dynamic AllToAllv to its matrix. An operation may
    be left out if its counts are the counts, or the received counts, of one that is given. A
    matrix alone is for the first dynamic operation.
    """
    return bind_with_reads(program, splits)[0]


def bind_with_reads(program: Program, splits: Splits | None) -> tuple[Program, Ints, Ints]:
    """`bind`, with the rows of the WQEs that were sized, and the address of each one's count."""
    counts = _Counts(program)
    values = counts.solve(_given(program, splits))
    operations = list(program.operations)
    for index, matrix in counts.matrices(values).items():
        collective = replace(operations[index].collective, splits=matrix)
        operations[index] = replace(operations[index], collective=collective)
    rows = sized_rows(program)
    address = program.wqes[SIZING_FIELDS["count_address"]][rows].astype(np.int64)
    wqes = program.wqes
    if len(rows):
        _check_sizing(program, rows)
        variable = counts.variables_at(_ranks(program, rows), address)
        unplaced = "reads a count that is none of a dynamic all_to_all_v's"
        _refuse(program, rows, variable == _UNKNOWN, unplaced)
        wqes = wqes.copy()
        wqes[rows] = _plain(program, rows, values[variable])
    return replace(program, wqes=wqes, operations=tuple(operations)), rows, address


def sample_splits(program: Program, seed: int = 0) -> list[dict[int, Ints]]:
    """Splits by operation: all empty, all full, and two that are ragged.

    A program with no dynamic operation has one sample, which is empty.
    """
    counts = _Counts(program)
    if not counts.cells:
        return [{}]
    random, most = np.random.default_rng(seed), counts.capacities()
    uniform = random.integers(0, most + 1)
    small = np.minimum((most + 1.0) ** random.random(len(most)), most).astype(np.int64)
    mixed = np.choose(random.integers(0, 4, len(most)), [0 * most, small, small, most])
    return [counts.matrices(values) for values in (0 * most, most, uniform, mixed)]


def dynamic_operations(program: Program) -> list[int]:
    """The indices of the operations whose splits are not known."""
    collectives = (operation.collective for operation in program.operations)
    return [
        index
        for index, collective in enumerate(collectives)
        if collective.capacity is not None and collective.splits is None
    ]


def sized_rows(program: Program) -> Ints:
    return np.flatnonzero(program.wqes["mode"] & Mode.SIZED.value)


class _Counts:
    """The words of memory that hold counts. Words that must be equal share a variable.

    A cell of an operation's splits ties a word at the sender to one at the receiver, and operations
    that use the same word are tied through it.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        indices = dynamic_operations(program)
        ends = [self._ends(index) for index in indices]
        sent, received = (joined(*(pair[side] for pair in ends)) for side in range(2))
        self._words, word = np.unique(joined(sent, received), return_inverse=True)
        self._variable = _components(len(self._words), word[: len(sent)], word[len(sent) :])
        cells = np.split(self._variable[word], np.cumsum([len(each) for each, _ in ends]))
        self.cells: dict[int, Ints] = dict(zip(indices, cells, strict=False))
        """For each dynamic operation, the variables of its splits, row after row."""
        self._variables = int(self._variable.max(initial=-1)) + 1

    def _ends(self, index: int) -> tuple[Ints, Ints]:
        operation = self._program.operations[index]
        if operation.counts is None or operation.received is None:
            raise HcclError(
                f"{_title(self._program, index)} is dynamic, so it needs the addresses of its "
                "counts and of its received counts"
            )
        group = np.array(operation.collective.group, np.int64)
        offset = COUNT_BYTES * np.arange(len(group))
        sent = self._key(group[:, None], operation.counts + offset)
        return sent.ravel(), self._key(group, operation.received + offset[:, None]).ravel()

    def _key(self, rank: Ints, address: Ints) -> Ints:
        return address * self._program.ranks + rank

    def variables_at(self, rank: Ints, address: Ints) -> Ints:
        key = self._key(rank, address)
        is_count = np.isin(key, self._words) & (key // self._program.ranks == address)
        variable = np.full(len(key), _UNKNOWN)
        variable[is_count] = self._variable[np.searchsorted(self._words, key[is_count])]
        return variable

    def capacities(self) -> Ints:
        """The most that each variable may be."""
        most = np.full(self._variables, MAX_LENGTH)
        for index, cells in self.cells.items():
            capacity = self._program.operations[index].collective.capacity or 0
            most[cells] = np.minimum(most[cells], capacity)
        return most

    def matrices(self, values: Ints) -> dict[int, Ints]:
        operations = self._program.operations
        return {
            index: values[cells].reshape(operations[index].collective.members, -1)
            for index, cells in self.cells.items()
        }

    def solve(self, given: dict[int, Ints]) -> Ints:
        """The value of every variable."""
        values, origin = np.full((2, self._variables), _UNKNOWN)
        for index, matrix in reversed(given.items()):
            values[self.cells[index]], origin[self.cells[index]] = matrix.ravel(), index
        for index, matrix in self.matrices(values).items():
            title, operation = _title(self._program, index), self._program.operations[index]
            if (matrix == _UNKNOWN).any():
                raise HcclError(f"{title} is a dynamic all_to_all_v, so it needs splits")
            stated, capacity = given.get(index, matrix), operation.collective.capacity or 0
            for sender, receiver in np.argwhere((stated != matrix) | (matrix > capacity))[:1]:
                count, tied = stated[sender, receiver], matrix[sender, receiver]
                other = origin[self.cells[index].reshape(matrix.shape)[sender, receiver]]
                other = _title(self._program, int(other))
                sends = f"in {title}, member {sender} sends {count:,} elements to member {receiver}"
                if count != tied:
                    raise HcclError(f"{sends}, but the splits of {other} make that count {tied:,}")
                raise HcclError(
                    f"{sends} by the splits of {other}, but each pair has room for {capacity:,}"
                )
        return values


def _components(nodes: int, one: Ints, other: Ints) -> Ints:
    """Numbers the connected parts of a graph, given the ends of its edges."""
    label = np.arange(nodes)
    while (label[one] != label[other]).any():
        least = np.minimum(label[one], label[other])
        np.minimum.at(label, joined(one, other), joined(least, least))
        label = label[label]
    return np.unique(label, return_inverse=True)[1]


def _given(program: Program, splits: Splits | None) -> dict[int, Ints]:
    dynamic = dynamic_operations(program)
    if splits is None:
        return {}
    if not isinstance(splits, Mapping):
        if not dynamic:
            raise HcclError("the program has no dynamic all_to_all_v, so it takes no splits")
        splits = {dynamic[0]: splits}
    names = {name: index for index in dynamic if (name := program.operations[index].name)}
    given: dict[int, Ints] = {}
    for key, matrix in cast(Mapping[Any, Any], splits).items():
        index = names.get(key, key)
        if not isinstance(index, int | np.integer) or index not in dynamic:
            hint = suggestion(key, list(names)) if isinstance(key, str) else ""
            raise HcclError(f"the program has no dynamic all_to_all_v {key!r}{hint}")
        index = int(index)
        title = _title(program, index)
        if index in given:
            raise HcclError(f"the splits of {title} are given twice")
        collective = replace(program.operations[index].collective, splits=matrix)
        rows: Any = collective.splits
        try:
            if not isinstance(rows, tuple) or set(map(type, cast(Any, rows))) - {tuple}:
                raise HcclError("the splits must be a matrix, with a row for each member")
            collective.validate()
        except HcclError as error:
            raise HcclError(f"in {title}, {error}") from None
        given[index] = np.array(collective.splits, np.int64)
    return given


def _title(program: Program, index: int) -> str:
    name = program.operations[index].name
    return f"operation {index}" + (f" ({printable(name)})" if name else "")


def _check_sizing(program: Program, rows: Ints) -> None:
    """Refuses the bad WQEs that binding would make good."""
    wqes = program.wqes[rows]
    copies = (wqes["opcode"] == Opcode.REDUCE) & (wqes["op"] == ReduceOp.COPY)
    can_be_sized = copies | np.isin(wqes["opcode"], (Opcode.WRITE, Opcode.SET))
    left_out = (
        wqes[SIZING_FIELDS["first_slice"]].astype(int) + wqes[SIZING_FIELDS["omitted_slices"]]
    )
    problems = {
        "is sized, but is no WRITE, COPY or SET": ~can_be_sized,
        "has an unknown type": ~np.isin(wqes["dtype"], list(ELEMENT_BYTES)),
        f"is longer than {MAX_LENGTH} bytes": wqes["length"] > MAX_LENGTH,
        "takes no slice of its range": left_out >= SLICES,
    }
    for problem, mask in problems.items():
        _refuse(program, rows, mask, problem)


def _plain(program: Program, rows: Ints, elements: Ints) -> NDArray[np.void]:
    wqes = program.wqes[rows]
    sizes = np.zeros(256, np.int64)
    sizes[list(ELEMENT_BYTES)] = list(ELEMENT_BYTES.values())
    offset, length, beyond = sized_part(wqes, elements, sizes[wqes["dtype"]])
    overflows = (wqes["mode"] & Mode.CAPPED.value != 0) & (beyond > 0)
    _refuse(program, rows, overflows, "is capped below its count, which would be a fault")
    is_set = wqes["opcode"] == Opcode.SET
    for field in ("source", "target"):
        wqes[field] += np.where(is_set, 0, offset).astype(np.uint64)
    for field in SIZING_FIELDS.values():
        wqes[field] = 0
    wqes["length"] = length
    wqes["mode"] &= 0xFF ^ (Mode.SIZED | Mode.CAPPED).value
    nops = np.zeros(len(rows), WQE_DTYPE)
    nops["opcode"], nops["flow"], nops["wqe_sync"] = Opcode.NOP, wqes["flow"], wqes["wqe_sync"]
    idle = (length == 0) != is_set
    wqes[idle] = nops[idle]
    return wqes


def _subgraphs(program: Program, rows: Ints) -> Ints:
    return np.searchsorted(np.cumsum(program.subgraphs["count"], dtype=np.int64), rows, "right")


def _ranks(program: Program, rows: Ints) -> Ints:
    return program.subgraphs["rank"][_subgraphs(program, rows)].astype(np.int64)


def _refuse(program: Program, rows: Ints, mask: Mask, problem: str) -> None:
    if not mask.any():
        return
    row, table = rows[mask][:1], program.subgraphs
    subgraph, rank = int(_subgraphs(program, row)[0]), int(_ranks(program, row)[0])
    raise HcclError(
        f"rank {rank}, subgraph {subgraph - np.searchsorted(table['rank'], rank)}, "
        f"WQE {int(row[0]) - int(table['first'][subgraph])} {problem}"
    )
