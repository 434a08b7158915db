"""Times the compiler and the verifier: python -m tests.compiler.benchmark [RANKS ...]

Each row is a 1 GiB AllReduce on `mtia300`. Times are CPU seconds, without imports. Each row runs in
a process of its own, so that its peak memory is its own.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.system import MTIA300
from hccl_compiler.verifier import verify

MOST_RANKS_TO_VERIFY = 128
COLUMNS = "ranks", "algorithm", "WQEs", "compile (s)", "us a WQE", "verify (s)", "peak GB"


def all_reduce(ranks, size=1 << 30):
    return Collective(kind=Kind.ALL_REDUCE, group=tuple(range(ranks)), count=size // 4)


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def report(ranks, *, prove=False, **options):
    if prove:
        verify(compile_program(all_reduce(2, 1024), MTIA300))  # loads the compiled loops
    program, seconds = timed(compile_program, all_reduce(ranks), MTIA300, **options)
    proof = f"{timed(verify, program)[1]:.1f}" if prove else "-"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    wqes, algorithm = len(program.wqes), program.operations[0].algorithm
    each = seconds / max(wqes, 1) * 1e6
    show(ranks, algorithm, f"{wqes:,}", f"{seconds:.2f}", f"{each:.2f}", proof, f"{peak:.1f}")


def show(*cells):
    print("".join(f"{cell:>14}" for cell in cells), flush=True)


def main(rank_counts):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        show(*COLUMNS)
        for ranks in rank_counts:
            pool.submit(report, ranks).result()
        print("\nWith ever smaller chunks:")
        for kib in (256, 64, 16):
            pool.submit(report, 16, algorithm="ring", chunk_bytes=kib << 10).result()
        print("\nWith the proof:")
        for ranks in rank_counts:
            if ranks <= MOST_RANKS_TO_VERIFY:
                pool.submit(report, ranks, prove=True).result()


if __name__ == "__main__":
    main([int(ranks) for ranks in sys.argv[1:]] or [16, 128, 1024, 4096])
