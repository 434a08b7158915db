"""Compares the model with the RTL on collectives that calibration never sees: `make accuracy`."""

import argparse
import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from hccl_compiler.compiler import compile_program
from hccl_compiler.program import Program
from hccl_compiler.system import MTIA300, SLICE, System
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType
from sim.jobs.request import Request
from sim.model.engine import run_model
from sim.native.session import RtlSession
from sim.tools.files import replacing

MEAN_LIMIT, WORST_LIMIT = 0.04, 0.10


@dataclass(frozen=True)
class Point:
    system: str
    ranks: int
    collective: str
    size: str
    algorithm: str = "auto"
    memory: str = "hbm"
    racks: int = 1

    def __str__(self) -> str:
        return (
            f"{self.system:<9}{self.ranks:>5}{self.racks:>6}  {self.collective:<15}{self.size:>5}  "
            f"{self.memory:<7}"
        )

    def compile(self) -> Program:
        request = Request(collective=self.collective, ranks=self.ranks, size=self.size)
        return compile_program(
            request.make_collective(None, DType.FP32, seed=1),
            self._system(),
            algorithm=self.algorithm,
            memory="sram" if self.memory == "sram" else "hbm",
        )

    def _system(self) -> System:
        system = MTIA300 if self.system == "mtia300" else SLICE
        if self.racks == 1:
            return system
        changes = {"network.rack_size": -(-self.ranks // self.racks)}
        if system is SLICE:  # its one NIC must then be a scale-out one, on a link that it can pause
            changes |= {"network.scale_up_nics": 0, "network.scale_out_nics": 1}
            changes |= {"network.scale_out_latency_ns": 1400}
        return override_system(system, changes)


POINTS = (
    Point("slice", 2, "all_reduce", "4K"),
    Point("slice", 2, "all_reduce", "8M"),
    Point("slice", 2, "all_gather", "64K"),
    Point("slice", 2, "reduce_scatter", "512K", memory="sram"),
    Point("slice", 2, "send_recv", "1M"),
    Point("slice", 2, "broadcast", "16K"),
    Point("slice", 3, "all_reduce", "96K", "ring"),
    Point("slice", 3, "all_to_all_v", "768K"),
    Point("slice", 3, "reduce", "1M"),
    Point("slice", 3, "scatter", "48K"),
    Point("slice", 4, "all_reduce", "32K"),
    Point("slice", 4, "all_reduce", "2M"),
    Point("slice", 4, "all_gather", "1M", "ring"),
    Point("slice", 4, "reduce_scatter", "256K", "halving_doubling"),
    Point("slice", 4, "all_to_all", "4M"),
    Point("slice", 4, "gather", "4M"),
    Point("slice", 4, "broadcast", "512K", "tree"),
    Point("slice", 4, "all_reduce", "512K", "hierarchical", racks=2),
    Point("slice", 4, "all_to_all", "64K", racks=2),
    Point("slice", 7, "barrier", "0"),
    Point("slice", 7, "all_reduce", "128K", "tree", "sram"),
    Point("slice", 7, "reduce", "8K"),
    Point("slice", 8, "all_reduce", "4K"),
    Point("slice", 8, "all_reduce", "512K"),
    Point("slice", 8, "all_gather", "256K"),
    Point("slice", 8, "all_to_all_v", "128K"),
    Point("slice", 8, "scatter", "1M"),
    Point("slice", 16, "all_reduce", "64K"),
    Point("slice", 16, "reduce_scatter", "256K"),
    Point("slice", 16, "all_to_all", "16K"),
    Point("mtia300", 2, "all_reduce", "8M"),
    Point("mtia300", 2, "all_reduce", "16K"),
    Point("mtia300", 2, "all_gather", "8M"),
    Point("mtia300", 2, "reduce_scatter", "2M", memory="sram"),
    Point("mtia300", 2, "send_recv", "1M"),
    Point("mtia300", 2, "reduce", "4M"),
    Point("mtia300", 4, "all_to_all", "4M"),
    Point("mtia300", 4, "all_reduce", "1M"),
    Point("mtia300", 4, "gather", "512K"),
    Point("mtia300", 4, "all_reduce", "1M", racks=2),
    Point("mtia300", 4, "all_gather", "2M", racks=2),
    Point("mtia300", 4, "broadcast", "64K", racks=2),
    Point("mtia300", 16, "all_reduce", "4K"),
)


def rtl_cycles(programs: Sequence[Program], kept: Path | None = None) -> Iterator[int]:
    """Runs each program, unless the file `kept` has its result from an earlier call."""
    known: dict[str, int] = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for (system, ranks), group in groupby(programs, lambda each: (each.system, each.ranks)):
        with ExitStack() as stack:
            session = None
            for program in group:
                content = repr(system).encode() + program.wqes.tobytes()
                key = hashlib.sha256(content + program.subgraphs.tobytes()).hexdigest()
                if key not in known:
                    session = session or stack.enter_context(RtlSession(system, ranks))
                    known[key] = session.run(program, check=False).cycles or 0
                    if kept:
                        with replacing(kept) as draft:
                            draft.write_text(json.dumps(known))
                yield known[key]


def compare(points: Sequence[Point], kept: Path | None = None) -> list[float]:
    """Prints a row for each point, and gives the model's relative errors."""
    programs, errors = [point.compile() for point in points], list[float]()
    print(
        f"{'system':<9}ranks racks  {'collective':<15} size  memory {'algorithm':<17}"
        f"{'RTL':>8}{'model':>8}{'error':>8}"
    )
    for point, program, theirs in zip(points, programs, rtl_cycles(programs, kept), strict=True):
        ours, algorithm = run_model(program).cycles or 0, program.operations[0].algorithm
        errors.append(ours / theirs - 1)
        print(f"{point}{algorithm:<17}{theirs:>8}{ours:>8}{errors[-1]:>+8.1%}", flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", choices=("slice", "mtia300"), help="only this one's points")
    parser.add_argument("--keep", type=Path, help="a file of RTL results, to reuse and add to")
    options = parser.parse_args()
    points = [point for point in POINTS if options.system in (None, point.system)]
    sizes = [abs(error) for error in compare(points, options.keep)]
    mean = sum(sizes) / len(sizes)
    print(
        f"\n{len(sizes)} points: mean error {mean:.2%} (limit {MEAN_LIMIT:.0%}), "
        f"worst {max(sizes):.2%} (limit {WORST_LIMIT:.0%})"
    )
    sys.exit(mean > MEAN_LIMIT or max(sizes) > WORST_LIMIT)


if __name__ == "__main__":
    main()
