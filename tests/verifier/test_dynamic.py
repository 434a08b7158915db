"""Dynamic AllToAllvs: what is proved for all counts, and what for the bound ones."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Graph, HcclError, bind, compile_graph, compile_program, verify
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import GRANULE_BYTES, Flow, Mode, Opcode
from tests.verifier.programs import edited, verdict, with_item, without

ROOM = 3 * GRANULE_BYTES
EMPTY, FULL = [[0, 0], [0, 0]], [[ROOM, ROOM], [ROOM, ROOM]]


class Exchange:
    """Ranks 0 and 1 swap counts, which also grant the outputs, and then their slots of bytes."""

    def __init__(self, ranks=2, before_sending=lambda exchange, rank: None):
        builder = self.builder = ProgramBuilder(SLICE, ranks)
        sizes = {"input": 2 * ROOM, "counts": 8, "output": 2 * ROOM, "received": 8, "inbox": 128}
        source, counts, output, received, inbox = (builder.buffer(*x) for x in sizes.items())
        flags = builder.launch_flags("flags", 4)
        self.inbox, self.flag = inbox.address, flags.address
        self.inbox_region, self.flag_region = builder.region(inbox), builder.region(flags)
        builder.tensor(source, "uint8", ranks=(0, 1), is_input=True)
        builder.tensor(counts, "int32", ranks=(0, 1), is_input=True, most=ROOM)
        builder.tensor(output, "uint8", ranks=(0, 1), counts=3)
        builder.tensor(received, "int32", ranks=(0, 1))
        collective = Collective(kind="all_to_all_v", group=(0, 1), dtype="uint8", capacity=ROOM)
        source, counts, received = source.address, counts.address, received.address
        builder.operation(collective, source, output.address, counts=counts, received=received)
        region, self.wqes = builder.region(output), [builder.subgraph(r) for r in range(ranks)]
        for wqes in self.wqes:
            wqes.signal(builder.launch_counter())
        self.ends = [builder.connect(0, peer) for peer in range(1, ranks)]
        self.to_rank_2 = builder.connect(1, 2) if ranks > 2 else None
        for rank, end in enumerate(self.ends[0]):
            wqes, peer = self.wqes[rank], 1 - rank
            sized = {"dtype": 4, "mode": Mode.CAPPED}
            self.send_word(wqes, end, counts + 4 * peer, self.inbox, self.flag)
            wqes.copy(received + 4 * rank, counts + 4 * rank, 4)
            slot = output.address + ROOM * rank
            wqes.copy(slot, source + ROOM * rank, ROOM, count_address=counts + 4 * rank, **sized)
            wqes.wait_for_signals(self.flag)
            alternating = {"mode": Mode.ALTERNATE_SOURCE, "alternate": 64}
            wqes.copy(received + 4 * peer, self.inbox, 4, flow=Flow.FENCE, **alternating)
            before_sending(self, rank)
            flag = self.flag + 8, self.flag_region
            sized["count_address"] = counts + 4 * peer
            wqes.write_and_signal(end, source + ROOM * peer, slot, ROOM, region, *flag, **sized)
            wqes.signal(flag[0], count_address=received + 4 * peer, length=ROOM, dtype=4)
            wqes.wait_for_signals(flag[0])

    def send_word(self, wqes, end, source, target, flag):
        fields = {"mode": Mode.ALTERNATE_TARGET, "alternate": 64}
        regions = self.inbox_region, flag, self.flag_region
        wqes.write_and_signal(end, source, target, 4, *regions, **fields)


PROGRAM = Exchange().builder.build()
COUNT, OWN_COUNT, OWN_SLOT, _, COLLECT, SEND, COMPLEMENT, LAST_WAIT = range(1, 9)
"""The WQEs of rank 0."""


def changed(index, **fields):
    return edited(PROGRAM, "wqes", index, **fields)


def test_it_is_right_for_the_samples_for_given_splits_and_once_it_is_bound():
    splits = [[1, ROOM], [0, 5000]]
    assert verdict(PROGRAM) == verdict(PROGRAM, splits=splits) == "right"
    assert verdict(bind(PROGRAM, splits)) == "right"
    with pytest.raises(HcclError, match="has room for"):
        verify(PROGRAM, [[0, ROOM + 1], [0, 0]])


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (changed(SEND, source=PROGRAM.wqes["source"][SEND] + 1), "out of bounds"),
        (changed(SEND, target=PROGRAM.wqes["target"][SEND] - 1), "not in a region"),
        (changed(SEND, qp=7), "not connected"),
        (changed(SEND, spare2=0), "out of bounds"),
        (changed(SEND, spare2=PROGRAM.tensors[0].address), "not among the counts"),
        (changed(SEND, mode=Mode.SIGNAL | Mode.SIZED), "no WQE of rank 0 is CAPPED"),
        (changed(OWN_SLOT, mode=Mode.SIZED), "may send to rank 0"),
        (changed(SEND, length=ROOM - 1), "is CAPPED at 12,287 elements"),
        (changed(OWN_SLOT, spare0=1), "no WQE of rank 0 is CAPPED"),
        (changed(OWN_SLOT, target=PROGRAM.tensors[0].address), "from the host alone"),
        (changed(COMPLEMENT, spare0=1), "for a count of 1, as"),
        (changed(COMPLEMENT, count=128), "for a count of 1, as"),
        (changed(SEND, count=200), "does not raise the launch flag at flags+8 of rank 1"),
        (without(changed(COMPLEMENT, spare2=0), COMPLEMENT), "for a count of 0"),
        (changed(COMPLEMENT, spare2=PROGRAM.tensors[3].address), "by the same count"),
        (changed(COMPLEMENT, target=PROGRAM.launch_counter), "for some counts only"),
        (changed(OWN_SLOT, mode=Mode.SIZED | Mode.ALTERNATE_TARGET, alternate=ROOM), "alternate"),
    ],
)
def test_some_bugs_are_found_whatever_the_splits(program, complaint):
    assert complaint in verdict(program, splits=EMPTY)
    assert verdict(program, splits=EMPTY) == verdict(program, splits=FULL)


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (
            changed(COLLECT, flow=0),
            "the read of the count by rank 0, subgraph 0, WQE 7 (sized SET)",
        ),
        (without(PROGRAM, OWN_COUNT), "must hold byte 0 of the counts of rank 0"),
        (changed(COUNT, source=PROGRAM.tensors[1].address), "not byte 4 of the counts of rank 0"),
        (changed(OWN_SLOT, count=128), "wrong result: nothing writes output+"),
        (changed(OWN_SLOT, source=PROGRAM.tensors[0].address + 1), "wrong result"),
        (without(PROGRAM, LAST_WAIT), "data race"),
    ],
)
def test_other_bugs_are_found_with_the_splits_that_show_them(program, complaint):
    assert complaint in verdict(program, splits=FULL)
    assert "with the splits ((" in verdict(program)


def test_a_count_may_not_be_read_before_it_has_its_value():
    wqes = PROGRAM.wqes.copy()
    wqes[[OWN_COUNT, COMPLEMENT]] = wqes[[COMPLEMENT, OWN_COUNT]]
    wqes["flow"][OWN_COUNT] = Flow.FENCE
    assert "which gives it its value" in verdict(replace(PROGRAM, wqes=wqes))


def test_the_unfilled_part_of_a_slot_may_not_be_read():
    padded = bind(PROGRAM, [[5, 5], [5, 5]])
    assert "unfilled part" in verdict(edited(padded, "wqes", SEND, length=6))

    graph = Graph(SLICE, 2)
    counts, other = (graph.input(name, 2, "int32") for name in ("counts", "other"))
    slots, _ = graph.dynamic_all_to_all_v(graph.input("x", 8), counts)
    graph.dynamic_all_to_all_v(graph.input("y", 8), other)
    graph.all_to_all(graph.input("z", 8))
    program = compile_graph(graph)
    address = next(tensor.address for tensor in program.tensors if tensor.name == slots.name)
    for reader in (1, 2):
        complaint = verdict(with_item(program, "operations", reader, inputs=(address,) * 2))
        assert "may read the unfilled part" in complaint


def test_a_sized_message_cannot_keep_a_rank_from_running_ahead():
    """Rank 0 writes to rank 2, and hears of its launch only by way of rank 1's slot."""

    def verdict_of(listener):
        def talk_to_rank_2(exchange, rank):
            region, wqes, third = exchange.flag_region, exchange.wqes[rank], exchange.wqes[2]
            (near, far), flag = (exchange.ends[1], exchange.to_rank_2)[rank], exchange.flag + 16
            if rank == 0 or rank == listener:
                wqes.write_and_signal(near, 0, 0, 0, region, flag + 8 * rank, region)
            if rank == listener:
                wqes.wait_for_signals(flag)
                third.write_and_signal(far, 0, 0, 0, region, flag, region)
                third.wait_for_signals(flag, rank + 1)

        return verdict(Exchange(3, talk_to_rank_2).builder.build(), splits=FULL)

    assert verdict_of(listener=0) == "right"
    assert "because rank 0 can end a launch that rank 2 has not begun" in verdict_of(listener=1)


def test_splits_that_go_back_are_the_transpose_of_those_that_came():
    graph = Graph(SLICE, 2)
    there = graph.dynamic_all_to_all_v(graph.input("x", 8), graph.input("counts", 2, "int32"))
    graph.dynamic_all_to_all_v(*there, stream="back")
    program, splits = compile_graph(graph), np.array([[1, 2], [3, 4]])
    assert verdict(program) == verdict(program, splits={0: splits, 1: splits.T}) == "right"
    with pytest.raises(HcclError, match="make that count"):
        verify(program, {0: splits, 1: splits})


@pytest.mark.parametrize("rack_size", [2, 16])
@pytest.mark.parametrize("capacity", [0, 1000, 1 << 20])
def test_compiled_programs_pass(rack_size, capacity):
    system = override_system(MTIA300, {"network.rack_size": rack_size})
    collective = Collective(kind="all_to_all_v", group=(4, 0, 1, 3), capacity=capacity)
    program = compile_program(collective, system)
    assert verdict(program, no_rnr=True) == "right"
    if capacity:
        waits = np.flatnonzero(program.wqes["opcode"] == Opcode.WAIT)
        assert verdict(without(program, waits[-1])) != "right"
