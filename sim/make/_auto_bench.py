"""Judges `auto` and `--explain` by the model, on seeded collectives: `make auto-bench`."""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.passes.chunking import Problem, pose
from hccl_compiler.passes.survey import survey
from hccl_compiler.passes.tuning import Tuning, best_of, tune_all
from hccl_compiler.program import MAX_WQES
from hccl_compiler.system import MTIA300, System
from hccl_compiler.system_file import override_system
from sim.model.engine import run_model
from sim.tools.process import announce

_POINTS, _LARGE_POINTS = 100, 10
_KINDS = [kind for kind in Kind if kind != Kind.BARRIER]
_NIC_SPLITS = [(8, 2), (8, 2), (8, 4), (10, 2), (6, 6), (4, 2)]
_MOST_WQES = 8 << 20  # a finer chunk is not tried, as `auto` would never spend so many
_COLUMNS = (
    *("collective", "ranks", "size", "NICs", "auto", "time (us)"),
    *("best", "chunk", "auto over best", "estimate over model"),
)


@dataclass(frozen=True)
class Point:
    collective: Collective
    size: int
    system: System


@dataclass(frozen=True)
class Verdict:
    auto: Tuning
    time_us: float
    best: tuple[float, str, int | None]
    """The least time, with its algorithm and the chunk that was asked for."""

    @property
    def loss(self) -> float:
        return self.time_us / self.best[0] - 1

    @property
    def error(self) -> float:
        return self.auto.estimate.time / 1000 / self.time_us - 1


def draw_points(seed: int) -> Iterator[Point]:
    """Ranks and sizes are spread evenly on a log scale. The last ten have over 128 ranks."""
    draw = random.Random(seed)
    for number in range(_POINTS):
        low, high = (1, 7) if number < _POINTS - _LARGE_POINTS else (7.2, 10)
        ranks = round(2 ** draw.uniform(low, high))
        if ranks > MTIA300.network.rack_size and draw.random() < 0.75:  # most jobs fill their racks
            ranks += -ranks % MTIA300.network.rack_size
        size = max(1 << draw.randint(10, 30), 1 << (16 * ranks).bit_length())
        up, out = draw.choice(_NIC_SPLITS)
        system = override_system(MTIA300, {"network": {"scale_up_nics": up, "scale_out_nics": out}})
        yield Point(
            Collective.of_size(draw.choice(_KINDS), ranks, size, dtype="bf16"), size, system
        )


def link_bound_us(problem: Problem, tuning: Tuning) -> float:
    """What the busiest rank's bytes take on all of its NICs."""
    system, load = problem.system, survey(problem, tuning.algorithm, MAX_WQES).total
    local, remote = load.local.item(), load.remote.item()
    nics = system.network.nics, max(system.network.scale_out_nics, 1)
    return max(max(local, remote) / nics[0], remote / nics[1]) / system.link_payload_gb_per_s / 1000


def time_us(point: Point, algorithm: str, chunk_bytes: int | None) -> float:
    program = compile_program(
        point.collective, point.system, algorithm=algorithm, chunk_bytes=chunk_bytes
    )
    return run_model(program).time_us or 0


def judge(point: Point) -> Verdict:
    """Tries each algorithm with its own chunk, `auto`'s, a quarter of that and four times it."""
    problem = pose(point.collective, point.system)
    found = tune_all(problem, None, point.system.memory.hbm.bytes // 2)
    auto = best_of(found)
    auto_us = time_us(point, "auto", None)
    best = auto_us, auto.algorithm.name, None
    chunks = {max(auto.chunk_bytes // 4, 2), auto.chunk_bytes, 4 * auto.chunk_bytes}
    for name, tuning in found.items():
        if not isinstance(tuning, Tuning) or link_bound_us(problem, tuning) >= best[0]:
            continue
        for chunk in [None] * (tuning is not auto) + sorted(chunks):
            if chunk and tuning.wqes * tuning.chunk_bytes / chunk > _MOST_WQES:
                continue
            with suppress(HcclError):  # it does not fit with this chunk
                best = min(best, (time_us(point, name, chunk), name, chunk), key=lambda x: x[0])
    return Verdict(auto, auto_us, best)


def _row(point: Point, verdict: Verdict) -> tuple[object, ...]:
    network, (_, best, chunk) = point.system.network, verdict.best
    return (
        *(point.collective.kind, point.collective.members, f"{point.size:,}"),
        f"{network.scale_up_nics}+{network.scale_out_nics}",
        *(verdict.auto.algorithm.name, f"{verdict.time_us:,.1f}"),
        *(best, f"{chunk:,}" if chunk else "", f"{verdict.loss:+.1%}", f"{verdict.error:+.1%}"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    points, verdicts = list(draw_points(parser.parse_args().seed)), list[Verdict]()
    for number, point in enumerate(points, 1):
        announce(f"point {number} of {_POINTS}")
        verdicts.append(judge(point))
    print(render_table(_COLUMNS, map(_row, points, verdicts), right=(1, 2, 5, 7, 8, 9)))
    targets = [
        ("auto is within 5% of the best", sum(each.loss <= 0.05 for each in verdicts), 95),
        ("auto is within 15% of the best", sum(each.loss <= 0.15 for each in verdicts), 100),
        ("the estimate is within 20%", sum(abs(each.error) <= 0.2 for each in verdicts), 90),
    ]
    for claim, count, least in targets:
        print(f"{claim} at {count} points: {'met' if count >= least else 'MISSED'} ({least})")
    print(f"{time.process_time() / 60:.1f} CPU minutes")
    sys.exit(any(count < least for _, count, least in targets))


if __name__ == "__main__":
    main()
