from pathlib import Path

import pytest

from sim.reference.engine import run_reference
from sim.reference.oracle import random_inputs, wrong_elements
from tests.relaunchable import wrong_launches

OURS = Path(__file__).parent / "algorithms"
_PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "msccl"  # absent in a plain clone

sample_files = pytest.mark.parametrize(
    "path", sorted([*OURS.glob("*.xml"), *_PUBLISHED.glob("*.xml")]), ids=lambda path: path.stem
)


def step(kind, source="i0", destination="o0", *, after=(-1, -1), count=1):
    return (
        f'type="{kind}" srcbuf="{source[0]}" srcoff="{source[1:]}" dstbuf="{destination[0]}" '
        f'dstoff="{destination[1:]}" cnt="{count}" depid="{after[0]}" deps="{after[1]}"'
    )


def two_gpus(coll, chunks, blocks_of, *, inplace=0):
    """An algorithm from `blocks_of(rank, peer)`, which gives the send, recv and steps of each."""
    return algorithm(coll, chunks, [blocks_of(0, 1), blocks_of(1, 0)], inplace=inplace)


def algorithm(coll, chunks, gpus, *, inplace=0, name="é", scratch=1):
    lines = [
        f'<algo name="{name}" coll="{coll}" ngpus="{len(gpus)}" nchunksperloop="{chunks}" '
        f'inplace="{inplace}">'
    ]
    for rank, blocks in enumerate(gpus):
        lines.append(f'<gpu id="{rank}" s_chunks="{scratch}">')
        for number, (send, recv, steps) in enumerate(blocks):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="0">')
            lines += [f'<step s="{index}" {text}/>' for index, text in enumerate(steps)]
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>\n"])


def assert_right(program):
    collective = program.operations[0].collective
    inputs = random_inputs(collective, 1)
    [outputs] = run_reference(program, [inputs], seed=1)
    assert sum(map(len, outputs))
    assert not any(mask.any() for mask in wrong_elements(collective, inputs, outputs))
    assert wrong_launches(program, 4, seed=1) == 0
