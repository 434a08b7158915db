"""The model says when it may be far from the RTL. `make accuracy` checks that it says so enough."""

import pytest

from hccl_compiler import Kind, ProgramBuilder
from hccl_compiler.system import FPGA, MTIA300, SLICE
from rtl.spec.wqe import Flow
from sim.model.engine import run_model, simulate
from tests.model.support import MIB, program_of

KINDS = [kind for kind in Kind if kind is not Kind.ALL_TO_ALL_V]


@pytest.mark.parametrize(
    ("system", "ranks", "size", "changes"),
    [
        (SLICE, 2, 4096, {}),
        (SLICE, 33, 16 * MIB, {}),
        (FPGA, 8, 4 * MIB, {}),
        (MTIA300, 16, 64 * MIB, {}),
        (MTIA300, 24, 8 * MIB, {"network.rack_size": 4, "network.scale_out_nics": 4}),
        (MTIA300, 8, 8 * MIB, {"network.scale_up_nics": 12, "network.scale_out_nics": 0}),
    ],
)
def test_ordinary_runs_on_the_presets_give_no_warning(system, ranks, size, changes):
    for kind in KINDS:
        assert run_model(program_of(kind, ranks, size, system, changes)).warnings == (), kind


@pytest.mark.parametrize(
    ("kind", "ranks", "size", "field", "value", "cause"),
    [
        (Kind.GATHER, 5, MIB // 2, "network.switch_buffer_bytes", 8192, "drop and resend"),
        (Kind.GATHER, 4, 2 * MIB, "network.switch_buffer_bytes", 70_000, "drop and resend"),
        (Kind.ALL_REDUCE, 2, MIB, "network.switch_buffer_bytes", 32_768, "pause links"),
        (Kind.ALL_REDUCE, 4, MIB, "network.switch_buffer_bytes", 32_768, "the RTL may"),
        (Kind.BARRIER, 2, 0, "network.scale_up_latency_ns", 5000, "rx_buffer_bytes of at least"),
        (Kind.BARRIER, 2, 0, "memory.sram.gb_per_s", 10, "polling"),
        (Kind.BARRIER, 2, 0, "memory.hbm.latency_ns", 10_000, "has been checked"),
        (Kind.BARRIER, 2, 0, "chip.nic.mtu", 256, "has been checked"),
        (Kind.BARRIER, 2, 0, "chip.engines", 17, "has been checked"),
        (Kind.BARRIER, 2, 0, "chip.streams", 8, "has been checked"),
        (Kind.GATHER, 12, 12 * MIB, "chip.clock_hz", 100_000_000, "ACK timeout"),
    ],
)
def test_a_warning_names_the_field(kind, ranks, size, field, value, cause):
    (warning,) = run_model(program_of(kind, ranks, size, changes={field: value})).warnings
    assert f"{field} = {value}" in warning and cause in warning


def test_a_small_switch_buffer_is_no_cause_to_warn_unless_the_run_fills_it():
    changes = {"network.switch_buffer_bytes": 32_768}
    assert run_model(program_of(Kind.ALL_REDUCE, 4, 1024, changes=changes)).warnings == ()


@pytest.mark.parametrize(("size", "warnings"), [(256, 0), (MIB // 8, 1)])
def test_a_long_message_that_finds_no_recv_gives_a_warning(size, warnings):
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", size).address
    near, far = builder.connect(0, 1)
    builder.subgraph(0).send(near, data, size)
    receiver = builder.subgraph(1)
    for _ in range(80):
        receiver.nop(flow=Flow.FENCE)
    receiver.recv(far, data, size)
    assert ["no RECV" in each for each in run_model(builder.build()).warnings] == [True] * warnings


def test_trains_longer_than_the_default_ones_give_a_warning():
    (warning,) = simulate(program_of(Kind.SEND_RECV, 2, MIB), train_packets=33).result.warnings
    assert "train_packets = 33" in warning
