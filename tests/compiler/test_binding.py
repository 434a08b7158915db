"""`bind` gives the plain WQEs that sized ones act as, and knows which splits follow from which."""

import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    DType,
    Flow,
    HcclError,
    Opcode,
    Program,
    ProgramBuilder,
    bind,
    load_system,
)
from hccl_compiler._binding import bind_with_reads, sample_splits
from rtl.spec.wqe import Mode

SYSTEM = load_system("slice")
A, B, C, D = (0x1000 * each for each in range(1, 5))


def dynamic(builder: ProgramBuilder, group, capacity: int, counts: int, received: int) -> None:
    collective = Collective(kind="all_to_all_v", group=group, capacity=capacity)
    builder.operation(collective, 0, 0, counts=counts, received=received)


def one_copy(**fields: int) -> Program:
    builder = ProgramBuilder(SYSTEM, 2)
    dynamic(builder, (0, 1), 100, A, B)
    fields = {"count_address": A, "length": 100, **fields}
    builder.subgraph(1).add(Opcode.REDUCE, **{"op": 3, "dtype": DType.UINT8, **fields})
    return builder.build()


def there_and_back() -> Program:
    """The second returns what the first received, and the third shares the first's counts."""
    builder = ProgramBuilder(SYSTEM, 3)
    dynamic(builder, (2, 0, 1), 100, A, B)
    dynamic(builder, (2, 0, 1), 50, B, C)
    dynamic(builder, (2, 0, 1), 70, A, D)
    return builder.build()


def test_each_sized_wqe_becomes_what_it_acts_as():
    builder = ProgramBuilder(SYSTEM, 2)
    dynamic(builder, (1, 0), 20_000, A, B)
    region = builder.region(builder.buffer("output", 1 << 16))
    end, _ = builder.connect(0, 1)
    sent = {"count_address": A, "dtype": DType.BF16}  # 9,000 elements, from rank 0 to rank 1
    wqes = builder.subgraph(0)
    wqes.write(end, 100, 200, 40_000, region, skipped_granules=1, first_slice=128, **sent)
    wqes.copy(300, 400, 4096, **sent)
    wqes.copy(300, 400, 4096, skipped_granules=5, after=0, flow=Flow.FENCE, **sent)
    wqes.signal(800, length=4096, **sent)
    wqes.signal(800, length=4096, count_address=B)  # nothing comes from rank 1
    wqes.set(900, 7)
    plain, rows, addresses = bind_with_reads(builder.build(), [[5, 0], [9000, 6]])

    fields = ["opcode", "source", "target", "length", "mode", "flow", "wqe_sync"]
    assert plain.wqes[fields].tolist() == [
        (Opcode.WRITE, 100 + 8192, 200 + 8192, 18_000 - 4096 - 8192, 0, 0, 0),
        (Opcode.REDUCE, 400, 300, 4096, 0, 0, 0),
        (Opcode.NOP, 0, 0, 0, 0, Flow.FENCE, 2),
        (Opcode.NOP, 0, 0, 0, 0, 0, 0),
        (Opcode.SET, 0, 800, 0, Mode.SIGNAL, 0, 0),
        (Opcode.SET, 0, 900, 0, 0, 0, 0),
    ]
    assert not any(plain.wqes[field].any() for field in ("spare0", "spare2", "place", "count"))
    assert (rows.tolist(), addresses.tolist()) == ([0, 1, 2, 3, 4], [A, A, A, A, B])
    collective = plain.operations[0].collective
    assert (collective.splits, collective.capacity) == (((5, 0), (9000, 6)), 20_000)


@pytest.mark.parametrize("given", [0, 1, 2])
def test_tied_splits_follow_from_any_one_of_them(given):
    matrix = np.arange(9).reshape(3, 3)
    expected = [matrix, matrix.T, matrix]
    plain = bind(there_and_back(), {given: expected[given]})
    assert np.array_equal([each.collective.splits for each in plain.operations], expected)


def test_samples_respect_ties_and_the_least_capacity():
    program = there_and_back()
    empty, full, *ragged = samples = sample_splits(program, 1)
    assert (empty[0] == 0).all()
    assert (full[0] == 50).all()
    assert all(len(np.unique(each[0])) > 2 for each in ragged)
    for splits in samples:
        bind(program, splits)


ONES = [[1] * 3] * 3


@pytest.mark.parametrize(
    ("program", "splits", "message"),
    [
        (there_and_back(), None, "operation 0 is a dynamic all_to_all_v, so it needs splits"),
        (there_and_back(), {3: ONES}, "no dynamic all_to_all_v 3"),
        (there_and_back(), {0: ONES, 1: np.eye(3, dtype=int)}, "operation 0 make that count 1"),
        (there_and_back(), np.full((3, 3), 60), "in operation 1, .* has room for 50"),
        (one_copy(), [[0, 101], [0, 0]], "member 0 sends 101 elements to member 1, but"),
        (one_copy(), [[0, -1], [0, 0]], "must be a whole number"),
        (one_copy(), [1, 2], "must be a matrix"),
        (one_copy(), ONES, "a row for each of 2 members"),
        (one_copy(count_address=A + 8), [[1, 1]] * 2, "rank 1, subgraph 0, WQE 0 reads a count"),
        (one_copy(count_address=A + 2**63), [[1, 1]] * 2, "reads a count that is none"),
        (one_copy(op=0), [[1, 1]] * 2, "is no WRITE, COPY or SET"),
        (one_copy(first_slice=200, omitted_slices=56), [[1, 1]] * 2, "takes no slice"),
        (one_copy(length=5, mode=Mode.CAPPED), [[6, 6]] * 2, "is capped below its count"),
        (ProgramBuilder(SYSTEM, 1).build(), [[1]], "takes no splits"),
    ],
)
def test_refusals(program, splits, message):
    with pytest.raises(HcclError, match=message):
        bind(program, splits)
