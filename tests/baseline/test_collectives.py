from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from sim.baseline.collectives import estimate
from sim.baseline.overlap import kernel_slowdown
from sim.baseline.system import H100
from sim.inputs.sizes import count_for_size
from sim.timing import link_ceiling

GIB = 1 << 30
EVEN_KINDS = [kind for kind in Kind if kind not in (Kind.ALL_TO_ALL_V, Kind.BARRIER)]


def sized(kind, ranks, size=GIB):
    return Collective(kind=kind, group=range(ranks), count=count_for_size(kind, ranks, size, 4))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(EVEN_KINDS), st.integers(2, 100), st.integers(1, 72), st.integers(10, 34))
def test_only_the_switch_passes_the_links_and_more_bytes_take_longer(kind, ranks, node, power):
    system = replace(H100, rack_size=node)
    small, large = (estimate(sized(kind, ranks, n << power), system) for n in (2, 4))
    assert large.time_us > small.time_us >= H100.fitted.launch_us
    assert "switch" in large.algorithm or large.busbw < link_ceiling(system, large.collective)


@pytest.mark.parametrize(
    ("kind", "ranks", "node", "rate"),
    [
        (Kind.ALL_GATHER, 8, 8, "nvlink_gb_per_s"),
        (Kind.ALL_REDUCE, 12, 2, "nic_gb_per_s"),
        (Kind.ALL_TO_ALL, 40, 8, "exchange_gb_per_s"),
        (Kind.REDUCE_SCATTER, 40, 8, "node_gb_per_s"),
    ],
)
def test_halving_the_bottleneck_doubles_the_time(kind, ranks, node, rate):
    system, collective = replace(H100, rack_size=node), sized(kind, ranks, 16 * GIB)
    halved = replace(system, fitted=replace(H100.fitted, **{rate: getattr(H100.fitted, rate) / 2}))
    ratio = estimate(collective, halved).time_us / estimate(collective, system).time_us
    assert ratio == pytest.approx(2, rel=0.01)


def test_the_switch_reduces_within_a_node():
    found = estimate(sized(Kind.ALL_REDUCE, 8), H100)
    assert found.algorithm == "switch"
    assert found.busbw > H100.nvlink_line_gb_per_s


@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_each_gpu_of_a_node_brings_a_nic(gpus):
    found = estimate(sized(Kind.ALL_GATHER, 6 * gpus, 16 * GIB), replace(H100, rack_size=gpus))
    assert found.busbw == pytest.approx(gpus * H100.fitted.nic_gb_per_s, rel=0.01)


def test_an_uneven_exchange_waits_for_its_busiest_nic():
    # Ranks 0 and 8 each send 1 GB to rank 16, in a third node. What a rank keeps is free.
    splits = ((10**9, 0, 250_000_000), (0, 0, 250_000_000), (0, 0, 0))
    found = estimate(Collective(kind=Kind.ALL_TO_ALL_V, group=(0, 8, 16), splits=splits), H100)
    assert found.nic_us == pytest.approx(2e6 / H100.fitted.exchange_gb_per_s)
    assert (found.nvlink_us, found.bottleneck) == (0, "scale-out links")


def test_a_gemm_is_slowed_by_the_compute_units_that_it_loses():
    gemm = {"flops": 2 * 4096**3, "memory_bytes": 3 * 4 * 4096**2}
    for units in (8, 24):
        system = replace(H100, collective_units=units)
        found = kernel_slowdown(sized(Kind.ALL_REDUCE, 16), system, **gemm)
        assert found == pytest.approx(units / (132 - units))


def test_a_copy_is_slowed_by_the_memory_traffic_of_the_collective():
    collective = sized(Kind.ALL_GATHER, 16)
    traffic = 2 * estimate(collective, H100).busbw
    found = kernel_slowdown(collective, flops=0, memory_bytes=GIB)
    assert found == pytest.approx(traffic / (3350 - traffic))


def test_what_cannot_exist_is_refused():
    with pytest.raises(HcclError, match="rack_size"):
        replace(H100, rack_size=0)
    with pytest.raises(HcclError, match="rack_size is at most"):
        replace(H100, rack_size=1 << 63)
    with pytest.raises(HcclError, match="does not fit"):
        estimate(sized(Kind.ALL_REDUCE, 8, 100 * GIB), H100)
    with pytest.raises(HcclError, match="a kernel needs"):
        kernel_slowdown(sized(Kind.ALL_REDUCE, 8), flops=float("nan"), memory_bytes=1)


@pytest.mark.parametrize(
    ("kind", "ranks", "node", "size", "named"),
    [
        (Kind.ALL_REDUCE, 4, 8, 4, "below 8 B"),
        (Kind.ALL_REDUCE, 8, 8, 1 << 20, "below 32 MiB"),
        (Kind.ALL_REDUCE, 4, 1, 1 << 20, "below 32 MiB"),
        (Kind.ALL_TO_ALL, 4, 8, 1 << 20, "below 32 MiB"),
        (Kind.ALL_GATHER, 8, 8, 32 * GIB, "above 16 GiB"),
        (Kind.ALL_GATHER, 128, 8, GIB, "at most 10 nodes, not 16"),
        (Kind.ALL_GATHER, 72, 72, GIB, "4 to 8 GPUs in a node, not 72"),
        (Kind.ALL_GATHER, 2, 8, GIB, "4 to 8 GPUs in a node, not 2"),
        (Kind.ALL_GATHER, 12, 8, GIB, "4 to 8 ranks"),
        (Kind.BROADCAST, 8, 8, GIB, "no log of broadcast"),
        (Kind.SEND_RECV, 16, 8, GIB, "no log of send_recv"),
        (Kind.ALL_TO_ALL_V, 8, 8, GIB, "no log of all_to_all_v"),
    ],
)
def test_what_lies_outside_the_logs_is_named(kind, ranks, node, size, named):
    found = estimate(Collective.of_size(kind, ranks, size), replace(H100, rack_size=node))
    (warning,) = found.warnings
    assert named in warning
    assert warning in found.summary() and found.as_json()["warnings"] == [warning]


@pytest.mark.parametrize(
    ("ranks", "size"), [(4, 1024), (8, GIB), (16, 64 << 20), (40, 32 << 20), (80, 16 * GIB)]
)
def test_what_lies_between_the_logs_gives_no_warning(ranks, size):
    assert estimate(sized(Kind.ALL_GATHER, ranks, size), H100).warnings == ()


def test_a_link_is_as_busy_receiving_as_sending():
    gather, scatter = (estimate(sized(kind, 16), H100) for kind in (Kind.GATHER, Kind.SCATTER))
    assert gather.utilisation == scatter.utilisation
    assert gather.bottleneck == "scale-out links"
    assert gather.utilisation["scale-out links"] > 0.99
