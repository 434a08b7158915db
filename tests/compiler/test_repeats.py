"""Lanes of a large AllReduce that are compiled once, and then moved."""

from dataclasses import replace

import pytest

from hccl_compiler import Collective, compile_program, override_system
from hccl_compiler.passes import lowering
from hccl_compiler.system import MTIA300
from sim import run_program


def compiled(size, *, in_place=False, first=0, network=None, **options):
    shape = {"network.rack_size": 2, "network.scale_up_nics": 4, "chip.engines": 4}
    system = override_system(MTIA300, shape | (network or {}))
    group = tuple(range(first, first + 22))
    collective = Collective(kind="all_reduce", group=group, count=size // 4, in_place=in_place)
    return compile_program(collective, system, algorithm="hierarchical", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 1 << 20, "in_place": True},
        {"size": (1 << 20) + 12, "first": 2},
        {"size": 1 << 20, "memory": "sram", "network": {"network.failed_nics": [[5, 4]]}},
    ],
)
def test_moved_lanes_are_proved_and_give_the_right_sums(monkeypatch, options):
    encode, encoded = lowering.encode, []
    monkeypatch.setattr(lowering, "encode", lambda *a, **k: encoded.append(1) or encode(*a, **k))
    program = compiled(chunk_bytes=1 << 14, verify=True, **options)
    assert len(encoded) < len(program.subgraphs) / 22
    assert run_program(program, engine="reference").wrong == 0


def test_moved_lanes_take_as_long_as_those_compiled_one_by_one(monkeypatch):
    moved = compiled(1 << 20, chunk_bytes=1 << 14)
    monkeypatch.setattr(lowering, "can_repeat", lambda *_: False)
    plain = compiled(1 << 20, chunk_bytes=1 << 14)
    assert moved.wqes.tobytes() != plain.wqes.tobytes()
    cycles = [run_program(each, engine="model").cycles for each in (moved, plain)]
    assert cycles[0] == pytest.approx(cycles[1], rel=0.02)


def test_a_lane_that_is_too_thin_for_any_data_is_left_out(monkeypatch):
    def with_thin_lane(*, tuning, **fields):
        lanes = (replace(tuning.lanes[0], share=1e-6), *tuning.lanes)
        return lowering.Lowering(tuning=replace(tuning, lanes=lanes), **fields)

    monkeypatch.setattr("hccl_compiler.compiler.Lowering", with_thin_lane)
    assert run_program(compiled(1 << 20, chunk_bytes=1 << 14), engine="reference").wrong == 0
