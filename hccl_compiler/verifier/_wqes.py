"""A program's WQEs as columns, and the checks that need only one WQE at a time."""

from functools import cached_property, partial

import numpy as np

from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import Array, Groups, Int, expand, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._packets import Packets
from rtl.spec.wqe import (
    ALTERNATE_ALIGNMENT,
    ALTERNATES,
    ELEMENT_BYTES,
    FLAG_BYTES,
    FLAG_PAGE_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    MAX_LENGTH,
    MODES,
    MOVE_ONLY_DTYPES,
    NETWORK_OPCODES,
    SIZING_FIELDS,
    SLICES,
    Compare,
    Flow,
    Mode,
    Opcode,
    ReduceOp,
)

LAUNCH_FLAG_FIELDS = {Opcode.WRITE: "operand", Opcode.SET: "target", Opcode.WAIT: "source"}
"""Where each opcode that can signal has the address of its launch flag."""

_OVERLAP = "overlaps its own input in part"


class Wqes:
    """`wqes["length"]` is a column of int64. An address of 2^63 or more reads as negative.

    A WQE that is still sized stands for its whole range. If the program has been bound to its
    splits, `unbound` are the WQEs that it had before.
    """

    def __init__(self, program: Program, packets: Packets, unbound: Array | None = None) -> None:
        self.program, self.packets = program, packets
        self._unbound = program.wqes if unbound is None else unbound
        self.sized: Array = np.flatnonzero(self._unbound["mode"] & Mode.SIZED.value)
        """Those that read a count, whether or not they have been bound."""
        self.count_address = ints(self._unbound[SIZING_FIELDS["count_address"]][self.sized])
        self.count = len(program.wqes)
        table = program.subgraphs
        self.subgraph: Array = np.repeat(np.arange(len(table)), ints(table["count"]))
        self._subgraph_rank = ints(table["rank"])
        self.rank: Array = self._subgraph_rank[self.subgraph]
        self.position: Array = np.arange(self.count) - ints(table["first"])[self.subgraph]
        self._opcode: Array = program.wqes["opcode"].copy()
        self.mode: Array = program.wqes["mode"].copy()
        self.signals: Array = self.mode & Mode.SIGNAL.value != 0
        self._columns: dict[str, Array] = {}

    def __getitem__(self, field: str) -> Array:
        if field not in self._columns:
            self._columns[field] = self.program.wqes[field].astype(np.int64)
        return self._columns[field]

    def are(self, *opcodes: Opcode) -> Array:
        chosen = np.zeros(256, np.bool_)
        chosen[list(opcodes)] = True
        return chosen[self._opcode]

    def alternates(self, field: str, chosen: Array) -> Array:
        """Whether even launches move an address field of some WQEs."""
        return self.mode[chosen] & ALTERNATES[field].value != 0

    def few(self, field: str, chosen: Array) -> Array:
        """`self[field][chosen]`, without keeping a column that most WQEs do not use."""
        return self.program.wqes[field][chosen].astype(np.int64)

    def operands(self, reduces: Array) -> tuple[Array, Array]:
        """For some sums, minima and maxima: how many operands `operand` leads, and their stride."""
        count = self.few("count", reduces)
        return np.maximum(count - 1, 1), np.where(count > 0, self["value"][reduces], 0)

    @cached_property
    def is_sized(self) -> Array:
        return self._unbound["mode"] & Mode.SIZED.value != 0

    @cached_property
    def operation(self) -> Array:
        """The one that each is part of, or NONE."""
        return self.packets.owners()[self.packets.of_subgraph][self.subgraph]

    @cached_property
    def sets_to_one(self) -> Groups:
        """The SETs that store 1, on any rank, by their target."""
        sets = np.flatnonzero(self.are(Opcode.SET) & (self["value"] == 1) & ~self.signals)
        return Groups(self["target"][sets], sets)

    def name(self, wqe: Int) -> str:
        number, subgraph = self._unbound["opcode"][wqe], self.subgraph[wqe]
        sized = "sized " if self.is_sized[wqe] else ""
        opcode = next((f" ({sized}{op.name})" for op in Opcode if op == number), "")
        context = self.packets.context(self.packets.of_subgraph[subgraph])
        return f"{self.subgraph_name(subgraph)}, WQE {self.position[wqe]}{opcode}{context}"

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
    sizing = (raw["spare0"] != 0) | (raw["spare2"] != 0)
    refuse((raw["spare1"] != 0) | sizing & ~wqes.is_sized, "has a spare field that is not zero")
    refuse(wqes["wqe_sync"] > wqes.position, "has a wqe_sync that reaches before the first WQE")
    _check_modes(wqes)
    _check_sizing(wqes)

    source, operand, target, length = (wqes[f] for f in ("source", "operand", "target", "length"))
    waits, local = wqes.are(Opcode.WAIT) & ~wqes.signals, wqes.are(Opcode.REDUCE)
    moves_data = wqes.are(*NETWORK_OPCODES, Opcode.REDUCE) | wqes.is_sized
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
    refuse(local & _overlap_in_part(source, target, length), _OVERLAP)
    _check_operands(wqes, np.flatnonzero(reduces))


def _overlap_in_part(read: Array, target: Array, length: Array) -> Array:
    return (read != target) & (np.abs(read - target) < length) & (read >= 0) & (target >= 0)


def _refuse(wqes: Wqes, chosen: Array, mask: Array, problem: str) -> None:
    if (row := first(mask)) is not None:
        raise wqes.error(chosen[row], "bad WQE", problem)


def _check_operands(wqes: Wqes, reduces: Array) -> None:
    refuse = partial(_refuse, wqes, reduces)
    most, count = wqes.program.system.chip.nmc.operands, wqes.few("count", reduces)
    refuse((count == 1) | (count > most), f"has a count of operands that is not from 2 to {most}")
    refuse((count > 0) & (wqes.few("place", reduces) >= count), "has a place beyond its operands")
    operands, stride = wqes.operands(reduces)
    element = element_bytes(wqes["dtype"][reduces])
    refuse(stride % element != 0, "has a stride that is not whole elements")
    rows, nth = expand(np.zeros_like(operands), operands)
    each = reduces[rows]
    address = wqes["operand"][each] + nth * stride[rows]
    overlaps = _overlap_in_part(address, wqes["target"][each], wqes["length"][each])
    _refuse(wqes, each, overlaps, _OVERLAP)


def _check_sizing(wqes: Wqes) -> None:
    refuse, few = partial(_refuse, wqes, wqes.sized), partial(wqes.few, chosen=wqes.sized)
    reduces = (few("opcode") == Opcode.REDUCE) & (few("op") != ReduceOp.COPY)
    refuse(reduces, "is SIZED, but is a REDUCE that is no COPY")
    refuse(wqes.count_address % FLAG_BYTES != 0, "has a misaligned count address")
    refuse(element_bytes(few("dtype")) == 0, "has an unknown type")
    left_out = few(SIZING_FIELDS["first_slice"]) + few(SIZING_FIELDS["omitted_slices"])
    refuse(left_out >= SLICES, "takes no slice of its range")


def _check_modes(wqes: Wqes) -> None:
    chosen = np.flatnonzero(wqes.mode)
    refuse, mode = partial(_refuse, wqes, chosen), ints(wqes.mode[chosen])
    allowed = np.zeros(256, np.int64)
    allowed[list(MODES)] = list(MODES.values())
    refuse(mode & ~allowed[wqes.few("opcode", chosen)] != 0, "has a mode that its opcode cannot")
    if wqes.program.launch_counter is None:
        refuse(mode != 0, "has a mode, but the program has no launch counter")
    sizing = mode & (Mode.SIZED | Mode.CAPPED).value
    refuse(sizing == Mode.CAPPED.value, "is CAPPED, but not SIZED")
    uneven = wqes.few("alternate", chosen) % ALTERNATE_ALIGNMENT != 0
    refuse(
        uneven & (mode & sum(bit.value for bit in ALTERNATES.values()) != 0),
        f"has an alternate that is not a multiple of {ALTERNATE_ALIGNMENT}",
    )
    for opcode, field in LAUNCH_FLAG_FIELDS.items():
        chosen = np.flatnonzero(wqes.signals & wqes.are(opcode))
        misaligned = wqes[field][chosen] % LAUNCH_FLAG_BYTES != 0
        _refuse(wqes, chosen, misaligned, "has a misaligned launch flag")
    waits = np.flatnonzero(wqes.signals & wqes.are(Opcode.WAIT))
    refuse, count = partial(_refuse, wqes, waits), wqes.few("count", waits)
    refuse(
        (count < 1) | (count > MAX_AWAITED_FLAGS),
        f"has a count of launch flags that is not from 1 to {MAX_AWAITED_FLAGS}",
    )
    end = wqes["source"][waits] % FLAG_PAGE_BYTES + count * LAUNCH_FLAG_BYTES
    refuse(end > FLAG_PAGE_BYTES, "waits for launch flags in two pages")
