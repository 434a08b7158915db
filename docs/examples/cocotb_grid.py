"""A cocotb test in which compute tasks run before, beside and after an AllReduce.

python docs/examples/cocotb_grid.py
"""

from pathlib import Path
from typing import Any

import cocotb
import numpy as np

from hccl_compiler import Graph, Program, compile_graph, load_system
from hccl_compiler.grid import vector_add
from sim.host.driver import Driver
from sim.testbench.cluster import BenchCluster, build_cluster
from sim.testbench.launcher import run_testbench

SYSTEM, RANKS, COUNT = load_system("slice"), 4, 256


def square(rank: int, x: np.ndarray) -> np.ndarray:
    return x * x


def root(rank: int, total: np.ndarray) -> np.ndarray:
    return np.sqrt(total)


def norm_over_ranks() -> Program:
    graph = Graph(SYSTEM, RANKS)
    x = graph.input("x", COUNT)
    squares, norm = graph.tensor("squares", COUNT), graph.tensor("norm", COUNT)
    graph.compute("square", reads=x, writes=squares, function=square, time_us=0.1)
    total = graph.all_reduce(squares, stream="comm")
    graph.compute("other work", kernel=vector_add(4096), steps=2)  # it only loads the memory
    graph.compute("root", reads=total, writes=norm, function=root, time_us=0.1)
    return compile_graph(graph)


@cocotb.test
async def tasks_and_a_collective_give_the_norm(dut: Any) -> None:
    cluster = BenchCluster(dut, SYSTEM, RANKS)  # it puts a `Grid` on each chip's task port
    await cluster.bench.start()

    program = norm_over_ranks()
    x = np.random.default_rng(1).standard_normal((RANKS, COUNT), np.float32)
    outputs, launch = await Driver(cluster).run(program, [list(x)])

    tensors = dict(zip((tensor.name for tensor in program.tensors), outputs, strict=True))
    for norm in tensors["norm"]:
        np.testing.assert_allclose(norm, np.linalg.norm(x, axis=0), rtol=1e-6)
    for number, start, end in cluster.grids[0].ended:
        name = program.tasks[number].name
        cocotb.log.info(f"{name}: cycles {start - launch.started} to {end - launch.started}")


if __name__ == "__main__":
    run_testbench(build_cluster(SYSTEM, RANKS), Path(__file__).stem)
