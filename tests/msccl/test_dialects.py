"""The habits of msccl-tools' solver and of RCCL, in which their files differ."""

import numpy as np
import pytest

from hccl_compiler import DType, HcclError, Kind, import_msccl
from hccl_compiler.system import SLICE
from sim.jobs.request import Request
from sim.reference.engine import run_reference
from tests.msccl.files import OURS, algorithm, assert_right, step, two_gpus

ROOTED = [Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER]


def star(kind, root, share, ranks=3):
    """The root has one block for each other GPU, and each block of data is `share` chunks."""

    def move(type_, source="i0", destination="o0", **fields):
        return step(type_, source, destination, count=share, **fields)

    others, gpus = [rank for rank in range(ranks) if rank != root], []
    for rank in range(ranks):
        if rank != root:
            spreads = kind in (Kind.BROADCAST, Kind.SCATTER)
            gpus.append([(-1, root, [move("r")]) if spreads else (root, -1, [move("s")])])
        elif kind is Kind.REDUCE:  # as the solver does it, in the input
            sums = [
                (-1, peer, [move("rrc", "i0", "i0", after=(number - 1, 0))])
                for number, peer in enumerate(others)
            ]
            gpus.append([*sums, (-1, -1, [move("cpy", after=(len(others) - 1, 0))])])
        elif kind is Kind.GATHER:
            blocks = [(-1, peer, [move("r", "i0", f"o{peer * share}")]) for peer in others]
            gpus.append([*blocks, (-1, -1, [move("cpy", "i0", f"o{root * share}")])])
        else:
            stride = share * (kind is Kind.SCATTER)
            blocks = [(peer, -1, [move("s", f"i{peer * stride}")]) for peer in others]
            gpus.append([*blocks, (-1, -1, [move("cpy", f"i{root * stride}")])])
    return gpus


def performed(program):
    assert_right(program)
    collective = program.operations[0].collective
    return collective.kind, collective.root, collective.count


@pytest.mark.parametrize("root", [0, 2])
@pytest.mark.parametrize("kind", ROOTED)
def test_the_solver_calls_a_rooted_collective_custom(load, kind, root):
    divided = kind in (Kind.GATHER, Kind.SCATTER)
    gpus, chunks, count = star(kind, root, 2), 6 if divided else 2, 10 if divided else 30
    named = algorithm("custom", chunks, gpus, name=f"{kind.title()}(n=3,root={root})-Line(n=3)")
    assert performed(load(named, size=120)) == (kind, root, count)
    unnamed = algorithm("custom", chunks, gpus)
    assert performed(load(unnamed, size=120, kind=kind.value)) == (kind, root, count)
    with pytest.raises(HcclError, match="name it: `mtia run broadcast --msccl"):
        load(unnamed)


@pytest.mark.parametrize("inplace", [0, 1])
@pytest.mark.parametrize(("ranks", "share"), [(2, 1), (2, 2), (3, 3), (3, 2)])
@pytest.mark.parametrize("kind", [Kind.GATHER, Kind.SCATTER])
def test_nchunksperloop_may_divide_one_share_or_the_whole(load, kind, ranks, share, inplace):
    gpus = star(kind, ranks - 1, share, ranks)
    as_rccl, as_tools = (
        load(algorithm(kind, chunks, gpus, inplace=inplace), size=ranks * 24 + 4)
        for chunks in (share, ranks * share)
    )
    assert performed(as_rccl) == (kind, ranks - 1, 6)
    assert as_rccl.wqes.tobytes() == as_tools.wqes.tobytes()


def test_a_root_that_also_sends_is_found_by_its_output(load):
    def blocks(rank, peer):  # each sums a half, and GPU 0 hands its half on
        if rank:
            steps = [step("s"), step("rrc", "i1", "o1"), step("r")]
        else:
            steps = [step("s", "i1"), step("rrs")]
        return [(peer, peer, steps)]

    assert performed(load(two_gpus("reduce", 2, blocks), count=4)) == (Kind.REDUCE, 1, 4)


def test_a_wrong_claim_is_refused(load):
    gpus = star(Kind.BROADCAST, 1, 1)
    with pytest.raises(HcclError, match="with root 0, and the algorithm has root 1"):
        load(algorithm("broadcast", 1, gpus), count=4, root=0)
    with pytest.raises(HcclError, match="it performs broadcast, not reduce"):
        load(algorithm("broadcast", 1, gpus), count=4, kind="reduce")
    with pytest.raises(HcclError, match="wrong result"):
        load(algorithm("custom", 1, gpus), count=4, kind="all_reduce")
    with pytest.raises(HcclError, match="cannot perform all_to_all_v"):
        load(algorithm("alltoallv", 1, gpus), count=4, kind="all_to_all_v")
    with pytest.raises(HcclError, match="has coll='custom'"):
        load(algorithm("custom", 1, gpus, name="Scan(n=3)-Line(n=3)"))


def test_an_algorithm_may_sum_in_its_input():
    program = import_msccl(OURS / "sums-in-its-input.xml", SLICE, count=2, dtype="int32")
    assert program.operations[0].collective.dtype is DType.INT32
    inputs = [np.array([1, 2, 3, 4], np.int32), np.array([10, 20, 30, 40], np.int32)]
    [outputs] = run_reference(program, [inputs], seed=1)
    assert [output.tolist() for output in outputs] == [[11, 22], [33, 44]]


def test_an_error_names_its_step_after_the_input_was_copied(load):
    text = (OURS / "sums-in-its-input.xml").read_text()
    with pytest.raises(HcclError, match=r"line 13 \(gpu 1, tb 0, step 2\): wrong result"):
        load(text.replace('"cpy" srcbuf="i" srcoff="1"', '"cpy" srcbuf="i" srcoff="0"'))


def test_scratch_may_follow_the_output(load):
    steps = [step("s"), step("r", "i0", "o1"), step("cpy"), step("re", "o1", "o0")]
    text = two_gpus("allreduce", 1, lambda _, peer: [(peer, peer, steps)])
    assert_right(load(text))
    with pytest.raises(HcclError, match="of buffer o, which has 2"):
        load(text.replace('dstoff="1"', 'dstoff="2"'))


def test_blocks_may_be_empty_or_name_a_peer_that_they_do_not_use(load):
    def blocks(_, peer):
        return [(peer, peer, [step("s")]), (peer, peer, [step("rrc")]), (-1, -1, [])]

    assert_right(load(two_gpus("allreduce", 1, blocks)))
    with pytest.raises(HcclError, match="has the same send and chan"):
        load(two_gpus("allreduce", 1, lambda _, peer: [(peer, peer, [step("s")])] * 2))


def test_a_file_need_not_say_its_collective_or_its_placement(load):
    text = two_gpus("x", 1, lambda _, peer: [(peer, peer, [step("s"), step("r")])])
    for attribute in (' coll="x"', ' ngpus="2"', ' inplace="0"'):
        text = text.replace(attribute, "")
    assert performed(load(text, count=3, kind="send_recv")) == (Kind.SEND_RECV, 0, 3)


def test_the_command_line_names_the_collective_of_a_custom_file():
    request = Request(collective="broadcast", msccl=OURS / "custom-broadcast.xml", size="1K")
    assert performed(request.build()[0]) == (Kind.BROADCAST, 0, 256)
    with pytest.raises(HcclError, match="it performs gather, not scatter"):
        Request(collective="scatter", msccl=OURS / "rccl-gather.xml").build()
