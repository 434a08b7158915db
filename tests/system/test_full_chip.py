"""The `mtia300` chip. Rack-sized runs are in `make bench`."""

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.passes import tuning
from hccl_compiler.system import MTIA300
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType
from sim.make.bench import TWELVE_UP
from sim.native.session import RtlSession
from sim.run import run_program


def test_two_full_chips_use_every_engine_and_ten_nics(monkeypatch):
    choices = tuning._lane_choices  # left to itself, the compiler needs only ten engines here
    monkeypatch.setattr(tuning, "_lane_choices", lambda *x: sorted(choices(*x), key=len)[-1:])
    collective = Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=8_000_003, dtype=DType.BF16)
    with RtlSession(MTIA300, 2) as session:
        result = session.run(compile_program(collective, MTIA300))
        counters = session.cluster.run(session.driver.read_counters())
    assert (result.wrong, result.retransmits) == (0, 0)
    assert 650 < result.busbw < 10 * MTIA300.link_payload_gb_per_s
    assert len(counters) == 2 * (16 + 10)
    for (_, kind, _), block in counters.items():
        assert block["reduced_bytes" if kind == "engine" else "tx_payload_bytes"] > 0


def test_the_nic_split_needs_no_new_verilog():
    assert TWELVE_UP.chip == MTIA300.chip
    collective = Collective(kind=Kind.ALL_GATHER, group=(0, 1), count=1 << 20)
    with RtlSession(TWELVE_UP, 2) as session:
        assert session.run(compile_program(collective, TWELVE_UP)).wrong == 0
        assert all(session.cluster.link_counters(0, nic)["frames"] for nic in range(12))


def test_a_collective_crosses_racks():
    system = override_system(MTIA300, {"network.rack_size": 2})
    collective = Collective(kind=Kind.ALL_REDUCE, group=(0, 1, 2), count=10_007)
    result = run_program(compile_program(collective, system, algorithm="hierarchical"))
    assert result.wrong == 0
    assert result.utilisation["scale-out links"] > 0


def test_a_dynamic_all_to_all_v_crosses_racks():
    system = override_system(MTIA300, {"network.rack_size": 2})
    collective = Collective(kind=Kind.ALL_TO_ALL_V, group=(0, 1, 2), capacity=9000)
    splits = [[5, 9000, 4097], [0, 0, 0], [9000, 1, 1025]]
    result = run_program(compile_program(collective, system), splits=splits)
    assert result.wrong == 0
    assert [len(output) for output in result.outputs[0]] == [9005, 9001, 5122]
    assert min(result.utilisation[f"scale-{way} links"] for way in ("up", "out")) > 0
