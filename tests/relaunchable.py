"""Hand-written programs that can be launched again and again, and ways to run them so."""

import numpy as np

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.system import SLICE
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, DType, Flow, Mode
from sim.reference.engine import ProgramFaultError, run_launches
from sim.reference.oracle import wrong_elements
from sim.reference.scoreboard import seeded_inputs

SIZE = 64


class Mesh:
    """Fully connected ranks, each with a subgraph that has raised the launch counter.

    `inbox` has two halves, and a half has a slot for each peer. So has each set of flags.
    """

    def __init__(self, ranks, system=SLICE):
        builder = self.builder = ProgramBuilder(system, ranks)
        self.ranks, self.half = ranks, SIZE * (ranks - 1)
        self.data = builder.buffer("data", SIZE).address
        out, inbox = builder.buffer("out", SIZE), builder.buffer("inbox", 2 * self.half)
        self.out, self.out_region = out.address, builder.region(out)
        self.inbox, self.inbox_region = inbox.address, builder.region(inbox)
        flags = builder.launch_flags("flags", 2 * ranks)
        self.flags, self._flag_region = flags.address, builder.region(flags)
        self.grants = self.flags + ranks * LAUNCH_FLAG_BYTES
        self.ends = {}
        for rank in range(ranks):
            for peer in range(rank):
                self.ends[rank, peer], self.ends[peer, rank] = builder.connect(rank, peer)
        self.wqes = [builder.subgraph(rank) for rank in range(ranks)]
        for wqes in self.wqes:
            wqes.signal(builder.launch_counter())

    def peers(self, rank):
        return [peer for peer in range(self.ranks) if peer != rank]

    def flag(self, flags, rank, peer):
        """The one of `flags` that the rank raises at the peer."""
        return flags + LAUNCH_FLAG_BYTES * self.peers(peer).index(rank)

    def put(self, rank, peer, *, alternate=True, **fields):
        """Writes the rank's input to its slot of the peer's inbox, and signals."""
        if alternate:
            fields |= {"mode": Mode.ALTERNATE_TARGET, "alternate": self.half}
        target = self.inbox + SIZE * self.peers(peer).index(rank)
        return self.signal(rank, peer, self.flags, target, SIZE, self.inbox_region, **fields)

    def signal(self, rank, peer, flags, target=0, length=0, region=None, **fields):
        flag = self.flag(flags, rank, peer)
        end, region = self.ends[rank, peer], region or self._flag_region
        return self.wqes[rank].write_and_signal(
            end, self.data, target, length, region, flag, self._flag_region, **fields
        )

    def claim(self, kind, dtype=DType.BF16, **words):
        group, count = tuple(range(self.ranks)), SIZE // (2 if dtype == DType.BF16 else 4)
        collective = Collective(kind=kind, group=group, count=count, dtype=dtype)
        self.builder.operation(collective, self.data, self.out, **words)
        return self.builder.build()


def all_reduce(ranks, *, alternate=True, dtype=DType.BF16, triggered=False, system=SLICE):
    """Every rank writes to every other, and adds all the inputs in one REDUCE."""
    mesh, words = Mesh(ranks, system), {}
    if triggered:
        trigger = mesh.builder.buffer("words", 8, initial=b"").address
        words = {"trigger": trigger, "signal": trigger + 4}
    for rank, wqes in enumerate(mesh.wqes):
        if triggered:
            wqes.wait(words["trigger"], 1)
        for peer in mesh.peers(rank):
            mesh.put(rank, peer, alternate=alternate)
        wqes.wait_for_signals(mesh.flags, ranks - 1)
        fields = {"mode": Mode.ALTERNATE_OPERAND, "alternate": mesh.half} if alternate else {}
        operands = {"count": ranks, "place": rank, "stride": SIZE}
        wqes.reduce(mesh.out, mesh.data, mesh.inbox, SIZE, dtype, **operands, **fields)
        if triggered:
            wqes.set(words["signal"], 1, flow=Flow.SYNC)
    return mesh.claim(Kind.ALL_REDUCE, dtype, **words)


def broadcast(ranks, *, granted=True):
    """The root writes straight to each output, once its owner has said that it may."""
    mesh = Mesh(ranks)
    root = mesh.wqes[0]
    root.copy(mesh.out, mesh.data, SIZE)
    if granted:
        root.wait_for_signals(mesh.grants, ranks - 1)
    for peer in mesh.peers(0):
        mesh.signal(0, peer, mesh.flags, mesh.out, SIZE, mesh.out_region)
        if granted:
            mesh.signal(peer, 0, mesh.grants)
        mesh.wqes[peer].wait_for_signals(mesh.flags)
    return mesh.claim(Kind.BROADCAST)


def wrong_launches(program, launches, seed):
    """How many launches on the reference engine, each with new data, give a wrong output."""
    inputs = [seeded_inputs(program, launch) for launch in range(launches)]
    results = zip(inputs, run_launches(program, inputs, seed=seed), strict=True)
    return sum(
        any(
            np.any(mask)
            for operation, given, got in zip(program.operations, *tensors, strict=True)
            for mask in wrong_elements(operation.collective, given, got)
        )
        for tensors in results
    )


def fails_with_skew(program, *, seeds=10, launches=8):
    try:
        return any(wrong_launches(program, launches, seed) for seed in range(seeds))
    except ProgramFaultError:
        return True
