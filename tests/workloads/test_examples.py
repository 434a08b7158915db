"""The built-in workloads hold the work that the manual says, by arithmetic done here."""

import numpy as np
import pytest

from hccl_compiler.errors import HcclError
from sim.baseline.system import H100
from sim.inputs.sizes import size_of
from sim.workloads import load_workload, replay
from sim.workloads._workload import Compute


def useful_flops(workload):
    """Over all ranks. The examples ask for more, as they reach only 59% of the peak."""
    tasks = (node for node in workload.nodes if isinstance(node, Compute))
    return 0.59 * sum(node.flops * len(node.ranks) for node in tasks)


def test_the_recommendation_model_has_the_published_collectives_and_arithmetic():
    listed, graph = load_workload("dlrm"), load_workload("dlrm-iteration")
    assert listed.nodes == () and len(listed.steps) == 37
    by_name = [{step.name: step.collective for step in each.steps} for each in (listed, graph)]
    assert by_name[0] == by_name[1]
    assert useful_flops(graph) == pytest.approx(40 * 6144 * 3e9)


@pytest.mark.parametrize("mesh", [None, "tp=4,dp=16"])
def test_the_llm_does_six_operations_for_each_weight_and_token(mesh):
    workload = load_workload("llm", mesh=mesh)
    gathers = [node for node in workload.nodes if node.name.startswith("weights")]
    weights = sum(size_of(each) // 2 for node in gathers for each in node.collectives)
    assert (workload.ranks, workload.warnings) == (64, ())
    assert weights == pytest.approx(68.5e9, rel=0.001)
    tokens, attention = 2 * 8 * 4096, 6 * 80 * 4096 * 8192
    assert useful_flops(workload) == pytest.approx(tokens * (6 * weights + attention))


def test_the_llms_pipeline_has_the_bubble_of_its_schedule():
    """With compute so slow that nothing else counts, 2 micro-batches take 2 + 4 - 1 turns."""
    done = replay(load_workload("llm-small", mesh="pp=4"), H100, compute_scale=1e5)
    passes = done.spans[["optimizer" not in done.nodes[at].name for at in done.spans["node"]]]
    own = passes[passes["rank"] == 0]
    busy_us = (own["end_us"] - own["start_us"]).sum()
    assert busy_us / passes["end_us"].max() == pytest.approx(2 / 5, rel=0.001)


def test_every_token_goes_to_eight_experts_and_comes_back():
    workload = load_workload("moe")
    steps = {step.name: np.array(step.collective.splits) for step in workload.steps}
    out, back = steps["dispatch A, layer 0"] // 7408, steps["combine A, layer 0"] // 7168
    assert (workload.ranks, len(steps), workload.warnings) == (32, 58 * 4, ())
    assert out.sum(axis=1).tolist() == [64 * 8] * 32
    assert (back == out.T).all()


@pytest.mark.parametrize(
    ("name", "options", "ranks"),
    [
        ("llm-small", {"ranks": 16}, 16),
        ("llm-small", {"mesh": "tp=4,dp=3"}, 12),
        ("moe-small", {"mesh": "ep=2,dp=2"}, 4),
        ("dlrm-small", {"ranks": 4}, 4),
    ],
)
def test_an_example_takes_other_ranks_or_another_mesh(name, options, ranks):
    workload = load_workload(name, **options)
    assert (workload.ranks, workload.warnings) == (ranks, ())
    assert replay(workload, H100).compute_us > 0


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llm", {"ranks": 40}, "a multiple of 32 ranks"),
        ("llm", {"mesh": "tp=8,ep=8"}, "unknown axis 'ep'"),
        ("llm-small", {"mesh": "pp=5"}, "4 layers cannot fill"),
        ("moe", {"ranks": 512}, "256 experts cannot be spread"),
        ("dlrm", {"mesh": "dp=40"}, "has no mesh"),
        ("lmm", {}, "the built-in workloads are: dlrm, "),
    ],
)
def test_an_example_refuses_a_shape_that_it_cannot_have(name, options, cause):
    with pytest.raises(HcclError, match=cause):
        load_workload(name, **options)
