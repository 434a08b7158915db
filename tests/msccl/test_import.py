import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl import MAX_FILE_BYTES, import_msccl
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from tests.msccl.files import assert_right, sample_files, step, two_gpus
from tests.readers.saved import saved_in_every_way

ALL_REDUCE = two_gpus("allreduce", 1, lambda _, peer: [(peer, peer, [step("s"), step("rrc")])])


@sample_files
def test_sample_algorithms_are_proved_and_give_the_right_result(path):
    assert_right(import_msccl(path, SLICE, size=30_000))


@sample_files
def test_an_inbox_too_large_to_double_is_granted(path):
    def inbox_bytes(program):
        return next(buffer.bytes for buffer in program.buffers if buffer.name == "inbox")

    doubled = inbox_bytes(import_msccl(path, SLICE, size=300_000, verify=False))
    small = override_system(SLICE, {"memory.hbm.bytes": 15 * doubled})
    program = import_msccl(path, small, size=300_000)
    assert inbox_bytes(program) == doubled // 2
    assert_right(program)


@sample_files
def test_sample_algorithms_use_every_engine_and_cross_racks(path):
    program = import_msccl(path, override_system(MTIA300, {"network.rack_size": 1}), size=1 << 20)
    assert set(program.connections["nic"]) <= {8, 9}
    blocks = max(np.bincount(program.subgraphs["rank"] * 2 + program.subgraphs["packet"]))
    assert program.subgraphs["engine"].max() == min(16, blocks) - 1


@pytest.mark.parametrize("inplace", [0, 1])
@pytest.mark.parametrize(
    ("coll", "chunks", "steps"),
    [
        ("reducescatter", 2, lambda r, p: [step("s", f"i{p}"), step("rrc", f"i{r}")]),
        ("reduce_scatter", 2, lambda r, p: [step("s", f"i{p}"), step("rrc", f"i{r}")]),
        (
            "allgather",
            2,
            lambda r, p: [step("s"), step("cpy", "i0", f"o{r}"), step("r", "i0", f"o{p}")],
        ),
        ("broadcast", 1, lambda r, p: [step("r")] if r else [step("s"), step("cpy")]),
        ("reduce", 1, lambda r, p: [step("s")] if r else [step("rrc")]),
        ("gather", 2, lambda r, p: [step("s")] if r else [step("cpy"), step("r", "i0", "o1")]),
        ("scatter", 2, lambda r, p: [step("r")] if r else [step("s", "i1"), step("cpy")]),
    ],
)
def test_every_collective_of_both_dialects_runs_in_and_out_of_place(
    load, coll, chunks, steps, inplace
):
    program = load(two_gpus(coll, chunks, lambda r, p: [(p, p, steps(r, p))], inplace=inplace))
    assert program.operations[0].collective.in_place == bool(inplace)
    assert_right(program)


def test_a_block_may_overwrite_what_another_sent_once_the_peer_has_answered(load):
    def blocks(rank, peer):
        if rank:
            return [(peer, peer, [step("rrcs")])]
        return [(peer, -1, [step("s")]), (-1, peer, [step("r")])]

    assert_right(load(two_gpus("allreduce", 1, blocks, inplace=1)))


def test_a_chunk_may_be_longer_than_a_wqe(load):
    assert load(ALL_REDUCE, size=2**32 + 4).wqes["length"].max() == 2**31


@saved_in_every_way
def test_the_encoding_and_line_ends_do_not_matter(load, save):
    program = load(save(f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- note -->\n{ALL_REDUCE}'))
    assert program.operations[0].algorithm == "é"
    assert program.wqes.tobytes() == load(ALL_REDUCE).wqes.tobytes()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("</algo>", "", "bad XML"),
        ("<algo", '<!DOCTYPE a [<!ENTITY x "y">]><algo', "entities are not expanded"),
        ("<step", "<tb", "line 4: <tb> is out of place"),
        ('"allreduce"', '"custom"', "line 1: <algo> has coll='custom'; supported are"),
        ('ngpus="2"', 'ngpus="3"', "but 2 <gpu> elements"),
        ('<gpu id="1"', '<gpu id="0"', "repeats id=0 of line 2"),
        ('send="1"', 'send="0"', "its own GPU"),
        ('send="1"', 'send="-1"', "line 4: <step> needs a peer"),
        ('type="s"', 'type="ra"', "line 4: <step> has type='ra'"),
        ('type="s"', 'type="nop"', "deadlock: gpu 0 never sends"),
        ('type="rrc"', 'type="nop"', "gpu 0 never receives"),
        ('cnt="1"', 'cnt="2"', "sends 2 chunks, but line 11"),
        ('cnt="1"', 'cnt="one"', "cnt='one'"),
        ('cnt="1"', "", "has no cnt"),
        ('srcoff="0"', 'srcoff="1"', "line 4 .* of buffer i, which has 1"),
        ('depid="-1" deps="-1"', 'depid="0" deps="2"', "deps='2'"),
        ('depid="-1" deps="-1"', 'depid="0" deps="1"', r"line 4 \(gpu 0, tb 0, step 0\): deadlock"),
        ('type="rrc"', 'type="r"', r"line 5 \(gpu 0, tb 0, step 1\): wrong result"),
    ],
)
def test_a_bad_file_is_refused_by_line(load, old, new, complaint):
    with pytest.raises(HcclError, match=complaint):
        load(ALL_REDUCE.replace(old, new, 1))


def test_a_missing_dependency_is_a_race(load):
    def algorithm(after):
        exchange, add = [step("s"), step("r")], [step("re", after=after)]
        return two_gpus("allreduce", 1, lambda _, p: [(p, p, exchange), (-1, -1, add)])

    assert_right(load(algorithm((0, 1))))
    with pytest.raises(HcclError, match="data race"):
        load(algorithm((0, 0)))


def test_what_the_file_cannot_do_is_refused(load):
    with pytest.raises(HcclError, match="does not run in place"):
        load(ALL_REDUCE, count=4, in_place=True)
    with pytest.raises(HcclError, match="multiple of 2"):
        load(two_gpus("allgather", 4, lambda *_: []), count=3)
    with pytest.raises(HcclError, match="does not fit"):
        load(ALL_REDUCE, size=1 << 40)
    with pytest.raises(HcclError, match="larger than the limit"):
        load(b" " * (MAX_FILE_BYTES + 1))


def test_a_comment_may_hold_what_rccl_allows(load):
    with pytest.raises(HcclError, match="line 6: <step> has type"):
        load("<!-- -------\n  a -- b <algo>\n-->" + ALL_REDUCE.replace('"s"', '"x"', 1))


@pytest.mark.parametrize("text", ["", "<!-- never ends"])
def test_a_file_with_no_element_is_refused(load, text):
    with pytest.raises(HcclError, match="bad XML"):
        load(text)


def test_a_limit_is_met_while_the_file_is_being_read(load):
    with pytest.raises(HcclError, match="line 1: <tb> has more than the limit of 4,096 <step>s"):
        load("<algo><gpu><tb>" + "<step/>" * 4097 + "<not even XML")


def test_too_many_wqes_are_refused_before_any_is_made(tmp_path, monkeypatch):
    path = tmp_path / "algorithm.xml"
    path.write_text(two_gpus("allreduce", 1, lambda *_: [(-1, -1, [step("cpy")] * 20)]))
    vast = override_system(SLICE, {"memory.hbm.bytes": 1 << 60})
    monkeypatch.delattr(ProgramBuilder, "subgraph")
    with pytest.raises(HcclError, match="more than the limit of 4,194,304 WQEs"):
        import_msccl(path, vast, size=1 << 48)
