"""The benchmarks of communication beside compute, which `make bench` runs."""

import math
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.graph import Graph, compile_graph
from hccl_compiler.grid import gemm, vector_add
from hccl_compiler.program import Program
from hccl_compiler.system import MTIA300, SLICE
from sim.errors import SimulationError
from sim.fabric import Impairments
from sim.make._figure import Figure
from sim.make._graphs import random_graph
from sim.native.session import RtlOptions
from sim.results.result import Result
from sim.run import run_program

_MOE_EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "moe_layer.py"
_MIB = 1 << 20
_RACK = 16
_RANDOM_GRAPHS = 200
_LONE_SLOT = "one full slot"
"""The dynamic AllToAllv's worst case, which is recorded although it misses the others' target."""

# Each kernel runs for about 15 us, once the collective has filled its links.
_KERNELS = ((gemm(), 8), (vector_add(16 << 10), 20))
_LEAD_US = 4
_BESIDE_KERNELS = {
    Kind.ALL_REDUCE: 40 * _MIB,
    Kind.ALL_GATHER: 20 * _MIB,
    Kind.ALL_TO_ALL: 80 * _MIB,
}
"""The bytes of each input, for a collective that outlasts the kernels."""

# DeepEP's benchmark: each of 128 tokens goes to 8 of 256 experts.
_TOKENS, _CHOICES, _EXPERTS = 128, 8, 256
_FP8_TOKEN_BYTES, _HIDDEN = 7408, 7168


def moe() -> Iterator[Figure]:
    for routing, time_us in runpy.run_path(str(_MOE_EXAMPLE))["run_routings"](MTIA300):
        yield Figure(f"mixture of experts, {routing} routing, 4 x mtia300", time_us, "us")


def overlap() -> Iterator[Figure]:
    graph = Graph(MTIA300, _RACK)
    graph.all_reduce(graph.input("x", 4 * _MIB, "bf16"), stream="network")
    alone = _time_us(compile_graph(graph))
    graph.compute("task", time_us=alone, stream="grid")
    together = _time_us(compile_graph(graph))
    yield Figure("all_reduce, 8M, 16 x mtia300", alone, "us")
    yield Figure("the same beside a task as long", together, "us", at_most=1.05 * alone)


def kernels() -> Iterator[Figure]:
    alone = _kernel_cycles(None)
    for kind in _BESIDE_KERNELS:
        slowdown = 100 * (_kernel_cycles(kind) / alone - 1)
        yield Figure(f"a GEMM beside {kind}", slowdown[0], "% slower", at_most=0.5)
        yield Figure(f"a vector add beside {kind}", slowdown[1], "% slower", at_least=5)


def _kernel_cycles(beside: Kind | None) -> NDArray[np.float64]:
    """The mean over the ranks, for each kernel."""
    graph = Graph(MTIA300, 4 if beside else 1)
    graph.compute("lead", time_us=_LEAD_US, stream="grid")
    for kernel, steps in _KERNELS:
        graph.compute(kernel.name, kernel=kernel, steps=steps, stream="grid")
    if beside:
        source = graph.input("x", _BESIDE_KERNELS[beside] // 2, "bf16")
        graph.collective(beside, source, stream="network")
    result = _right(run_program(compile_graph(graph)))
    assert result.task_cycles is not None
    _, task, start, end = result.task_cycles.T
    if beside and end.max() + MTIA300.cycles(1000 * _LEAD_US) > (result.cycles or 0):
        raise SimulationError(f"the {beside} did not outlast the kernels")
    return (np.bincount(task, end - start) / graph.ranks)[1:]


def dynamic() -> Iterator[Figure]:
    capacity, random = _MIB // 2, np.random.default_rng(1)
    zipf = np.tile(capacity // np.arange(1, _RACK + 1), (_RACK, 1))
    cases = {
        "even, full": np.full((_RACK, _RACK), capacity),
        "even, an eighth": np.full((_RACK, _RACK), capacity // 8),
        "skewed over receivers": zipf,
        "skewed over each sender's peers": random.permuted(zipf, axis=1),
        "nearly empty": 512 * (random.random((_RACK, _RACK)) < 1 / 8),
    }
    cases[_LONE_SLOT] = np.eye(_RACK, k=_RACK - 1, dtype=np.int64) * capacity
    program = _dynamic_program(_RACK, capacity, "bf16")
    for name, splits in cases.items():
        fixed = Collective(
            kind="all_to_all_v", group=range(_RACK), dtype="bf16", splits=splits.tolist()
        )
        static_us = _time_us(compile_program(fixed, MTIA300, algorithm="direct"))
        yield Figure(f"static all_to_all_v, {name}", static_us, "us")
        most = math.inf if name == _LONE_SLOT else 1.1 * static_us + 1
        yield Figure(f"dynamic all_to_all_v, {name}", _time_us(program, splits), "us", at_most=most)


def tokens() -> Iterator[Figure]:
    """Each pair has room for twice the mean."""
    for ranks in (8, _RACK):
        experts = np.tile(np.arange(_EXPERTS), (ranks, _TOKENS, 1))
        chosen = np.random.default_rng(1).permuted(experts, axis=2)[..., :_CHOICES]
        sent = np.stack([np.bincount(each.ravel() % ranks, minlength=ranks) for each in chosen])
        room = 2 * _TOKENS * _CHOICES // ranks
        steps = (
            ("dispatch", "fp8_e4m3", _FP8_TOKEN_BYTES, sent),
            ("combine", "bf16", _HIDDEN, sent.T),
        )
        for name, dtype, elements, counts in steps:
            time_us = _time_us(_dynamic_program(ranks, room * elements, dtype), counts * elements)
            yield Figure(f"{name} of {_TOKENS} tokens a rank, {ranks} x mtia300", time_us, "us")


def graphs() -> Iterator[Figure]:
    """Each runs three times with skew and loss, and once without, which the model must match."""
    lossy = RtlOptions(impairments=Impairments(loss=0.01))
    wrong, errors = 0, list[float]()
    for seed in range(_RANDOM_GRAPHS):
        program = compile_graph(random_graph(SLICE, seed), verify=True)
        wrong += run_program(program, seed=seed, options=lossy, repeat=3, skew_us=5).wrong != 0
        rtl = _right(run_program(program, seed=seed)).time_us or 0
        model = run_program(program, engine="model", seed=seed).time_us or 0
        errors.append(100 * abs(model / rtl - 1))
    yield Figure(f"{_RANDOM_GRAPHS} random graphs with skew and loss", wrong, "wrong", at_most=0)
    yield Figure("the model's mean error on them", float(np.mean(errors)), "%", at_most=5)
    yield Figure(f"its worst, at seed {np.argmax(errors)}", max(errors), "%", at_most=10)


def _dynamic_program(ranks: int, capacity: int, dtype: str) -> Program:
    collective = Collective(kind="all_to_all_v", group=range(ranks), dtype=dtype, capacity=capacity)
    return compile_program(collective, MTIA300)


def _time_us(program: Program, splits: NDArray[np.int64] | None = None) -> float:
    return (
        _right(run_program(program, splits=None if splits is None else splits.tolist())).time_us
        or 0
    )


def _right(result: Result) -> Result:
    if result.wrong:
        raise SimulationError(f"{result.wrong} elements are wrong")
    return result
