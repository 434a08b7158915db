import pytest

from hccl_compiler.system import FPGA
from rtl.spec.wqe import Compare, Flow
from tests.verifier.programs import Pair


@pytest.mark.parametrize(
    ("on_receive", "on_copy", "window", "ordered"),
    [
        ({}, {}, 16, False),
        ({}, {}, 3, False),
        ({}, {"wqe_sync": 1}, 16, False),
        ({"flow": Flow.SYNC}, {"flow": Flow.FENCE}, 16, False),
        ({}, {}, 2, True),
        ({"flow": Flow.FENCE}, {}, 16, True),
        ({}, {"flow": Flow.SYNC}, 16, True),
        ({}, {"flow": Flow.RX_SYNC}, 16, True),
        ({}, {"wqe_sync": 2}, 16, True),
    ],
)
def test_only_flow_control_orders_a_copy_after_a_receive(on_receive, on_copy, window, ordered):
    p = Pair()
    p.first.send(p.near, p.data, 4)
    wqes = p.builder.subgraph(1, window=window)
    wqes.recv(p.far, p.scratch, 4, **on_receive)
    wqes.nop()
    wqes.copy(p.out, p.scratch + 3, 4, **on_copy)
    if ordered:
        assert p.verdict() == "right"
    else:
        assert p.verdict().startswith("data race")
        for part in ("rank 1, subgraph 0, WQE 0 (RECV)", "WQE 2 (REDUCE)", "1 bytes at scratch+3"):
            assert part in p.verdict()


def test_rx_sync_does_not_wait_for_a_reduction():
    p = Pair()
    p.first.copy(p.scratch, p.data, 4)
    p.first.copy(p.out, p.scratch, 4, flow=Flow.RX_SYNC)
    assert p.verdict().startswith("data race")


@pytest.mark.parametrize("same_qp", [True, False])
def test_a_completion_vouches_for_earlier_ones_on_its_own_qp_only(same_qp):
    p = Pair()
    near, far = (p.near, p.far) if same_qp else p.builder.connect(0, 1)
    p.first.send(p.near, p.data, 4)
    p.first.set(p.data, 0, after=p.first.send(near, p.out, 4))
    p.second.recv(p.far, p.out, 4)
    p.second.recv(far, p.scratch, 4)
    assert p.verdict().startswith("right" if same_qp else "data race")


def test_a_source_is_in_use_until_its_send_completes_even_if_the_peer_has_answered():
    p = Pair()
    p.first.send(p.near, p.data, 4)
    p.first.recv(p.near, p.data, 4)
    p.second.send(p.far, p.out, 4, after=p.second.recv(p.far, p.out, 4))
    assert p.verdict().startswith("data race")


@pytest.mark.parametrize("same_qp", [True, False])
def test_a_flag_follows_data_only_on_the_same_qp(same_qp):
    p = Pair()
    p.first.write(p.near, p.data, p.out, 4, p.out_region)
    p.raise_flag(p.first, p.near if same_qp else p.builder.connect(0, 1)[0], 1)
    p.second.wait(p.flag, 1)
    p.second.copy(p.scratch, p.out, 4)
    assert p.verdict().startswith("right" if same_qp else "data race")


@pytest.mark.parametrize(("awaited", "verdict"), [(1, "data race"), (2, "right"), (3, "deadlock")])
def test_a_counter_vouches_only_for_what_came_before_its_value(awaited, verdict):
    p = Pair()
    p.raise_flag(p.first, p.near, 1)
    p.first.write(p.near, p.data, p.out, 4, p.out_region)
    p.raise_flag(p.first, p.near, 2)
    p.second.wait(p.flag, awaited)
    p.second.copy(p.scratch, p.out, 4)
    assert p.verdict().startswith(verdict)


@pytest.mark.parametrize("immediate", [True, False])
def test_a_write_with_immediate_may_land_before_its_receive_is_posted(immediate):
    p = Pair()
    if immediate:
        p.first.write(p.near, p.data, p.out, 4, p.out_region, immediate=0)
    else:
        p.first.send(p.near, p.data, 4)
    p.second.recv(p.far, p.out, 4, after=p.second.copy(p.scratch, p.out, 4))
    assert p.verdict().startswith("data race" if immediate else "right")


@pytest.mark.parametrize(("packet", "verdict"), [(0, "data race"), (1, "right")])
def test_packets_are_ordered_and_subgraphs_are_not(packet, verdict):
    p = Pair()
    p.first.set(p.out, 1)
    p.builder.subgraph(0, packet=packet).set(p.out, 2)
    assert p.verdict().startswith(verdict)


@pytest.mark.parametrize(("packet", "verdict"), [(0, "ordering"), (1, "right")])
def test_a_direction_of_a_qp_belongs_to_one_subgraph_of_a_packet(packet, verdict):
    p = Pair()
    p.first.send(p.near, p.data, 4)
    p.builder.subgraph(0, packet=packet).send(p.near, p.data, 4)
    p.second.recv(p.far, p.out, 4)
    p.second.recv(p.far, p.out, 4)
    assert p.verdict().startswith(verdict)


def test_a_value_that_may_be_replaced_before_it_is_seen_is_a_deadlock():
    p = Pair()
    p.second.wait(p.flag, 1, Compare.EQ)
    p.raise_flag(p.first, p.near, 1)
    p.raise_flag(p.first, p.near, 2)
    assert "WQE 0 (WAIT) may miss its value" in p.verdict()


@pytest.mark.parametrize("reset", [Flow.FENCE, 0])
def test_a_flag_can_be_used_again_once_it_is_surely_cleared(reset):
    p = Pair()
    other = p.builder.subgraph(0)
    p.first.set(p.flag, 1)
    other.wait(p.flag, 1)
    other.set(p.flag, 0, flow=reset)
    other.set(p.flag + 4, 1)
    other.wait(p.flag, 1)
    p.first.wait(p.flag + 4, 1)
    p.first.set(p.flag, 1)
    assert p.verdict().startswith("right" if reset else "data race")


def test_a_wait_on_undefined_memory_may_pass_at_once():
    p = Pair()
    p.first.wait(p.scratch, 1)
    p.builder.subgraph(0).set(p.scratch, 1)
    assert "stale or undefined" in p.verdict()


@pytest.mark.parametrize(("flow", "verdict"), [(Flow.FENCE, "right"), (0, "data race")])
def test_a_flag_can_be_sent_from_a_word_that_was_set(flow, verdict):
    p = Pair()
    p.first.set(p.scratch, 5, flow=flow)
    p.first.write(p.near, p.scratch, p.flag, 4, p.flag_region)
    p.second.wait(p.flag, 5, Compare.EQ)
    assert p.verdict().startswith(verdict)


def test_a_flag_sent_before_its_word_is_set_is_refused():
    p = Pair()
    p.first.write(p.near, p.scratch, p.flag, 4, p.flag_region, flow=Flow.FENCE)
    p.first.set(p.scratch, 5)
    p.second.wait(p.flag, 5)
    assert p.verdict().startswith("cannot prove")


@pytest.mark.parametrize("length", [2, 4, 8])
def test_a_flag_of_unknown_value_is_refused(length):
    p = Pair()
    p.first.write(p.near, p.data, p.flag, length, p.flag_region)
    p.second.wait(p.flag, 1)
    assert p.verdict().startswith("cannot prove: rank 1, subgraph 0, WQE 0 (WAIT)")


@pytest.mark.parametrize("announced", [True, False])
def test_a_message_finds_its_receive_only_if_that_was_announced(announced):
    p = Pair()
    if announced:
        p.second.recv(p.far, p.out, 4)
    p.raise_flag(p.second, p.far, 1)
    if not announced:
        p.second.recv(p.far, p.out, 4)
    p.first.wait(p.flag, 1)
    p.first.send(p.near, p.data, 4)
    assert p.verdict() == "right"
    assert p.verdict(no_rnr=True).startswith("right" if announced else "receiver not ready: rank 0")


def test_a_deadlock_names_its_cycle():
    p = Pair()
    for wqes, end in p.sides:
        wqes.recv(end, p.out, 4, after=wqes.send(end, p.data, 4))
    assert p.verdict().split(";\n  ") == [
        "deadlock: rank 0, subgraph 0, WQE 0 (SEND) waits for "
        "rank 1, subgraph 0, WQE 1 (RECV), which is never issued",
        "rank 1, subgraph 0, WQE 0 (SEND) waits for "
        "rank 0, subgraph 0, WQE 1 (RECV), which is never issued",
    ]


@pytest.mark.parametrize(("waiters", "window", "hangs"), [(7, 1, 0), (8, 1, 1), (2, 128, 1)])
def test_slots_and_credits_can_deadlock(waiters, window, hangs):
    p = Pair(FPGA)
    for _ in range(waiters):
        p.builder.subgraph(0, window=window).wait(p.flag, 1)
    p.builder.subgraph(0, window=1).set(p.flag, 1)
    assert (f"rank 0, subgraph {waiters} cannot start" if hangs else "right") in p.verdict()
