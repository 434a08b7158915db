"""A program's WQEs as columns, and the checks that need only one WQE at a time."""

from functools import cached_property

import numpy as np

from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import Array, Groups, Int, first, ints
from hccl_compiler.verifier._error import VerificationError
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    MAX_LENGTH,
    MOVE_ONLY_DTYPES,
    NETWORK_OPCODES,
    Compare,
    Flow,
    Opcode,
    ReduceOp,
)


class Wqes:
    """`wqes["length"]` is a column of int64. An address of 2^63 or more reads as negative."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.count = len(program.wqes)
        table = program.subgraphs
        self.subgraph: Array = np.repeat(np.arange(len(table)), ints(table["count"]))
        self._subgraph_rank = ints(table["rank"])
        self.rank: Array = self._subgraph_rank[self.subgraph]
        self.position: Array = np.arange(self.count) - ints(table["first"])[self.subgraph]
        self._opcode: Array = program.wqes["opcode"].copy()
        self._columns: dict[str, Array] = {}

    def __getitem__(self, field: str) -> Array:
        if field not in self._columns:
            self._columns[field] = self.program.wqes[field].astype(np.int64)
        return self._columns[field]

    def are(self, *opcodes: Opcode) -> Array:
        chosen = np.zeros(256, np.bool_)
        chosen[list(opcodes)] = True
        return chosen[self._opcode]

    @cached_property
    def sets_to_one(self) -> Groups:
        """The SETs that store 1, on any rank, by their target."""
        sets = np.flatnonzero(self.are(Opcode.SET) & (self["value"] == 1))
        return Groups(self["target"][sets], sets)

    def name(self, wqe: Int) -> str:
        opcode = next((f" ({op.name})" for op in Opcode if op == self._opcode[wqe]), "")
        return f"{self.subgraph_name(self.subgraph[wqe])}, WQE {self.position[wqe]}{opcode}"

    def subgraph_name(self, subgraph: Int) -> str:
        """Each rank numbers its own from zero, as in a listing."""
        rank = self._subgraph_rank[subgraph]
        return f"rank {rank}, subgraph {subgraph - self._subgraph_rank.searchsorted(rank)}"

    def error(self, wqe: Int, check: str, problem: str) -> VerificationError:
        message = f"{check}: {self.name(wqe)} {problem}"
        return VerificationError(message, int(self.rank[wqe]), int(wqe))


def element_bytes(dtypes: Array) -> Array:
    """The size of each type, or zero if it is unknown."""
    sizes = np.zeros(256, np.int64)
    sizes[list(ELEMENT_BYTES)] = list(ELEMENT_BYTES.values())
    return sizes[dtypes]


def check_wqes(wqes: Wqes) -> None:
    def refuse(mask: Array, problem: str) -> None:
        if (wqe := first(mask)) is not None:
            raise wqes.error(wqe, "bad WQE", problem)

    raw = wqes.program.wqes
    refuse(~wqes.are(*Opcode), "has an unknown opcode")
    refuse(wqes["flow"] & ~sum(flag.value for flag in Flow) != 0, "has unknown flow-control flags")
    for spare in ("spare0", "spare1", "spare2"):
        refuse(raw[spare] != 0, "has a spare field that is not zero")
    refuse(wqes["wqe_sync"] > wqes.position, "has a wqe_sync that reaches before the first WQE")

    source, operand, target, length = (wqes[f] for f in ("source", "operand", "target", "length"))
    waits, local = wqes.are(Opcode.WAIT), wqes.are(Opcode.REDUCE)
    moves_data = wqes.are(*NETWORK_OPCODES, Opcode.REDUCE)
    refuse(moves_data & (length > MAX_LENGTH), f"is longer than {MAX_LENGTH} bytes")
    refuse(wqes.are(Opcode.SET) & (target % FLAG_BYTES != 0), "has a misaligned flag address")
    refuse(waits & (source % FLAG_BYTES != 0), "has a misaligned flag address")
    refuse(waits & ~np.isin(wqes["compare"], list(Compare)), "has an unknown comparison")

    element = element_bytes(wqes["dtype"])
    refuse(local & (element == 0), "has an unknown type")
    refuse(local & ~np.isin(wqes["op"], list(ReduceOp)), "has an unknown op")
    reduces = local & (wqes["op"] != ReduceOp.COPY)
    for dtype in MOVE_ONLY_DTYPES:
        refuse(reduces & (wqes["dtype"] == dtype), f"reduces {dtype.name}")
    refuse(reduces & (length & element - 1 != 0), "has a length that is not whole elements")
    addresses = source | operand | target
    refuse(reduces & (addresses & element - 1 != 0), "has a misaligned address")
    for reads, address in ((local, source), (reduces, operand)):
        partly = (address != target) & (np.abs(address - target) < length)
        refuse(reads & partly & (address >= 0) & (target >= 0), "overlaps its own input in part")
