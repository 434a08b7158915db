import gzip
import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MTIA300
from rtl.spec.wqe import DType
from sim.baseline.system import H100
from sim.workloads import _archives, load_workload, replay
from tests.workloads.traces import SAMPLES, call, needs_samples, trace

CASES = Path(__file__).with_name("trace_cases")
both_schemas = pytest.mark.parametrize("schema", ["1.0.1", "1.1.0-chakra.0.0.4"])
SPLITS = np.array([[1, 2, 3], [0, 5, 6], [7, 8, 0]])


def exchange(rank, splits=SPLITS, row=1):
    sent, got = splits[rank].tolist(), splits[:, rank].tolist()
    return call("all_to_allv", sum(sent) * row, out=sum(got) * row, splits=(sent, got))


@pytest.fixture
def folder(tmp_path):
    def write(world, calls_of, ranks=None, **options):
        (tmp_path / "run").mkdir(exist_ok=True)
        for rank in ranks or range(world):  # the names must not be what gives the ranks
            text = trace(rank, world, calls_of(rank), **options)
            (tmp_path / "run" / f"{9 - rank}.json").write_bytes(text)
        return tmp_path / "run"

    return write


def collectives(path, **options):
    return [step.collective for step in load_workload(path, **options).steps]


@needs_samples
def test_the_dlrm_sample_gives_eight_collectives_with_their_real_splits(tmp_path):
    workload = load_workload(SAMPLES / "pytorch-et" / "dlrm_pytorch_et.tar.gz")
    found = [step.collective for step in workload.steps]
    v, even, reduce = Kind.ALL_TO_ALL_V, Kind.ALL_TO_ALL, Kind.ALL_REDUCE
    assert [each.kind for each in found] == [v, even, v, v, reduce, v, reduce, reduce]
    assert [each.count for each in found if each.kind is reduce] == [394241, 112, 226960]
    assert found[3].splits == ((96, 224, 288, 1664, 592, 96, 192, 240),) * 8
    assert [(each.name, each.count) for each in workload.skipped] == [("wait", 5)]
    assert (workload.ranks, workload.notes) == (8, ())
    assert all(op.time_us > 0 for op in replay(workload, MTIA300).ops)

    with tarfile.open(SAMPLES / "pytorch-et" / "dlrm_pytorch_et.tar.gz") as archive:
        (tmp_path / "one").write_bytes(archive.extractfile("dlrm_pytorch_et/dlrm_eg_3.json").read())
    assert collectives(tmp_path / "one") == found


@needs_samples
def test_the_resnet_sample_accounts_for_all_27_records():
    workload = load_workload(SAMPLES / "pytorch-et" / "resnet_2gpu_et.json.gz")
    found = [step.collective for step in workload.steps]
    assert [each.kind for each in found] == ([Kind.BROADCAST] * 2 + [Kind.ALL_REDUCE] * 5) * 3
    assert sum(each.count for each in found[2:7]) == 25_557_032  # the parameters of ResNet-50
    assert (workload.ranks, [each.count for each in workload.skipped]) == (2, [6])
    assert replay(workload, MTIA300).total_us > 0


@both_schemas
def test_each_collective_keeps_its_size_type_and_root(folder, schema):
    def calls(rank):
        return [
            call("allreduce", 10, dtype="c10::BFloat16"),
            call("_allgather_base", 10, out=30),
            call("reduce_scatter_tensor_coalesced", 30, out=10),
            call("broadcast", 10, dtype="long", root=2),
            call("scatter", 30 * (rank == 1), out=10, root=1),
            call("all_to_all", 30),
            exchange(rank, row=16),
            call("barrier"),
        ]

    def wanted(kind, **fields):
        return Collective(kind=kind, group=range(3), **fields)

    assert collectives(folder(3, calls, schema=schema)) == [
        wanted(Kind.ALL_REDUCE, count=10, dtype=DType.BF16),
        wanted(Kind.ALL_GATHER, count=10),
        wanted(Kind.REDUCE_SCATTER, count=10),
        wanted(Kind.BROADCAST, count=80, dtype=DType.UINT8, root=2),
        wanted(Kind.SCATTER, count=10, root=1),
        wanted(Kind.ALL_TO_ALL, count=10),
        wanted(Kind.ALL_TO_ALL_V, splits=SPLITS * 16),
        wanted(Kind.BARRIER),
    ]


def halves_then_all(rank):
    return [call("allreduce", 4 + rank % 2, group=range(rank % 2, 4, 2)), call("allreduce", 8)]


def test_subgroups_keep_their_ranks(folder):
    found = [(each.group, each.count) for each in collectives(folder(4, halves_then_all))]
    assert found == [((0, 2), 4), ((1, 3), 5), ((0, 1, 2, 3), 8)]


def test_a_subgroup_whose_ranks_are_not_recorded_is_skipped(folder):
    workload = load_workload(folder(4, halves_then_all, schema="1.0.1"))
    assert [step.collective.count for step in workload.steps] == [8]
    assert "which ranks" in workload.skipped[0].reason


def test_what_is_skipped_is_counted_and_explained(folder):
    calls = [call("allreduce", 2), *(call("send", n, root=-1) for n in (1, 2)), call("shuffle", 5)]
    workload = load_workload(folder(3, lambda rank: calls))
    assert {each.name: each.count for each in workload.skipped} == {"send": 2, "shuffle": 1}
    assert workload.warnings == (
        "The times leave out 2 x send (30.0% of the bytes), because the trace does not say who is "
        "at its other end.",
        "The times leave out 1 x shuffle (50.0% of the bytes), because HCCL has no such "
        "collective.",
    )


def test_calls_keep_each_rank_s_order_though_ranks_make_different_numbers():
    done = replay(load_workload(CASES / "order"), H100)
    assert [op.step.collective.group for op in done.ops] == [
        *[(0, 1)] * 4,
        (0, 1, 2, 3),
        *[(2, 3)] * 4,
    ]
    assert done.total_us == pytest.approx(sum(op.time_us for op in done.ops))


def on_two(kind, **fields):
    return Collective(kind=kind, group=(0, 1), **fields)


@pytest.mark.parametrize(
    ("case", "before"),
    [
        ("schema-1.0.2", []),
        ("uneven-list-all-to-all", [on_two("all_to_all_v", splits=[[10, 70], [20, 30]])]),
        ("uneven-all-gather", [on_two("all_to_all_v", splits=[[100, 100], [300, 300]])]),
        (
            "single-names",
            [
                on_two("all_gather", count=1 << 20),
                on_two("reduce_scatter", count=1 << 20),
                on_two("all_to_all", count=1 << 19),
            ],
        ),
    ],
)
def test_each_spelling_of_a_collective_is_read(case, before):
    workload = load_workload(CASES / case)
    assert collectives(CASES / case) == [*before, on_two("all_reduce", count=1024)]
    assert workload.warnings == ()


def test_an_uneven_reduce_scatter_sends_each_rank_its_share(folder):
    path = folder(2, lambda rank: [call("reduce_scatter", 400, out=(100, 300)[rank])])
    assert collectives(path) == [on_two("all_to_all_v", splits=[[100, 300]] * 2)]


def test_sends_meet_their_receives_even_if_both_ranks_send_first(folder):
    def calls(rank):
        return [call("send", 4 + rank, root=1 - rank), call("recv", 5 - rank, root=1 - rank)]

    ops = replay(load_workload(folder(2, calls)), H100).ops
    assert [(op.is_send, op.step.collective.group, op.as_json()["bytes"]) for op in ops] == [
        (True, (0, 1), 16),
        (True, (1, 0), 20),
    ]


@needs_samples
def test_the_sample_of_schema_1_0_2_has_ten_collectives():
    found = collectives(SAMPLES / "pytorch-et" / "1.0.2-chakra.0.0.4.tgz")
    assert found == [on_two("all_gather", count=1)] * 10


def test_untraced_ranks_are_filled_in_and_noted(folder):
    splits = np.outer([1, 4, 3, 2], [5, 1, 0, 2])
    workload = load_workload(folder(4, lambda rank: [exchange(rank, splits)], ranks=[1]))
    assert np.array_equal(workload.steps[0].collective.splits, splits)
    assert any("estimated" in note for note in workload.notes)


def test_a_rank_that_keeps_little_does_not_inflate_the_estimate(folder):
    splits = np.array([[1, 900, 900], [900, 1, 900], [900, 900, 1]])
    (found,) = collectives(folder(3, lambda rank: [exchange(rank, splits)], ranks=[0]))
    assert np.max(found.splits) == 900


def test_an_old_trace_may_need_the_number_of_ranks(folder):
    path = folder(8, lambda rank: [call("allreduce", 4)], ranks=[5], schema="1.0.1")
    with pytest.raises(HcclError, match="give --ranks"):
        load_workload(path)
    assert load_workload(path, ranks=8).ranks == 8


@pytest.mark.parametrize(
    ("calls_of", "cause"),
    [
        (lambda rank: [call("allreduce", 4 + rank)], "rank 0 has all_reduce of 4 .* rank 1 has"),
        (lambda rank: [exchange(rank, SPLITS + rank)], "the splits disagree"),
        (lambda rank: [call("mix", 4)], "no collective that can be replayed\n  1 x mix"),
        (lambda rank: [call("allreduce", -4)], "node 3 does not follow schema"),
    ],
)
def test_traces_that_make_no_sense_are_refused(folder, calls_of, cause):
    with pytest.raises(HcclError, match=cause):
        load_workload(folder(3, calls_of))


def test_two_traces_of_one_rank_are_refused(folder):
    path = folder(3, lambda rank: [exchange(rank)])
    shutil.copy(path / "9.json", path / "again.json")
    with pytest.raises(HcclError, match="both of rank 0"):
        load_workload(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (trace(0, 2, [], schema="2.0.0"), "unknown schema '2.0.0'"),
        (trace(0, 2, [])[:-9], "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"events": []}', "no execution trace"),
        (b'{"traceEvents": []}', "no collective"),
        (b'{"schema": "1.0.1"}', "lacks 'nodes'"),
    ],
)
def test_a_file_that_is_no_known_trace_is_refused(tmp_path, text, cause):
    (tmp_path / "t.json").write_bytes(text)
    with pytest.raises(HcclError, match=cause):
        load_workload(tmp_path / "t.json")


@both_schemas
def test_no_wrong_value_in_a_trace_gives_a_traceback(tmp_path, schema):
    rng, refused = random.Random(1), 0
    for _ in range(400):
        document = json.loads(trace(1, 3, [exchange(1), call("broadcast", 4, root=0)], schema))
        holder, key = document, "nodes"
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.9:
            holder, key = (
                inner,
                rng.choice(list(inner if isinstance(inner, dict) else range(len(inner)))),
            )
        holder[key] = rng.choice([None, -1, 0, 1.5, 1e999, 10**30, "x", [], [[]], {}])
        (tmp_path / "t.json").write_text(json.dumps(document))
        try:
            load_workload(tmp_path / "t.json")
        except HcclError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_reads_as_its_folder_and_damage_is_found(folder, tmp_path, form):
    path = folder(3, lambda rank: [exchange(rank)])
    (path / "._9.json").write_bytes(b"\0\5\26\7")
    (path / "8.json.gz").write_bytes(gzip.compress((path / "8.json").read_bytes()))
    (path / "8.json").unlink()
    archive = Path(shutil.make_archive(tmp_path / "packed", form, path))
    before = set(tmp_path.rglob("*"))
    assert collectives(archive) == collectives(path)
    assert np.array_equal(collectives(archive)[0].splits, SPLITS)
    assert set(tmp_path.rglob("*")) == before

    whole = archive.read_bytes().rstrip(b"\0")
    for length in (20, 512 if form == "tar" else 100, len(whole) // 2, len(whole) - 5):
        archive.write_bytes(whole[:length])
        with pytest.raises(HcclError, match="cut short"):
            load_workload(archive)


def test_a_bad_header_does_not_pass_for_the_end_of_an_archive(folder, tmp_path):
    path = Path(shutil.make_archive(tmp_path / "a", "tar", folder(3, lambda r: [exchange(r)])))
    path.write_bytes(path.read_bytes().replace(b"9.json", b"X.json"))
    with pytest.raises(HcclError, match="damaged"):
        load_workload(path)


@pytest.mark.parametrize(
    ("name", "limit"), [("a.json", "MAX_TRACE_BYTES"), ("a.bin", "MAX_TOTAL_BYTES")]
)
def test_an_archive_is_held_to_its_limits(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(_archives, limit, 100_000)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = 200_000
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    with pytest.raises(HcclError, match="limit of 100,000 bytes"):
        load_workload(tmp_path / "a.tgz")


def test_a_small_file_that_swells_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(_archives, "FREE_BYTES", 1000)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b" " * 4_000_000))
    with pytest.raises(HcclError, match="limit of 500 times its size"):
        load_workload(tmp_path / "t.json.gz")


@pytest.mark.parametrize("form", ["", "tar", "zip"])
def test_too_many_files_are_refused(folder, tmp_path, monkeypatch, form):
    monkeypatch.setattr(_archives, "MAX_FILES", 2)
    path = folder(3, lambda rank: [exchange(rank)])
    with pytest.raises(HcclError, match="limit of 2 files"):
        load_workload(shutil.make_archive(tmp_path / "a", form, path) if form else path)


def test_too_many_exchanges_are_refused_before_their_splits_are_built(folder):
    wide = call("all_to_allv", 4096, splits=([1] * 4096, [1] * 4096))
    with pytest.raises(HcclError, match="limit of 67,108,864 pairs"):
        load_workload(folder(4096, lambda rank: [wide] * 5, ranks=[0]))


def test_the_sample_of_two_ranks_is_replayed_and_warns_of_what_it_guesses():
    workload = load_workload(Path(__file__).with_name("two_ranks"))
    assert [step.collective for step in workload.steps] == [
        Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=1024, dtype=DType.BF16),
        Collective(kind=Kind.ALL_TO_ALL_V, group=(0, 1), splits=((80, 560), (160, 240))),
        Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=2, dtype=DType.INT32),
    ]
    assert {each.name for each in workload.skipped} == {"wait"}
    done = replay(workload, MTIA300)
    assert done.total_us == sum(op.time_us for op in done.ops) > 0
    assert done.warnings[0] == (
        "For 1 call (0.2% of the bytes), the hardware cannot reduce int64, so as many bytes of "
        "int32 are timed."
    )
    assert "leave out all compute" in done.warnings[1]
