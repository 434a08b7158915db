from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[3] / "shared" / "data" / "msccl"
_ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no third-party files in {_FOLDER}"))

published_files = pytest.mark.parametrize(
    "path", sorted(_FOLDER.glob("*.xml")) or [_ABSENT], ids=lambda path: path and path.stem
)


def step(kind, source="i0", destination="o0", *, after=(-1, -1)):
    return (
        f'type="{kind}" srcbuf="{source[0]}" srcoff="{source[1:]}" dstbuf="{destination[0]}" '
        f'dstoff="{destination[1:]}" cnt="1" depid="{after[0]}" deps="{after[1]}" hasdep="0"'
    )


def two_gpus(coll, chunks, blocks_of, *, inplace=0):
    """An algorithm from `blocks_of(rank, peer)`, which gives the send, recv and steps of each."""
    lines = [
        f'<algo name="é" coll="{coll}" ngpus="2" nchunksperloop="{chunks}" inplace="{inplace}">'
    ]
    for rank in range(2):
        lines.append(f'<gpu id="{rank}" s_chunks="1">')
        for number, (send, recv, steps) in enumerate(blocks_of(rank, 1 - rank)):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="0">')
            lines += [f'<step s="{index}" {text}/>' for index, text in enumerate(steps)]
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>\n"])
