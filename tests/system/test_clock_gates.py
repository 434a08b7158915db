"""Stopping the clocks of quiet units changes no cycle, frame or counter."""

import random

import pytest

from hccl_compiler import Collective, Kind, ProgramBuilder, compile_program
from hccl_compiler.graph import Graph, compile_graph
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType
from sim.fabric import Impairments
from sim.host.diagnosis import DeviceFault
from sim.native.session import RtlOptions, RtlSession

# A small switch buffer shortens the ACK timeout, and so the runs that wait for it.
NEAR = {"network.switch_buffer_bytes": 200_000}


def collective(system, ranks, count, kind=Kind.ALL_REDUCE, **options):
    asked = Collective(kind=kind, group=tuple(range(ranks)), count=count, dtype=DType.BF16)
    return compile_program(asked, system, **options)


def observe(programs, pcap, **options):
    """Runs the programs with seeded pauses between, and gives all that can be seen of them."""
    seen, pauses = [], random.Random(1)
    system, ranks = programs[0].system, programs[0].ranks
    with RtlSession(system, ranks, options=RtlOptions(pcap=pcap, threads=1, **options)) as session:
        cluster = session.cluster
        for program in programs:
            cluster.run(cluster.idle(pauses.randrange(3000)))
            try:
                result = session.run(program, trace=True)
                assert result.wrong == 0
                seen.append((result.cycles, [times.tolist() for times in result.timeline]))
            except DeviceFault as fault:
                seen.append(str(fault))
            seen.append((cluster.cycle, cluster.run(session.driver.read_counters())))
        totals = {}
        for (_, kind, _), counters in seen[-1][1].items():
            for name, count in counters.items():
                totals[f"{kind}.{name}"] = totals.get(f"{kind}.{name}", 0) + count
    return seen, pcap.read_bytes(), totals


@pytest.fixture
def both_ways(tmp_path):
    """Asserts that gated and open clocks agree, and gives the totals of the counters."""

    def run(programs, **options):
        gated = observe(programs, tmp_path / "gated.pcap", **options)
        opened = observe(programs, tmp_path / "open.pcap", open_gates=True, **options)
        assert gated[0] == opened[0]
        assert gated[1] == opened[1]
        return gated[2]

    return run


def test_on_a_bad_network_with_timers_running(both_ways):
    system = override_system(SLICE, NEAR)
    programs = [
        collective(system, 3, 40_001, algorithm="ring", chunk_bytes=8192),
        collective(system, 3, 7, Kind.ALL_TO_ALL),
        collective(system, 3, 30_003, algorithm="direct"),
    ]
    bad = Impairments(loss=0.04, duplication=0.1, reordering=0.05, corruption=0.02)
    totals = both_ways(programs, impairments=bad, memory_jitter=300)
    for name in ("timeouts", "sequence_naks_sent", "rx_duplicates", "rx_bad_icrc"):
        assert totals[f"nic.{name}"] > 0


def test_paused_by_slow_memory(both_ways):
    system = override_system(SLICE, NEAR | {"memory.hbm.gb_per_s": 30})
    programs = [collective(system, 4, 150_000, Kind.GATHER), collective(system, 4, 9001)]
    totals = both_ways(programs)
    assert totals["nic.pauses_sent"] > 0
    assert totals["nic.tx_paused_cycles"] > 0


def test_with_streams_that_end_and_streams_that_are_aborted(both_ways):
    failing = ProgramBuilder(SLICE, 2)
    flag = failing.buffer("flag", 4, initial=b"").address
    for stream in (1, 2, 3):
        failing.packet(0, stream, stream=stream, after=[1] * (stream == 3))
    failing.packet(0, 4, task=failing.task("long", cycles=3000))
    failing.subgraph(0, packet=1).wait(flag, 1)
    failing.subgraph(0, packet=2).add(0)
    graph = Graph(SLICE, 2)
    first = graph.all_reduce(graph.input("x", 300), stream="a")
    graph.compute("work", time_us=1, stream="b")
    graph.all_gather(first, stream="c")
    both_ways([compile_graph(graph), failing.build(), compile_graph(graph)])


def test_while_engines_wait_for_counts(both_ways):
    asked = Collective(kind=Kind.ALL_TO_ALL_V, group=(0, 1, 2), capacity=5000)
    both_ways([compile_program(asked, SLICE)] * 2, memory_jitter=300)


def test_with_a_late_receiver_a_fault_and_a_recovery(both_ways):
    late = ProgramBuilder(SLICE, 2)
    data = late.buffer("data", 1 << 19, initial=b"")
    near, far = late.connect(0, 1)
    late.subgraph(0).send(near, data.address, 100)
    receiver = late.subgraph(1)
    copied = receiver.copy(data.address, data.address + (1 << 18) + 1, (1 << 18) - 1)
    receiver.recv(
        far,
        data.address,
        100,
        after=receiver.copy(data.address, data.address + (1 << 18), 1 << 18, after=copied),
    )

    too_long = ProgramBuilder(SLICE, 2)
    data = too_long.buffer("data", 1 << 16, initial=b"")
    near, far = too_long.connect(0, 1)
    too_long.subgraph(0).send(near, data.address, 1 << 16)
    too_long.subgraph(1).recv(far, data.address, 100)

    good = collective(SLICE, 2, 3001)
    totals = both_ways([good, late.build(), good, too_long.build(), good])
    assert totals["nic.rnr_naks_sent"] > 0
    assert totals["nic.fatal_naks_sent"] > 0


def test_on_full_chips_whose_nics_and_engines_mostly_rest(both_ways):
    totals = both_ways([collective(MTIA300, 2, 2048), collective(MTIA300, 2, 400_001)])
    assert totals["engine.polls"] > 0


def test_when_repeated_acks_outlast_the_last_request(both_ways):
    builder = ProgramBuilder(override_system(SLICE, NEAR), 2)
    data = builder.buffer("data", 4096, initial=b"")
    end, _ = builder.connect(0, 1)
    sender, region = builder.subgraph(0), builder.region(data)
    for _ in range(48):
        sender.write(end, data.address, data.address, 4, region)
    bad = Impairments(loss=0.1, duplication=0.9, reordering=0.5)
    totals = both_ways([builder.build()] * 6, impairments=bad)
    assert totals["nic.rx_stray_responses"] > 0
