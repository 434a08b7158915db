import pytest

from hccl_compiler.collective import Kind
from rtl.spec.wqe import Compare, DType, Flow, Mode, ReduceOp
from sim.reference.engine import run_reference
from sim.reference.scoreboard import seeded_inputs
from tests.relaunchable import SIZE, Mesh, all_reduce
from tests.verifier.programs import Pair, edited, one_shot, verdict


@pytest.mark.parametrize(
    ("finish", "complaint"),
    [
        (lambda p, w: w.reduce(p.out, p.data, p.scratch, 16), "right"),
        (lambda p, w: w.reduce(p.out, p.data, p.scratch, 12), "nothing writes out+12 of rank 0"),
        (lambda p, w: w.copy(p.out, p.data, 16), "leaves byte 0 of the input of rank 0 at out+0"),
        (lambda p, w: w.copy(p.out, p.scratch + 16, 16), "leaves no input"),
        (lambda p, w: w.reduce(p.out, p.data, p.data, 16), "counts an input twice"),
        (lambda p, w: w.reduce(p.out, p.data, p.scratch + 16, 16), "holds no input"),
        (lambda p, w: w.reduce(p.out, p.data, p.scratch + 4, 12), "different indices"),
        (lambda p, w: w.reduce(p.out, p.data + 4, p.scratch + 4, 12), "leaves byte 4"),
        (lambda p, w: w.reduce(p.out, p.data, p.scratch, 16, DType.BF16), "type and op"),
        (lambda p, w: w.reduce(p.out, p.data, p.scratch, 16, op=ReduceOp.MAX), "type and op"),
        (
            lambda p, w: w.set(
                p.data, 0, after=w.reduce(p.out, p.data, p.scratch, 16), flow=Flow.SYNC
            ),
            "WQE 3 (SET) overwrites an input",
        ),
    ],
)
def test_an_output_must_hold_exactly_the_right_contributions(finish, complaint):
    p = Pair()
    p.claim(Kind.ALL_REDUCE)
    p.exchange()
    finish(p, p.first)
    p.second.reduce(p.out, p.scratch, p.data, 16)
    assert complaint in p.verdict(same_bits=True)


def test_data_may_be_cut_anywhere_on_its_way():
    p = Pair()
    p.claim(Kind.ALL_REDUCE)
    p.exchange()
    for wqes, _ in p.sides:
        wqes.copy(p.scratch + 16, p.scratch, 7)
        wqes.copy(p.scratch + 23, p.scratch + 7, 9)
        wqes.reduce(p.out, p.data, p.scratch + 16, 16, flow=Flow.SYNC)
    assert p.verdict() == "right"


def test_members_that_add_in_different_orders_get_different_bits():
    assert verdict(one_shot(3), same_bits=True) == "right"
    assert verdict(one_shot(3, rotate=True)) == "right"
    assert verdict(one_shot(3, rotate=True), same_bits=True).startswith("bits differ: rank 1")
    assert verdict(one_shot(3, rotate=True, dtype=DType.INT32), same_bits=True) == "right"


@pytest.mark.parametrize("waits", [True, False])
def test_a_rank_may_not_finish_before_a_write_to_its_output_has_landed(waits):
    p = Pair()
    p.claim(Kind.SEND_RECV)
    for wqes, end in p.sides:
        wqes.write(end, p.data, p.out, 16, p.out_region)
        p.raise_flag(wqes, end, 1)
    p.first.wait(p.flag, 1)
    if waits:
        p.second.wait(p.flag, 1)
    assert p.verdict().startswith("right" if waits else "data race")


@pytest.mark.parametrize(
    ("compare", "value", "flow", "complaint"),
    [
        (Compare.NE, 0, Flow.SYNC, "right"),
        (None, 0, Flow.SYNC, "before the operation starts"),
        (Compare.EQ, 1, Flow.SYNC, "may take any value"),
        (Compare.NE, 0, 0, "says it is done"),
        (Compare.NE, 0, None, "no SET of its signal"),
    ],
)
def test_work_must_lie_between_the_trigger_and_the_signal(compare, value, flow, complaint):
    p = Pair()
    p.claim(Kind.ALL_REDUCE, group=(0,), trigger=p.flag, signal=p.flag + 4)
    if compare is not None:
        p.first.wait(p.flag, value, compare)
    p.first.copy(p.out, p.data, 16)
    if flow is not None:
        p.first.set(p.flag + 4, 1, flow=flow)
    assert complaint in p.verdict()


@pytest.mark.parametrize("both", [True, False])
def test_nobody_leaves_a_barrier_before_everybody_has_come(both):
    p = Pair()
    p.claim(Kind.BARRIER)
    for wqes, end in p.sides:
        p.raise_flag(wqes, end, 1)
    p.first.wait(p.flag, 1)
    if both:
        p.second.wait(p.flag, 1)
    assert ("right" if both else "rank 1 can leave the barrier before rank 0") in p.verdict()


def test_the_place_of_an_operand_decides_the_bits():
    program = all_reduce(4)
    last = len(program.wqes) - 1
    moved = edited(program, "wqes", last, place=0)
    assert verdict(moved) == "right"
    assert verdict(moved, same_bits=True).startswith("bits differ")
    assert "counts an input twice" in verdict(edited(program, "wqes", last, value=0))
    assert "all but rank 2" in verdict(edited(program, "wqes", last, count=3, place=2))
    assert verdict(edited(program, "wqes", last, count=8)).startswith("out of bounds")


@pytest.mark.parametrize(("dtype", "same"), [(DType.BF16, False), (DType.FP32, True)])
def test_a_sum_rounded_once_differs_from_one_rounded_at_each_step(dtype, same):
    mesh = Mesh(3)
    moved = {"mode": Mode.ALTERNATE_OPERAND, "alternate": mesh.half}
    for rank, wqes in enumerate(mesh.wqes):
        for peer in mesh.peers(rank):
            mesh.put(rank, peer)
        wqes.wait_for_signals(mesh.flags, 2)
        if rank:
            operands = {"count": 3, "place": rank, "stride": SIZE}
            wqes.reduce(mesh.out, mesh.data, mesh.inbox, SIZE, dtype, **operands, **moved)
        else:
            wqes.reduce(mesh.out, mesh.data, mesh.inbox, SIZE, dtype, flow=Flow.FENCE, **moved)
            wqes.reduce(mesh.out, mesh.out, mesh.inbox + SIZE, SIZE, dtype, **moved)
    program = mesh.claim(Kind.ALL_REDUCE, dtype)
    assert verdict(program) == "right"
    assert verdict(program, same_bits=True).startswith("right" if same else "bits differ")
    [outputs] = run_reference(program, seeded_inputs(program, 1))
    assert (len({output.tobytes() for output in outputs}) == 1) == same
