"""Exchanges between racks in which a few blocks are far larger than the rest."""

import numpy as np
import pytest

from hccl_compiler import Collective, compile_program, override_system
from hccl_compiler.passes.chunking import pose, slice_blocks
from hccl_compiler.passes.tuning import best_of, tune_all
from hccl_compiler.system import MTIA300
from sim import run_program

SYSTEM = override_system(MTIA300, {"network.rack_size": 3})


def skewed(ranks=8, seed=1):
    splits = np.random.default_rng(seed).integers(0, 900, (ranks, ranks))
    splits[2] = 20_001
    return Collective(kind="all_to_all_v", group=range(ranks), splits=splits.tolist())


def test_small_blocks_are_cut_into_few_pieces_that_all_stripes_share():
    problem, stripes = pose(skewed(), SYSTEM), 16
    chunks = slice_blocks(problem, 1, np.linspace(0, 1, stripes + 1), np.arange(stripes), stripes)
    size, is_small = chunks.spans.bytes, chunks.spans.source != 2
    assert np.array_equal(np.bincount(chunks.number, size), problem.blocks.bytes)
    assert (is_small.sum(), (~is_small).sum()) == (7 * 8, 8 * stripes)
    assert set(np.bincount(chunks.wave[is_small], minlength=stripes)) <= {2, 3, 4, 5}


@pytest.mark.parametrize("algorithm", ["direct", "hierarchical", "spread"])
@pytest.mark.parametrize("chunk_bytes", [None, 1024])
def test_every_byte_arrives(algorithm, chunk_bytes):
    program = compile_program(
        skewed(), SYSTEM, algorithm=algorithm, chunk_bytes=chunk_bytes, verify=True
    )
    assert run_program(program, engine="reference").wrong == 0


@pytest.mark.parametrize("kind", ["all_reduce", "all_to_all_v", "broadcast"])
@pytest.mark.parametrize("size", [1 << 12, 1 << 26])
def test_leaving_out_what_cannot_win_changes_no_choice(kind, size):
    problem = pose(Collective.of_size(kind, 8, size), SYSTEM)
    quick, full = (
        best_of(tune_all(problem, None, 1 << 36, only_rivals=only)) for only in (True, False)
    )
    assert (quick.algorithm, quick.lanes, quick.waves) == (full.algorithm, full.lanes, full.waves)
