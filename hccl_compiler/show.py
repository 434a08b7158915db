"""A program as people read it."""

import bisect
import enum
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hccl_compiler import _show_graph
from hccl_compiler._binding import Splits, bind
from hccl_compiler._kinds import ROOTED
from hccl_compiler._printable import printable
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Buffer, Operation, Program
from rtl.spec.wqe import (
    ALTERNATES,
    FLAG_BYTES,
    GRANULE_BYTES,
    SENDING_OPCODES,
    SIZING_FIELDS,
    SLICES,
    Compare,
    DType,
    Flow,
    Mode,
    Opcode,
    ReduceOp,
    sized_part,
)

_SIGNS: dict[int, str] = {Compare.EQ: "==", Compare.NE: "!=", Compare.GE: ">=", Compare.LT: "<"}
_MOST_BUFFERS = 12


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Payload bytes that all ranks send, flags included: a signal is a word of 4 bytes."""

    scale_up: int
    scale_out: int
    cross_rack: int
    """The part of `scale_out` that leaves its rack."""
    by_nic: tuple[int, ...]
    dynamic: int = field(default=0, repr=False)
    """What sized WRITEs add if their counts fill them. None of it is in the other figures."""


def traffic(program: Program, splits: Splits | None = None) -> Traffic:
    """Without `splits`, which are as `bind` takes them, only what is sent whatever the counts."""
    if splits is not None:
        program = bind(program, splits)
    network, wqes, ends = program.system.network, program.wqes, program.connections
    is_sent, is_sized = (
        np.isin(wqes["opcode"], SENDING_OPCODES),
        wqes["mode"] & Mode.SIZED.value != 0,
    )
    sends, sized = np.flatnonzero(is_sent & ~is_sized), wqes[is_sent & is_sized]
    _, most, _ = sized_part(sized, 1 << 32, 1)
    most += FLAG_BYTES * ((sized["mode"] & Mode.SIGNAL.value != 0) & (most > 0))
    rank = np.repeat(program.subgraphs["rank"], program.subgraphs["count"])[sends]
    nic, length = wqes["nic"][sends], wqes["length"][sends].astype(np.int64)
    length += FLAG_BYTES * (wqes["mode"][sends] & Mode.SIGNAL.value != 0)
    by_nic = tuple(int(length[nic == each].sum()) for each in range(program.system.cabled_nics))
    rack_size = np.uint64(network.rack_size)
    far = ends[ends["rank"] // rack_size != ends["peer"] // rack_size]
    used = (rank.astype(np.int64) << 32) + (nic.astype(np.int64) << 16) + wqes["qp"][sends]
    bridges = (far["rank"].astype(np.int64) << 32) + (far["nic"].astype(np.int64) << 16) + far["qp"]
    scale_out = sum(by_nic[network.scale_up_nics : network.nics])
    return Traffic(
        scale_up=sum(by_nic) - scale_out,
        scale_out=scale_out,
        cross_rack=int(length[np.isin(used, bridges)].sum()),
        by_nic=by_nic,
        dynamic=int(most.sum()),
    )


def listing(program: Program, *, ranks: Iterable[int] = (0,), limit: int | None = 40) -> str:
    """A summary, and then the WQEs of `ranks`: at most `limit` for each subgraph."""
    return "\n".join(_listing_lines(program, ranks=ranks, limit=limit))


def _listing_lines(
    program: Program, *, ranks: Iterable[int] = (0,), limit: int | None = 40
) -> Iterator[str]:
    """The listing a line at a time, for one that is too long to hold."""
    ranks = [_checked(program, rank) for rank in ranks]
    yield from _summary(program)
    buffers = sorted(program.buffers, key=lambda buffer: buffer.address)
    ends = program.connections[np.argsort(program.connections["rank"], kind="stable")]
    every_rank = np.arange(program.ranks + 1)
    first_end = np.searchsorted(ends["rank"], every_rank)
    first_subgraph = np.searchsorted(program.subgraphs["rank"], every_rank)
    for rank in ranks:
        its_ends = ends[first_end[rank] : first_end[rank + 1]]
        subgraphs = program.subgraphs[first_subgraph[rank] : first_subgraph[rank + 1]]
        yield from _RankListing(program, rank, buffers, its_ends).lines(subgraphs, limit)


def _checked(program: Program, rank: int) -> int:
    if not 0 <= rank < program.ranks:
        raise HcclError(f"the program has ranks 0 to {program.ranks - 1}, and no rank {rank}")
    return rank


def _summary(program: Program) -> Iterator[str]:
    sent = traffic(program)
    yield (
        f"system {printable(program.system.name)}, ranks {program.ranks:,}, "
        f"WQEs {len(program.wqes):,}, subgraphs {len(program.subgraphs):,}, "
        f"QP pairs {len(program.connections) // 2:,}"
    )
    for operation in program.operations:
        yield f"  {_describe(operation)}"
    yield from _show_graph.summary(program)
    yield "\nbytes sent, over all ranks" + (", whatever the counts" if sent.dynamic else "")
    yield f"  scale-up   {sent.scale_up:>20,}"
    yield f"  scale-out  {sent.scale_out:>20,}"
    yield f"  cross-rack {sent.cross_rack:>20,}  (part of scale-out)"
    if sent.dynamic:
        yield f"  the counts add from 0 to {sent.dynamic:,}"
    yield "\nbuffers"
    for buffer in program.buffers[:_MOST_BUFFERS]:
        yield f"  {printable(buffer.name):<14} {buffer.address:#014x} {buffer.bytes:>18,} B"
    if rest := program.buffers[_MOST_BUFFERS:]:
        yield f"  {f'{len(rest)} more':<29} {sum(buffer.bytes for buffer in rest):>18,} B"


def _describe(operation: Operation) -> str:
    collective = operation.collective
    dtype = _name(DType, collective.dtype)
    parts = [
        f"{collective.kind} by {printable(operation.algorithm)}",
        _show_graph.ranks_text(collective.group),
    ]
    if operation.name:
        parts[0] = f"{printable(operation.name)}: {parts[0]}"
    if collective.capacity is not None:
        parts.append(f"room for {collective.capacity:,} x {dtype} a pair")
    if collective.splits is not None:
        parts.append(f"{sum(map(sum, collective.splits)):,} x {dtype} in all")
    elif collective.kind != Kind.BARRIER and collective.capacity is None:
        parts.append(f"{collective.count:,} x {dtype}")
    options = {
        _name(ReduceOp, collective.op): collective.kind in REDUCING,
        f"root {collective.root}": collective.kind in ROOTED,
        "in place": collective.in_place,
        "triggered": operation.trigger is not None,
    }
    return ", ".join(parts + [text for text, applies in options.items() if applies])


def _name(choices: type[enum.IntEnum], value: int) -> str:
    return choices(value).name.lower() if value in list(choices) else f"?{value}"


class _RankListing:
    def __init__(
        self, program: Program, rank: int, buffers: list[Buffer], ends: NDArray[np.void]
    ) -> None:
        """`buffers` are in order of address, and `ends` are the rank's connections."""
        self._program, self._rank, self._buffers = program, rank, buffers
        self._peers = {(nic, qp): peer for nic, qp, peer in ends[["nic", "qp", "peer"]].tolist()}

    def lines(self, subgraphs: NDArray[np.void], limit: int | None) -> Iterator[str]:
        headings = deque(_show_graph.packet_headings(self._program, self._rank))
        if not len(subgraphs) and not headings:
            yield f"\nrank {self._rank} has nothing to do"
        for number, subgraph in enumerate(subgraphs):
            while headings and headings[0][0] <= subgraph["packet"]:
                yield headings.popleft()[1]
            first, count = int(subgraph["first"]), int(subgraph["count"])
            yield (
                f"\nrank {self._rank}, packet {subgraph['packet']}, subgraph {number}: "
                f"engine {subgraph['engine']}, window {subgraph['window']}, WQEs {count:,}"
            )
            wqes = self._program.wqes[first : first + count][:limit]
            for index, row in enumerate(wqes):
                wqe: dict[str, int] = dict(zip(wqes.dtype.names or (), row.item(), strict=True))
                opcode = _name(Opcode, wqe["opcode"]).upper()
                effect = self._effect(wqe) + self._sizing(wqe)
                yield f"{index:>6}  {opcode:<9} {effect}{_flow(wqe, index)}"
            if len(wqes) < count:
                yield f"        ... and {count - len(wqes):,} more"
        yield from (heading for _, heading in headings)

    def _sizing(self, wqe: dict[str, int]) -> str:
        """Which bytes of those that its count fills are a sized WQE's part."""
        if not wqe["mode"] & Mode.SIZED:
            return ""
        address, skipped, first, omitted = (
            wqe[SIZING_FIELDS[name]]
            for name in ("count_address", "skipped_granules", "first_slice", "omitted_slices")
        )
        start = skipped * GRANULE_BYTES
        notes = [f"{self._place(address)} x {_name(DType, wqe['dtype'])}"]
        notes.append(f"bytes {start:,} to {start + wqe['length']:,}")
        if first or omitted:
            notes.append(f"slices {first} to {SLICES - omitted - 1}")
        if wqe["mode"] & Mode.CAPPED:
            notes.append("capped")
        return f"{' if empty' if wqe['opcode'] == Opcode.SET else ''} ({', '.join(notes)})"

    def _effect(self, wqe: dict[str, int]) -> str:
        source, operand, target = (self._field(wqe, x) for x in ("source", "operand", "target"))
        signals, count = wqe["mode"] & Mode.SIGNAL, wqe["count"]
        size, peer = f"{wqe['length']:,} B", f"rank {self._peers.get((wqe['nic'], wqe['qp']), '?')}"
        is_sized = wqe["mode"] & Mode.SIZED
        size = "sized" if is_sized else size
        link = f"{size}, NIC {wqe['nic']} QP {wqe['qp']}"
        match wqe["opcode"]:
            case Opcode.SEND:
                return f"{source} -> {peer}, {link}"
            case Opcode.RECV:
                return f"{target} <- {peer}, {link}"
            case Opcode.WRITE if signals and not wqe["length"] and not is_sized:
                return f"signal {peer} {operand}, NIC {wqe['nic']} QP {wqe['qp']}"
            case Opcode.WRITE if signals:
                return f"{source} -> {peer} {target}, {link}, signal {operand}"
            case Opcode.WRITE:
                return f"{source} -> {peer} {target}, {link}"
            case Opcode.WRITE_IMM:
                return f"{source} -> {peer} {target}, {link}, immediate {wqe['value']}"
            case Opcode.REDUCE if wqe["op"] == ReduceOp.COPY:
                return f"{target} = {source}, {size}"
            case Opcode.REDUCE:
                op, dtype = _name(ReduceOp, wqe["op"]), _name(DType, wqe["dtype"])
                operands = f"{source}, {operand}"
                if count > 2:
                    others = f"{count - 1} from {operand} every {wqe['value']:,} B"
                    operands = f"{others}, with {source} in place {wqe['place']}"
                return f"{target} = {op}({operands}), {size} of {dtype}"
            case Opcode.SET if signals:
                return f"signal {target}"
            case Opcode.WAIT if signals:
                return f"signal at {source}" if count == 1 else f"{count} signals from {source} on"
            case Opcode.SET:
                return f"{target} = {wqe['value']}"
            case Opcode.WAIT:
                return f"{source} {_SIGNS.get(wqe['compare'], '?')} {wqe['value']}"
            case _:
                return "-"

    def _field(self, wqe: dict[str, int], key: str) -> str:
        """An address that alternates is followed by its offset in even launches."""
        place = self._place(wqe[key])
        if not wqe["mode"] & ALTERNATES[key]:
            return place
        name, plus, _ = place.rpartition("+")
        even = self._place(wqe[key] + wqe["alternate"])
        return f"{place}|{even.removeprefix(name + plus)}"

    def _place(self, address: int) -> str:
        after = bisect.bisect_right(self._buffers, address, key=lambda buffer: buffer.address)
        for buffer in self._buffers[max(after - 1, 0) : after]:
            if address <= buffer.address + buffer.bytes:
                return f"{printable(buffer.name)}+{address - buffer.address}"
        return f"{address:#x}"


def _flow(wqe: dict[str, int], index: int) -> str:
    notes = [str(flag.name).lower() for flag in Flow if wqe["flow"] & flag]
    if wqe["wqe_sync"]:
        notes.insert(0, f"after {index - wqe['wqe_sync']}")
    return f"  [{', '.join(notes)}]" if notes else ""
