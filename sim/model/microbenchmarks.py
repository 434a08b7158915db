"""Small hand-written programs, each of which repeats one thing that has a cost.

All are for two ranks, with the same connections, so that one cluster runs them without delay.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hccl_compiler._binding import Splits
from hccl_compiler.allocator import Tier
from hccl_compiler.builder import ProgramBuilder, QueuePair, SubgraphBuilder
from hccl_compiler.collective import Collective
from hccl_compiler.grid import vector_add
from hccl_compiler.program import NONE, Program
from hccl_compiler.system import System
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES, SLICES, DType, Flow, Opcode

_ROUNDS = 8
_PAGE = 4096
_COUNT = 2 * _PAGE
_SPLITS = ((0, _COUNT), (0, 0))


class _Bench:
    def __init__(self, system: System) -> None:
        self.builder = builder = ProgramBuilder(system, 2)
        data = builder.buffer("data", 16 * _PAGE)
        flags = builder.buffer("flags", _PAGE, memory="sram", initial=bytes([1]))
        self.data, self.one = data.address, flags.address
        self.data_region, self.flag_region = builder.region(data), builder.region(flags)
        self.connections = [builder.connect(0, 1) for _ in range(4)]
        self.most_operands = system.chip.nmc.operands
        self.streams = system.chip.streams
        self.counter: int | None = None
        self.ends = self.connections[0]
        self.subgraph = partial(builder.subgraph, window=min(256, system.chip.engine_credits))

    def launch_flag(self, number: int) -> int:
        return self.one + _PAGE // 4 + number * LAUNCH_FLAG_BYTES

    def counted_subgraph(self, rank: int) -> SubgraphBuilder:
        """For a rank's only subgraph, in a program that has a launch counter."""
        wqes = self.subgraph(rank)
        self.counter = self.counter or self.builder.launch_counter()
        wqes.signal(self.counter)
        return wqes

    def write_and_signal(
        self, wqes: SubgraphBuilder, end: QueuePair, size: int, flag: int, flow: int = 0
    ) -> None:
        data = (self.data, self.data + 8 * _PAGE, size, self.data_region)
        wqes.write_and_signal(end, *data, self.launch_flag(flag), self.flag_region, flow=flow)


def _nops(bench: _Bench, count: int, flow: int = 0, subgraphs: int = 1, packets: int = 1) -> None:
    for packet in range(packets):
        for _ in range(subgraphs):
            wqes = bench.subgraph(0, packet=packet, window=min(count, 256))
            for _ in range(count):
                wqes.nop(flow=flow)


def _sets(bench: _Bench) -> None:
    wqes = bench.subgraph(0)
    for _ in range(2 * _ROUNDS):
        wqes.set(bench.one, 1, flow=Flow.FENCE)


def _waits(bench: _Bench) -> None:
    wqes = bench.subgraph(0)
    for _ in range(2 * _ROUNDS):
        wqes.wait(bench.one, 1)


def _reductions(bench: _Bench, size: int) -> None:
    wqes = bench.subgraph(0)
    for _ in range(_ROUNDS):
        wqes.reduce(bench.data, bench.data, bench.data + 2 * _PAGE, size, flow=Flow.FENCE)


def _writes(bench: _Bench, count: int, size: int, flow: int = 0) -> None:
    wqes = bench.subgraph(0)
    for _ in range(count):
        wqes.write(bench.ends[0], bench.data, bench.data, size, bench.data_region, flow=flow)


def _streams(bench: _Bench, pages: int, ranks: int = 1) -> None:
    """Several QPs take turns on the wire."""
    for rank in range(ranks):
        wqes = bench.subgraph(rank)
        for ends in bench.connections * 3:
            for size in (pages * _PAGE, 4):
                wqes.write(ends[rank], bench.data, bench.data + 8 * _PAGE, size, bench.data_region)


def _flag_rally(bench: _Bench, padding: int) -> None:
    """Two ranks raise flags in turn. Each posts `padding` WRITEs elsewhere before it answers."""
    for rank, end in enumerate(bench.ends):
        wqes = bench.subgraph(rank)
        for turn in range(1, _ROUNDS // 2 + 1):
            flag = bench.one + turn * FLAG_BYTES
            if rank == 1:
                wqes.wait(flag, 1)
            for _ in range(padding):
                wqes.write(end, bench.one, bench.one + _PAGE // 2, FLAG_BYTES, bench.flag_region)
            wqes.write(end, bench.one, flag, FLAG_BYTES, bench.flag_region)
            if rank == 0:
                wqes.wait(flag, 1)


def _send_rally(bench: _Bench) -> None:
    for rank, end in enumerate(bench.ends):
        wqes = bench.subgraph(rank)
        received = [wqes.recv(end, bench.data + _PAGE, 64) for _ in range(_ROUNDS // 2)]
        for after in received if rank else [None, *received[:-1]]:
            wqes.add(Opcode.SEND, after=after, qp=end.qp, source=bench.data, length=64)


def _counted_launch(bench: _Bench, memory: Tier) -> None:
    """Only a counter in distant memory is read later than the first WQEs."""
    bench.counter = bench.builder.launch_flags("counter", 1, memory=memory).address
    for rank in range(2):
        bench.counted_subgraph(rank)


def _waits_for_signals(bench: _Bench, flags: int) -> None:
    wqes, _ = map(bench.counted_subgraph, range(2))
    for flag in range(flags):
        wqes.signal(bench.launch_flag(flag))
    wqes.nop(flow=Flow.SYNC)
    for _ in range(2 * _ROUNDS):
        wqes.wait_for_signals(bench.launch_flag(0), flags)


def _signalling_writes(bench: _Bench, count: int, size: int, flow: int = 0) -> None:
    wqes, _ = map(bench.counted_subgraph, range(2))
    for flag in range(count):
        end, _ = bench.connections[flag % len(bench.connections)]
        bench.write_and_signal(wqes, end, size, flag, flow)


def _signal_rally(bench: _Bench, flags: int, size: int) -> None:
    """Two ranks take turns to raise `flags` launch flags, for all of which the other waits."""
    for rank in range(2):
        wqes = bench.counted_subgraph(rank)
        for first in range(0, _ROUNDS // 2 * flags, flags):
            if rank == 1:
                wqes.wait_for_signals(bench.launch_flag(first), flags)
            for flag in range(first, first + flags):
                ends = bench.connections[flag % len(bench.connections)]
                bench.write_and_signal(wqes, ends[rank], size, flag)
            if rank == 0:
                wqes.wait_for_signals(bench.launch_flag(first), flags)


def _long_reductions(bench: _Bench, count: int, size: int, dtype: DType, flow: int = 0) -> None:
    wqes, count = bench.subgraph(0), min(count, bench.most_operands)
    for _ in range(_ROUNDS):
        addresses = (bench.data, bench.data, bench.data + 2 * _PAGE)
        wqes.reduce(*addresses, size, dtype, count=count, stride=size, flow=flow)


def _side_streams(bench: _Bench) -> None:
    """Rank 0 runs a task in each stream but the first, and rank 1 in its last stream alone."""
    task = bench.builder.task("task", cycles=1)
    for stream in range(1, bench.streams):
        bench.builder.packet(0, stream, stream=stream, task=task)
    bench.builder.packet(1, 0, stream=bench.streams - 1, task=task)


def _rival_streams(bench: _Bench) -> None:
    """All offer their subgraphs to one engine at once."""
    for stream in range(bench.streams):
        bench.builder.packet(0, stream, stream=stream)
        for _ in range(4):
            wqes = bench.subgraph(0, packet=stream, window=2)
            wqes.nop(after=wqes.nop())


def _relay(bench: _Bench, streams: int, has_tasks: bool, has_nops: bool) -> None:
    """Each packet follows the one before, in the next stream. It has a NOP or a task, by turns."""
    streams, task = min(streams, bench.streams), bench.builder.task("task", cycles=50)
    for packet in range(2 * _ROUNDS):
        is_task = has_tasks and not (has_nops and packet % 2)
        after = [packet - 1] if packet and streams > 1 else []
        place = {"stream": packet % streams, "task": task if is_task else NONE}
        bench.builder.packet(0, packet, after=after, **place)
        if not is_task:
            bench.subgraph(0, packet=packet, window=1).nop()


def _kernel(bench: _Bench) -> None:
    task = bench.builder.task("task", kernel=vector_add(_PAGE), steps=_ROUNDS)
    bench.builder.packet(0, 0, task=task)


def _sized_writes(bench: _Bench, count: int, peer: int, slices: int = SLICES) -> None:
    """Each WRITE reads rank 0's count for `peer`, and takes its first `slices`."""
    builder = bench.builder
    stored = b"".join(each.to_bytes(FLAG_BYTES, "little") for each in _SPLITS[0])
    counts = builder.buffer("counts", 2 * len(stored), memory="sram", initial=stored)
    builder.tensor(counts, "int32")
    exchange = Collective(kind="all_to_all_v", group=(0, 1), dtype="uint8", capacity=_COUNT)
    sent, received = counts.address, counts.address + len(stored)
    builder.operation(exchange, bench.data, bench.data + 8 * _PAGE, counts=sent, received=received)
    wqes, _ = map(bench.counted_subgraph, range(2))
    for _ in range(count):
        wqes.write(
            *(bench.ends[0], bench.data, bench.data + 8 * _PAGE, _COUNT, bench.data_region),
            dtype=DType.UINT8,
            count_address=counts.address + peer * FLAG_BYTES,
            omitted_slices=SLICES - slices,
        )


_fenced_long_reductions = partial(_long_reductions, flow=Flow.FENCE)

_BENCHMARKS: dict[str, Callable[[_Bench], None]] = {
    "one NOP": partial(_nops, count=1),
    "12 NOPs": partial(_nops, count=12),
    "200 NOPs": partial(_nops, count=200),
    "fenced NOPs": partial(_nops, count=32, flow=Flow.FENCE),
    "subgraphs": partial(_nops, count=1, subgraphs=24),
    "fenced NOPs in many subgraphs": partial(_nops, count=12, flow=Flow.FENCE, subgraphs=8),
    "packets": partial(_nops, count=1, packets=12),
    "SETs": _sets,
    "WAITs": _waits,
    "small REDUCEs": partial(_reductions, size=4),
    "8 KiB REDUCEs": partial(_reductions, size=2 * _PAGE),
    "12 WRITEs": partial(_writes, count=12, size=4),
    "64 WRITEs": partial(_writes, count=64, size=4),
    "400 WRITEs": partial(_writes, count=400, size=4),
    "small fenced WRITEs": partial(_writes, count=4, size=4, flow=Flow.FENCE),
    "4 KiB fenced WRITEs": partial(_writes, count=4, size=_PAGE, flow=Flow.FENCE),
    "streams of 3 packets": partial(_streams, pages=3),
    "streams of 6 packets": partial(_streams, pages=6),
    "streams both ways": partial(_streams, pages=4, ranks=2),
    "flag rally": partial(_flag_rally, padding=0),
    "flag rally behind WRITEs": partial(_flag_rally, padding=7),
    "SEND rally": _send_rally,
    "launch counter in SRAM": partial(_counted_launch, memory="sram"),
    "launch counter in HBM": partial(_counted_launch, memory="hbm"),
    "WAITs for 1 launch flag": partial(_waits_for_signals, flags=1),
    "WAITs for 48 launch flags": partial(_waits_for_signals, flags=48),
    "fenced signals": partial(_signalling_writes, count=4, size=0, flow=Flow.FENCE),
    "fenced WRITEs that signal": partial(_signalling_writes, count=4, size=256, flow=Flow.FENCE),
    "64 WRITEs that signal": partial(_signalling_writes, count=64, size=256),
    "streams that signal": partial(_signalling_writes, count=12, size=3 * _PAGE),
    "signal rally": partial(_signal_rally, flags=1, size=0),
    "rally of 15 WRITEs that signal": partial(_signal_rally, flags=15, size=256),
    "small REDUCEs of 3": partial(_fenced_long_reductions, count=3, size=4, dtype=DType.FP32),
    "small REDUCEs of 32": partial(_fenced_long_reductions, count=32, size=4, dtype=DType.FP32),
    "bf16 REDUCEs of 16": partial(_fenced_long_reductions, count=16, size=256, dtype=DType.BF16),
    "8 KiB bf16 REDUCEs of 4": partial(
        _fenced_long_reductions, count=4, size=2 * _PAGE, dtype=DType.BF16
    ),
    "a queue of REDUCEs of 8": partial(_long_reductions, count=8, size=1024, dtype=DType.FP32),
    "side streams": _side_streams,
    "rival streams": _rival_streams,
    "relay of NOPs": partial(_relay, streams=3, has_tasks=False, has_nops=True),
    "tasks": partial(_relay, streams=1, has_tasks=True, has_nops=False),
    "relay of tasks": partial(_relay, streams=3, has_tasks=True, has_nops=False),
    "relay of tasks and NOPs": partial(_relay, streams=2, has_tasks=True, has_nops=True),
    "a kernel": _kernel,
    "sized WRITEs": partial(_sized_writes, count=3, peer=1),
    "64 empty WRITEs": partial(_sized_writes, count=64, peer=0),
    "64 WRITEs of an empty slice": partial(_sized_writes, count=64, peer=1, slices=1),
}


def microbenchmarks(system: System) -> dict[str, Program]:
    programs: dict[str, Program] = {}
    for name, write in _BENCHMARKS.items():
        bench = _Bench(system)
        write(bench)
        programs[name] = replace(bench.builder.build(), launch_counter=bench.counter)
    return programs


def _splits_of(program: Program) -> Splits | None:
    """What the model needs to run a microbenchmark, whose counts the RTL finds in memory."""
    return _SPLITS if program.operations else None
