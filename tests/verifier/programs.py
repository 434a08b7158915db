"""Small hand-written programs, and ways to damage any program."""

from dataclasses import replace

import numpy as np

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.system import SLICE
from hccl_compiler.verifier import VerificationError, verify
from rtl.spec.wqe import DType, Flow, Mode, Opcode, ReduceOp

HOSTILE = [-1, 0, 1, 2, 3, 255, 4097, 2**31, 2**32 - 1, 2**40, 2**63 - 4, 2**63, 2**64 - 4, 2**70]


class Pair:
    """Two connected ranks, each with a subgraph and a few buffers."""

    def __init__(self, system=SLICE):
        builder = self.builder = ProgramBuilder(system, 2)
        self.data = builder.buffer("data", 16).address
        out, flags = builder.buffer("out", 16), builder.buffer("flags", 16, initial=b"")
        self.out, self.out_region = out.address, builder.region(out)
        self.flag, self.flag_region = flags.address, builder.region(flags)
        self.scratch = builder.buffer("scratch", 32).address
        counting = np.arange(4, dtype="<u4").tobytes()
        self._constants = builder.buffer("constants", 16, initial=counting).address
        self.near, self.far = builder.connect(0, 1)
        self.first, self.second = builder.subgraph(0), builder.subgraph(1)
        self.sides = (self.first, self.near), (self.second, self.far)

    def raise_flag(self, wqes, end, value, **fields):
        wqes.write(end, self._constants + 4 * value, self.flag, 4, self.flag_region, **fields)

    def claim(self, kind, count=4, *, group=(0, 1), dtype=DType.FP32, **words):
        collective = Collective(kind=kind, group=group, count=count, dtype=dtype)
        self.builder.operation(collective, self.data, self.out, **words)

    def exchange(self):
        """Each rank gets the other's data in its scratch buffer."""
        for wqes, end in self.sides:
            wqes.send(end, self.data, 16)
            wqes.recv(end, self.scratch, 16, flow=Flow.FENCE)

    def verdict(self, **options):
        return verdict(self.builder.build(), **options)


def verdict(program, **options):
    """The verifier's complaint, or "right"."""
    try:
        verify(program, **options)
    except VerificationError as error:
        return str(error)
    return "right"


def one_shot(ranks, *, rotate=False, dtype=DType.FP32):
    """An AllReduce in which each rank adds up all inputs, in rank order or from its own on."""
    builder, size = ProgramBuilder(SLICE, ranks), 16
    data, out = builder.buffer("data", size).address, builder.buffer("out", size).address
    inbox = builder.buffer("inbox", size * ranks).address
    ends = {}
    for rank in range(ranks):
        for peer in range(rank):
            ends[rank, peer], ends[peer, rank] = builder.connect(rank, peer)
    for rank in range(ranks):
        wqes = builder.subgraph(rank)
        for peer in sorted(set(range(ranks)) - {rank}):
            wqes.recv(ends[rank, peer], inbox + size * peer, size)
            wqes.send(ends[rank, peer], data, size)
        parts = [data if peer == rank else inbox + size * peer for peer in range(ranks)]
        parts = parts[rank:] + parts[:rank] if rotate else parts
        last = wqes.reduce(out, parts[0], parts[1], size, dtype, flow=Flow.RX_SYNC)
        for part in parts[2:]:
            last = wqes.reduce(out, out, part, size, dtype, after=last)
    group = tuple(range(ranks))
    builder.operation(
        Collective(kind=Kind.ALL_REDUCE, group=group, count=4, dtype=dtype), data, out
    )
    return builder.build()


def edited(program, table, row, **fields):
    rows = getattr(program, table).copy()
    for name, value in fields.items():
        rows[name][row] = value
    return replace(program, **{table: rows})


def with_item(program, table, number, **fields):
    """As `edited`, for the tables that are tuples."""
    items = list(getattr(program, table))
    items[number] = replace(items[number], **fields)
    return replace(program, **{table: tuple(items)})


def without(program, wqes):
    return edited(program, "wqes", wqes, opcode=Opcode.NOP, mode=0)


def with_fields_changed(program):
    """Each way to drop a mode or a WQE that has one, or to miscount flags or operands."""
    for index, wqe in enumerate(program.wqes):
        mode, count, place, stride = (int(wqe[x]) for x in ("mode", "count", "place", "value"))
        changes = [{"mode": mode & ~bit.value} for bit in Mode if mode & bit]
        if mode:
            yield without(program, index)
        if mode & ~Mode.SIGNAL.value:
            changes.append({"alternate": wqe["alternate"] + 64})
        if count:
            changes += [{"count": count - 1}, {"count": count + 1}]
        if count and wqe["opcode"] == Opcode.REDUCE and wqe["op"] != ReduceOp.COPY:
            changes += [{"place": (place + 1) % count}, {"value": 0}, {"value": stride + 4}]
        yield from (edited(program, "wqes", index, **change) for change in changes)
