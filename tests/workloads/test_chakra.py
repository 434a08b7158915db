import json
import random

import pytest

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from sim.baseline.system import H100
from sim.workloads import load_workload, replay
from tests.workloads.traces import SAMPLES, needs_samples

COMPUTE, SEND, RECEIVE, COLLECTIVE = 4, 5, 6, 7
EXAMPLES = SAMPLES / "chakra" / "astra-sim-examples.tar.gz"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    """Protobuf's wire format, by hand."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    raw = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(raw)) + raw


def node(number, kind, after=(), time_us=0, **attributes):
    raw = field(1, number) + field(2, f"n{number}") + field(3, kind) + field(7, time_us)
    raw += b"".join(field(5, each) for each in after)
    for name, value in attributes.items():
        raw += field(10, field(1, name) + field(29 if isinstance(value, str) else 9, value))
    return raw


def write(folder, world, nodes_of):
    for rank in range(world):
        messages = [field(1, "0.0.4"), *nodes_of(rank)]
        (folder / f"job.{rank}.et").write_bytes(b"".join(varint(len(m)) + m for m in messages))
    return folder / "job"


def test_dependencies_decide_what_overlaps(tmp_path):
    def nodes(rank):
        return [
            node(4, COMPUTE, [2, 3], 50),
            node(1, COMPUTE, [], 100 + 200 * rank),
            node(2, COLLECTIVE, [1], 400, comm_type=0, comm_size=4096),
            node(3, COMPUTE, [1], 150),
        ]

    done = replay(load_workload(write(tmp_path, 2, nodes)), H100, engine="recorded")
    assert (done.total_us, done.compute_us, done.waiting_us) == (300 + 400 + 50, 400, 100)


def test_compute_with_no_time_is_timed_by_its_operations(tmp_path):
    def nodes(rank):
        return [node(1, COMPUTE, num_ops=10**12), node(2, COLLECTIVE, [1], comm_type=9)]

    done = replay(load_workload(write(tmp_path, 2, nodes)), H100)
    assert done.compute_us == pytest.approx(1e12 / 989e6, rel=0.5)


def test_a_receive_waits_for_the_send_with_its_tag(tmp_path):
    sender = [
        node(1, SEND, [], 10, comm_dst=1, comm_size=8, comm_tag=5),
        node(2, COMPUTE, [1], 100),
        node(3, SEND, [2], 10, comm_dst=1, comm_size=24, comm_tag=6),
    ]
    receiver = [
        node(1, RECEIVE, comm_src=0, comm_size=24, comm_tag=6),
        node(2, COMPUTE, [1], 1000),
        node(3, RECEIVE, [2], comm_src=0, comm_size=8, comm_tag=5),
    ]
    workload = load_workload(write(tmp_path, 2, [sender, receiver].__getitem__))
    assert [step.collective.splits[0][1] for step in workload.steps] == [8, 24]
    assert replay(workload, H100, engine="recorded").total_us == 10 + 100 + 10 + 1000


def test_groups_come_from_their_file_or_else_from_the_ranks_that_use_them(tmp_path):
    write(
        tmp_path, 4, lambda r: [node(1, COLLECTIVE, comm_type=2, comm_size=8, pg_name=f"{r % 2}")]
    )
    assert [step.collective.group for step in load_workload(tmp_path).steps] == [(0, 2), (1, 3)]
    (tmp_path / "groups.json").write_text(json.dumps({"0": [0, 2, 4], "1": [1, 3, 5]}))
    found = [step.collective.group for step in load_workload(tmp_path).steps]
    assert found == [(0, 2, 4), (1, 3, 5)]


def test_a_cycle_is_refused(tmp_path):
    path = write(tmp_path, 1, lambda rank: [node(1, COMPUTE, [2]), node(2, COMPUTE, [1])])
    with pytest.raises(HcclError, match="node 1 waits for a cycle"):
        load_workload(path)


def test_no_damage_gives_a_traceback(tmp_path):
    def nodes(rank):
        return [
            node(1, COLLECTIVE, comm_type=0, comm_size=4096, pg_name="0"),
            node(2, SEND, [1], comm_dst=1 - rank, comm_size=8),
            node(3, RECEIVE, [2], comm_src=1 - rank, comm_size=8),
        ]

    write(tmp_path, 2, nodes)
    whole, rng, refused = (tmp_path / "job.1.et").read_bytes(), random.Random(1), 0
    for _ in range(300):
        raw = bytearray(whole[: rng.randrange(1, 4 * len(whole))])
        raw[rng.randrange(len(raw))] = rng.randrange(256)
        (tmp_path / "job.1.et").write_bytes(raw)
        try:
            load_workload(tmp_path)
        except HcclError:
            refused += 1
    assert refused > 50


@needs_samples
def test_the_real_sample_has_seven_collectives_beside_its_compute():
    workload = load_workload(SAMPLES / "chakra" / "feeder_tests_trace.tar.gz", ranks=8)
    found = [step.collective for step in workload.steps]
    assert [each.kind for each in found] == [Kind.BROADCAST] * 2 + [Kind.ALL_REDUCE] * 5
    assert sum(each.count for each in found[2:]) == 25_557_032  # the parameters of ResNet-50
    assert (len(workload.nodes), workload.ranks) == (3664, 8)


@needs_samples
def test_each_job_of_the_examples_of_astra_sim_is_read():
    with pytest.raises(HcclError, match="holds 13 jobs") as refusal:
        load_workload(EXAMPLES)
    ring, *others = map(load_workload, str(refusal.value).split("\n  ")[1:])
    found = [step.collective for workload in others for step in workload.steps]
    assert sorted((each.kind, each.members) for each in found) == [
        (kind, ranks)
        for kind in ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")
        for ranks in (4, 8, 16)
    ]
    assert {each.input_count(0) * each.element_bytes for each in found} == {1 << 20}
    ops = replay(ring, H100).ops
    assert [op.is_send for op in ops] == [True] * 8 * 14
    assert max(op.end_us for op in ops) >= 14 * min(op.time_us for op in ops)
