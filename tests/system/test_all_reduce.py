"""AllReduce on the generated Verilog, in the native harness."""

import numpy as np
import pytest
from scapy.all import Ether, rdpcap
from scapy.contrib.roce import BTH

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.image import image
from hccl_compiler.system import FPGA, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType, ReduceOp
from sim.native.cluster import Waves
from sim.native.session import RtlOptions, RtlSession
from sim.run import run_program

MTU = SLICE.chip.nic.mtu
CHUNK = 8192


def all_reduce(ranks, count, dtype=DType.FP32, op=ReduceOp.SUM, system=SLICE, **options):
    collective = Collective(
        kind=Kind.ALL_REDUCE, group=tuple(range(ranks)), count=count, dtype=dtype, op=op
    )
    return compile_program(collective, system, **options)


@pytest.mark.parametrize("ranks", range(1, 9))
def test_every_awkward_count_is_bit_exact(ranks):
    """The session also checks the guard bytes round every buffer, and the inputs."""
    dtype = [DType.FP32, DType.BF16, DType.FP16, DType.INT32][ranks % 4]
    size = 2 if dtype in (DType.BF16, DType.FP16) else 4
    edges = [MTU // size, CHUNK // size, ranks * MTU // size, ranks * CHUNK // size]
    counts = {0, 1, ranks - 1, ranks + 1, 13, 1021, 7919}
    counts |= {edge + offset for edge in edges for offset in (-1, 1)}
    with RtlSession(SLICE, ranks, seed=ranks) as session:
        for index, count in enumerate(sorted(counts)):
            algorithm = ["ring", "direct"][(index + ranks) % 2]
            program = all_reduce(ranks, count, dtype, algorithm=algorithm, chunk_bytes=CHUNK)
            result = session.run(program)
            assert (result.wrong, result.retransmits) == (0, 0), (algorithm, count)
            assert [len(output) for output in result.outputs[0]] == [count] * ranks


def test_8_mib_on_4_ranks_runs_at_line_rate():
    result = run_program(all_reduce(4, 4 << 20, DType.BF16))
    assert result.wrong == 0
    assert 94 <= result.busbw < SLICE.link_payload_gb_per_s
    assert result.bottleneck == "scale-up links"
    assert result.counters["nic.rnr_naks_sent"] == 0


def test_a_program_larger_than_context_ram_streams_from_memory():
    program = all_reduce(2, 75_000, algorithm="ring", chunk_bytes=128)
    assert len(image(program, 0).data) > SLICE.chip.engine.context_ram_bytes
    assert run_program(program).wrong == 0


@pytest.mark.parametrize("op", [ReduceOp.SUM, ReduceOp.MAX])
def test_memory_ports_may_overtake_each_other(op):
    program = all_reduce(3, 20_011, op=op, chunk_bytes=4096)
    assert run_program(program, options=RtlOptions(memory_jitter=900)).wrong == 0


def test_threads_do_not_change_a_cycle():
    program = all_reduce(3, 30_000, algorithm="ring")
    one, three = (run_program(program, options=RtlOptions(threads=n)) for n in (1, 3))
    assert one.cycles == three.cycles
    assert one.counters == three.counters


def test_two_engines_and_two_nics_share_the_work():
    system = override_system(
        SLICE, {"chip.engines": 2, "chip.nics_per_chiplet": 2, "network.scale_up_nics": 2}
    )
    with RtlSession(system, 3) as session:
        for algorithm in ("ring", "direct"):
            result = session.run(all_reduce(3, 300_007, system=system, algorithm=algorithm))
            assert result.wrong == 0
        assert result.busbw > SLICE.link_payload_gb_per_s
        counters = session.cluster.run(session.driver.read_counters())
    for (_, kind, _), block in counters.items():
        assert block["reduced_bytes" if kind == "engine" else "tx_payload_bytes"] > 0


def test_the_fpga_system_reduces_too(tmp_path):
    options = RtlOptions(waves=Waves(path=tmp_path / "run.fst", cycles=range(1)))  # one build less
    result = run_program(all_reduce(3, 9001, DType.FP16, system=FPGA), options=options)
    assert (result.wrong, result.retransmits) == (0, 0)


def test_scapy_agrees_with_every_frame(tmp_path):
    pcap = tmp_path / "run.pcap"
    result = run_program(all_reduce(3, 9001, DType.BF16), options=RtlOptions(pcap=pcap))
    frames = rdpcap(str(pcap))
    assert len(frames) == result.counters["nic.tx_packets"] + result.counters["nic.acks_sent"]
    times = [frame.time for frame in frames]
    assert times == sorted(times)
    assert 0 < times[-1] - times[0] < result.time_us / 1e6
    for frame in frames:
        rebuilt = frame.copy()
        rebuilt[BTH].icrc = None
        del rebuilt["IP"].chksum
        assert bytes(Ether(bytes(rebuilt))) == frame.original
        assert len(bytes(frame["UDP"].payload)) % 4 == 0


def test_the_timeline_has_every_wqe_within_the_run():
    program = all_reduce(3, 30_000)
    result = run_program(program, trace=True)
    issued, completed = result.timeline
    assert (issued > 0).all()
    assert (issued <= completed).all()
    assert result.cycles - 300 < completed.max() < result.cycles
    for first, count in program.subgraphs[["first", "count"]].tolist():
        assert (np.diff(issued[first : first + count]) > 0).all()


def test_waves_hold_one_window_of_one_rank(tmp_path):
    program, sizes = all_reduce(2, 3000, system=FPGA), []
    for cycles in (range(10), range(1 << 40)):
        waves = Waves(path=tmp_path / "run.fst", rank=1, cycles=cycles)
        assert run_program(program, options=RtlOptions(waves=waves)).wrong == 0
        sizes.append(waves.path.stat().st_size)
    assert 0 < 2 * sizes[0] < sizes[1]


def test_a_link_is_in_use_in_either_direction():
    """A gather's root sends only ACKs, and a scatter's receives only those."""
    for kind in (Kind.GATHER, Kind.SCATTER):
        result = run_program(compile_program(Collective.of_size(kind, 5, 3 << 20), SLICE))
        assert result.bottleneck == "scale-up links"
        assert 0.85 < result.utilisation["scale-up links"] <= 1
