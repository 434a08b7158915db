import random
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from hccl_compiler.verifier import VerificationError, verify
from rtl.spec.wqe import DType, Opcode
from tests.relaunchable import all_reduce
from tests.verifier.programs import HOSTILE, Pair, edited, one_shot, verdict


@pytest.mark.parametrize(
    ("add", "complaint"),
    [
        (lambda p: p.first.add(0), "unknown opcode"),
        (lambda p: p.first.nop(flow=8), "unknown flow-control"),
        (lambda p: p.first.nop(spare1=1), "spare"),
        (lambda p: p.first.nop(wqe_sync=2), "reaches before"),
        (lambda p: p.first.set(p.flag + 1, 0), "misaligned"),
        (lambda p: p.first.wait(p.flag, 0, 4), "unknown comparison"),
        (lambda p: p.first.wait(p.flag + 16, 0), "within one buffer"),
        (lambda p: p.first.reduce(p.out, p.data, p.data, 4, 7), "unknown type"),
        (lambda p: p.first.reduce(p.out, p.data, p.data, 4, op=4), "unknown op"),
        (lambda p: p.first.reduce(p.out, p.data, p.data, 6), "whole elements"),
        (lambda p: p.first.reduce(p.out + 2, p.data, p.data, 4), "misaligned"),
        (lambda p: p.first.reduce(p.out, p.data, p.data, 4, DType.UINT8), "UINT8"),
        (lambda p: p.first.copy(p.out, p.out + 1, 4), "overlaps"),
        (lambda p: p.first.copy(p.out, p.data + 1, 16), "source of 16 bytes"),
        (lambda p: p.first.copy(2**64 - 2, p.data, 4), "target of 4 bytes"),
        (lambda p: p.first.send(p.near, p.data, 2**31 + 1), "longer than"),
        (lambda p: p.first.add(Opcode.SEND, qp=1), "not connected"),
        (lambda p: p.first.write(p.near, p.data, p.flag, 4, p.out_region), "not in a region"),
        (lambda p: p.first.send(p.near, p.data, 4), "never matched"),
        (lambda p: p.first.recv(p.near, p.out, 4), "never matched"),
        (lambda p: p.first.wait(p.flag, 3), "to be GE 3, and no store"),
        (lambda p: (p.first.recv(p.near, p.out, 3), p.second.send(p.far, p.data, 4)), "room for 3"),
    ],
)
def test_an_error_names_the_rank_and_wqe(add, complaint):
    p = Pair()
    p.first.nop()
    add(p)
    with pytest.raises(
        VerificationError, match=f"rank 0, subgraph 0, WQE 1.*{complaint}"
    ) as caught:
        verify(p.builder.build())
    assert (caught.value.rank, caught.value.wqe) == (0, 1)


def test_an_empty_program_is_right():
    assert verdict(ProgramBuilder(SLICE, 2).build()) == "right"


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda p: replace(p, ranks=2), "has 2 ranks"),
        (lambda p: replace(p, wqes=np.zeros(3)), "wrong layout"),
        (lambda p: replace(p, wqes=p.wqes[:-1]), "but it has"),
        (lambda p: replace(p, code_address=p.buffers[0].address), "overlaps"),
        (lambda p: replace(p, buffers=p.buffers * 2), "overlaps"),
        (lambda p: replace(p, operations=p.operations * 2), "share memory"),
        (lambda p: replace(p, connections=p.connections[1:]), "other end"),
        (lambda p: edited(p, "connections", 0, qp=1), "connected twice"),
        (lambda p: edited(p, "subgraphs", 1, engine=1), "has 1 engines"),
        (lambda p: edited(p, "subgraphs", 1, window=0), "window"),
        (lambda p: edited(p, "subgraphs", 0, rank=2), "sorted"),
        (lambda p: edited(p, "subgraphs", 1, first=0), "must follow"),
    ],
)
def test_inconsistent_tables_are_refused(damage, complaint):
    assert complaint in verdict(damage(one_shot(3)))


def with_garbage(program, rng):
    table = rng.choice(["wqes", "subgraphs", "connections", "buffers", "operation", "collective"])
    value = rng.choice(HOSTILE)
    [operation] = program.operations
    if table == "buffers":
        damaged = replace(program.buffers[0], **{rng.choice(["address", "bytes"]): value})
        return replace(program, buffers=(damaged, *program.buffers[1:]))
    if table == "collective":
        name = rng.choice(["kind", "group", "count", "dtype", "op", "root"])
        collective = replace(
            operation.collective, **{name: (0, 1, value) if name == "group" else value}
        )
        return replace(program, operations=(replace(operation, collective=collective),))
    if table == "operation":
        name = rng.choice(["inputs", "outputs", "trigger", "signal"])
        damaged = replace(operation, **{name: (value,) * 3 if name.endswith("puts") else value})
        return replace(program, operations=(damaged,))
    rows = getattr(program, table)
    name = rng.choice(rows.dtype.names)
    value %= 256 ** rows.dtype[name].itemsize
    return edited(program, table, rng.randrange(len(rows)), **{name: value})


@pytest.mark.parametrize("program", [one_shot(3), all_reduce(3)])
def test_garbage_in_any_field_raises_nothing_but_the_verifiers_error(program):
    rng = random.Random(1)
    verdicts = [verdict(with_garbage(program, rng)) for _ in range(600)]
    assert verdicts.count("right") < 200
