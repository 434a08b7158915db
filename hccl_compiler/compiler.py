"""Compiles collectives into a program. docs/compiler.md is its manual."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from hccl_compiler._tabulate import render_table
from hccl_compiler.algorithms.flat import DIRECT
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.columns import Ints
from hccl_compiler.errors import HcclError
from hccl_compiler.graph import Graph, compile_graph
from hccl_compiler.passes._choice import (
    AlgorithmLike,
    Chooser,
    check_request,
    choose_tuning,
    is_custom,
    resolve_algorithm,
)
from hccl_compiler.passes.assembly import Assembly
from hccl_compiler.passes.chunking import buffer_bytes, pose
from hccl_compiler.passes.lanes import engines_used
from hccl_compiler.passes.lowering import Lowering
from hccl_compiler.passes.tuning import Tuning, best_of, tune_all
from hccl_compiler.plan import Algorithm
from hccl_compiler.program import MAX_WQES, Operation, Program
from hccl_compiler.system import MAX_RANKS, System
from rtl.spec.wqe import FLAG_BYTES, WQE_DTYPE, Compare, DType, Opcode

_MAX_COLLECTIVES = 1 << 16
_MOST_SAVED_BY_MERGING = 2  # tuning counts WQEs before neighbouring chunks are merged


def compile_program(
    collectives: Collective | Sequence[Collective],
    system: System,
    *,
    ranks: int | None = None,
    algorithm: AlgorithmLike = "auto",
    memory: Tier = "hbm",
    chunk_bytes: int | None = None,
    triggered: bool = False,
    verify: bool | None = None,
) -> Program:
    """A program that performs the collectives in order, each on buffers of its own.

    `ranks` is by default just enough for every group. `memory` holds the inputs and outputs.
    `chunk_bytes` overrides the cost model's size for a chunk. With `triggered`, each collective
    waits for its `Operation.trigger` word and then sets its `signal`. `verify` is by default true
    only for an algorithm that is not built in. Raises `HcclError` for what cannot be compiled.
    """
    given = [collectives] if isinstance(collectives, Collective) else collectives
    stream = list(islice(given, _MAX_COLLECTIVES + 1))
    if len(stream) > _MAX_COLLECTIVES:
        raise HcclError(f"a program holds at most {_MAX_COLLECTIVES:,} collectives")
    if not stream:
        raise HcclError("there is no collective to compile")
    for collective in stream:
        check_request(collective, memory, chunk_bytes)
    ranks = _rank_count(stream, ranks)
    chosen = resolve_algorithm(algorithm)
    if any(collective.capacity is not None for collective in stream):
        _check_dynamic(stream, chosen, chunk_bytes, triggered)
        return compile_graph(_dynamic_graph(stream[0], system, ranks, memory), verify=verify)

    assembly = Assembly(system, ranks)
    prefixes = [f"{index}." if len(stream) > 1 else "" for index in range(len(stream))]
    # What peers never write comes first, so that it lies outside the memory regions.
    private = [
        _private_buffers(assembly, collective, prefix, memory, triggered)
        for collective, prefix in zip(stream, prefixes, strict=True)
    ]
    if len(stream) > 1:
        _refuse_too_long(stream, system, chosen, chunk_bytes, assembly.allocator.spare("hbm"))
    # Then come all the outputs, so that scratch space takes only what they leave.
    addresses = [
        _addresses(assembly, collective, prefix, memory, source)
        for collective, prefix, (source, _, _) in zip(stream, prefixes, private, strict=True)
    ]
    chooser = Chooser(assembly)
    operations: list[Operation] = []
    for collective, prefix, (_, trigger, signal), (inputs, outputs) in zip(
        stream, prefixes, private, addresses, strict=True
    ):
        problem = pose(collective, system)
        tuning = chooser.tuning(problem, chosen, chunk_bytes)
        if trigger is not None:
            _add_packet(assembly, collective, Opcode.WAIT, source=trigger, compare=Compare.NE)
        Lowering(
            assembly=assembly, problem=problem, tuning=tuning, prefix=prefix, memory=memory
        ).run(inputs, outputs)
        if signal is not None:
            _add_packet(assembly, collective, Opcode.SET, target=signal, value=1)
        operations.append(
            Operation(
                collective=collective,
                algorithm=tuning.algorithm.name,
                inputs=tuple(inputs.tolist()),
                outputs=tuple(outputs.tolist()),
                trigger=trigger,
                signal=signal,
            )
        )
    program = assembly.finish(operations)
    if verify or (verify is None and is_custom(chosen)):
        from hccl_compiler import verifier

        verifier.verify(program)
    return program


def explain_choice(
    collective: Collective, system: System, *, chunk_bytes: int | None = None
) -> str:
    """What `auto` expects of each algorithm, as a table with its choice first."""
    check_request(collective, "hbm", chunk_bytes)
    if collective.capacity is not None:
        return "A dynamic all_to_all_v has one algorithm, direct. Its time depends on its splits."
    assembly = Assembly(system, max(collective.group) + 1)
    source, _, _ = _private_buffers(assembly, collective, "", "hbm", triggered=False)
    _addresses(assembly, collective, "", "hbm", source)
    found = tune_all(pose(collective, system), chunk_bytes, assembly.allocator.spare("hbm"))
    best = best_of(found)
    tunings = [tuning for tuning in found.values() if isinstance(tuning, Tuning)]
    rows = [
        (
            *(tuning.algorithm.name, f"{tuning.estimate.time / 1000:,.1f}", tuning.estimate.limit),
            *(engines_used(tuning.lanes), len(tuning.lanes), tuning.waves),
            *(f"{tuning.chunk_bytes:,}", f"{tuning.wqes:,}"),
        )
        for tuning in sorted(tunings, key=lambda tuning: (tuning is not best, tuning.score))
    ]
    header = (
        "algorithm",
        "time (us)",
        "bound by",
        "engines",
        "lanes",
        "waves",
        "chunk (B)",
        "WQEs",
    )
    lines = render_table(header, rows, right=(1, 3, 4, 5, 6, 7)).splitlines()
    lines += [f"{name} is left out: {why}" for name, why in found.items() if isinstance(why, str)]
    return "\n  ".join(
        [
            f"auto picks {best.algorithm.name} for {collective.kind} on {collective.members} ranks "
            f"of {system.name}. The cost model expects:",
            *lines,
        ]
    )


def _check_dynamic(
    stream: list[Collective], algorithm: Algorithm | None, chunk_bytes: int | None, triggered: bool
) -> None:
    refusals = {
        "can be one of several collectives only in a Graph": len(stream) > 1,
        "cannot be triggered; put it after a task in a Graph": triggered,
        "has only the algorithm direct": algorithm not in (None, DIRECT),
        "has no chunks to size": chunk_bytes is not None,
        "takes its splits when it runs, and not when it is compiled": stream[0].splits is not None,
    }
    for why, applies in refusals.items():
        if applies:
            raise HcclError(f"a dynamic all_to_all_v {why}")


def _dynamic_graph(collective: Collective, system: System, ranks: int, memory: Tier) -> Graph:
    graph, group = Graph(system, ranks), collective.group
    slots = collective.input_count(0)
    graph.dynamic_all_to_all_v(
        graph.input("input", slots, collective.dtype, ranks=group, memory=memory),
        graph.input("counts", collective.members, DType.INT32, ranks=group),
        name="output",
        counts_name="received",
        group=group,
        memory=memory,
    )
    return graph


def _rank_count(stream: list[Collective], ranks: int | None) -> int:
    needed = int(max(max(collective.group) for collective in stream)) + 1
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise HcclError(f"a program has 1 to {MAX_RANKS} ranks, not {ranks}")
    if ranks is not None and ranks < needed:
        raise HcclError(f"a group includes rank {needed - 1}, but there are only {ranks} ranks")
    return ranks or needed


def _refuse_too_long(
    stream: list[Collective],
    system: System,
    algorithm: Algorithm | None,
    chunk_bytes: int | None,
    room: int,
) -> None:
    """Refuses a stream that is far over the limit of WQEs before any of them is built."""
    expected = 0
    for collective, times in Counter(stream).items():
        with suppress(HcclError):  # what else is wrong is reported in its turn
            expected += (
                times * choose_tuning(pose(collective, system), algorithm, chunk_bytes, room).wqes
            )
        if expected > _MOST_SAVED_BY_MERGING * MAX_WQES:
            raise HcclError(
                f"the stream needs about {expected:,} WQEs or more, and the limit is {MAX_WQES:,}"
            )


def _private_buffers(
    assembly: Assembly, collective: Collective, prefix: str, memory: Tier, triggered: bool
) -> tuple[int | None, int | None, int | None]:
    """The addresses of the input, the trigger and the signal, if each has a buffer."""
    allocate = assembly.allocator.buffer
    source = trigger = signal = None
    if not collective.in_place:
        source = allocate(f"{prefix}input", buffer_bytes(collective)[0], memory).address
    if triggered:
        trigger = allocate(f"{prefix}trigger", FLAG_BYTES, "sram", initial=b"").address
        signal = allocate(f"{prefix}signal", FLAG_BYTES, "sram", initial=b"").address
    return source, trigger, signal


def _addresses(
    assembly: Assembly, collective: Collective, prefix: str, memory: Tier, source: int | None
) -> tuple[Ints, Ints]:
    """Where each member's input and output lie. In place, the smaller is its block of the other."""
    sizes, same = buffer_bytes(collective), np.zeros(collective.members, np.int64)
    if source is not None:
        output = assembly.shared_buffer(f"{prefix}output", sizes[1], memory)
        return same + source, same + output.address
    base = same + assembly.shared_buffer(f"{prefix}data", max(sizes), memory).address
    block = base + np.arange(collective.members) * min(sizes)
    if collective.kind in (Kind.ALL_GATHER, Kind.GATHER):
        return block, base
    return base, block if collective.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER) else base


def _add_packet(assembly: Assembly, collective: Collective, opcode: Opcode, **fields: int) -> None:
    """A packet of one WQE for each member."""
    wqes = np.zeros(collective.members, WQE_DTYPE)
    for name, value in {"opcode": opcode, **fields}.items():
        wqes[name] = value
    group = np.array(collective.group, np.int64)
    assembly.add(group, np.ones_like(group), wqes, engine=0, window=1)
    assembly.end_packet()
