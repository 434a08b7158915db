"""The figures of docs/iterations.md, which `make iterations` prints and checks."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from sim.workloads import load_workload, replay
from sim.workloads._examples import _llm
from sim.workloads._mesh import Mesh
from tests.workloads.graphs import random_graph

MIB = 1 << 20
EVEN, UNEVEN = {}, {"slow": {1: 1.5}, "jitter": 0.1}
SYSTEMS = {
    "slice": SLICE,
    "mtia300": MTIA300,
    "racks": override_system(MTIA300, {"network.rack_size": 4}),
    "damaged": override_system(
        MTIA300, {"network.spines": 16, "network.failed_uplinks": [[0, 0, 0], [1, 1, 3]]}
    ),
    "thin": override_system(
        MTIA300,
        {"network.rack_size": 4, "network.spines": 2, "network.failed_uplinks": [[0, 0, 0]]},
    ),
}
SHORT_LLM = replace(_llm.FULL, layers=4, ranks_for_a_sequence=16)
LARGE = {
    "dlrm-iteration": lambda: load_workload("dlrm-iteration"),
    "llm": lambda: _llm.iteration(SHORT_LLM, None, Mesh({}), 1),
    "moe": lambda: load_workload("moe"),
}
"""The examples at their full sizes. The LLM has so few layers that it can run whole."""
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9)
"""


def _errors(found, right):
    """As shares of the right total."""
    names = ("total_us", "compute_us", "exposed_us", "waiting_us")
    errors = {
        name: (getattr(found, name) - getattr(right, name)) / right.total_us for name in names
    }
    listed = ", ".join(f"{name} {error:+.2%}" for name, error in errors.items())
    print(f"{found.total_us:,.1f} us against {right.total_us:,.1f}: {listed}")
    return errors


@pytest.mark.parametrize("example", ["dlrm-small", "llm-small", "moe-small"])
@pytest.mark.parametrize(
    ("system", "conditions"),
    [("slice", EVEN), ("slice", UNEVEN), ("racks", EVEN)],
    ids=["slice", "slice-uneven", "racks"],
)
def test_the_model_is_within_five_percent_of_the_rtl(example, system, conditions):
    model, rtl = (
        replay(load_workload(example), SYSTEMS[system], engine=engine, **conditions)
        for engine in ("model", "rtl")
    )
    assert (rtl.wrong, rtl.method, model.warnings) == (0, "whole", ())
    assert max(map(abs, _errors(model, rtl).values())) < 0.05


@pytest.mark.parametrize(
    ("example", "system", "conditions"),
    [
        pytest.param("dlrm-iteration", "mtia300", EVEN, id="dlrm"),
        pytest.param("llm", "mtia300", EVEN, id="llm"),
        pytest.param("llm", "damaged", UNEVEN, id="llm-damaged-uneven"),
        pytest.param("moe", "mtia300", EVEN, id="moe"),
        pytest.param("moe", "damaged", UNEVEN, id="moe-damaged-uneven"),
    ],
)
def test_flows_are_within_two_percent_on_the_examples(example, system, conditions):
    flows, whole = (
        replay(LARGE[example](), SYSTEMS[system], method=method, **conditions)
        for method in ("flows", "whole")
    )
    errors = _errors(flows, whole)
    print(*flows.warnings)
    assert max(abs(errors[name]) for name in ("total_us", "compute_us", "exposed_us")) < 0.02


@pytest.mark.parametrize(
    ("system", "ranks", "most_bytes", "task_us", "seeds"),
    [("slice", 4, 2 * MIB, 20, 40), ("slice", 4, 16 << 10, 2, 20), ("thin", 8, 8 * MIB, 400, 10)],
    ids=["large", "small", "uplinks"],
)
def test_flows_are_within_two_percent_on_random_graphs_or_say_so(
    system, ranks, most_bytes, task_us, seeds
):
    errors = {False: [], True: []}
    for seed in range(4000, 4000 + seeds):
        workload = random_graph(seed, ranks, most_bytes, task_us)
        flows, whole = (
            replay(workload, SYSTEMS[system], method=method, **(UNEVEN if seed % 2 else EVEN))
            for method in ("flows", "whole")
        )
        warns = any("may be off" in each for each in flows.warnings)
        errors[warns].append(abs(flows.total_us / whole.total_us - 1))
    for warns, some in errors.items():
        print(f"{len(some)} {'with a' if warns else 'with no'} warning: {max(some, default=0):.2%}")
    assert max(errors[False], default=0) < 0.02


def test_the_llm_takes_under_a_minute_and_four_gigabytes():
    replay(load_workload("moe-small"), SLICE)  # so that the model's loop has been compiled
    command = [Path(sys.executable).with_name("mtia"), "replay", "llm", "--json"]
    # Linux starts a child's peak memory at its parent's, so a small process stands between.
    measured = subprocess.check_output([sys.executable, "-c", MEASURE, *command], text=True)
    found, used = measured.splitlines()
    cpu_s, peak_gb = map(float, used.split())
    print(f"{cpu_s:.1f} s of CPU, {peak_gb:.2f} GB")
    assert json.loads(found)["warnings"] == []
    assert cpu_s < 60 and peak_gb < 4
