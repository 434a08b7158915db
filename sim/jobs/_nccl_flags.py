"""The options of nccl-tests that are not ours as well, and what `mtia bench` makes of each.

The list follows `longopts` in nccl-tests' src/common.cu. This module imports nothing slow, as
the command line reads it for --help.
"""

from typing import NamedTuple

MAX_VALUE = (1 << 31) - 1  # nccl-tests keeps each in an int


class NcclFlag(NamedTuple):
    """A value that is not in `usual` draws a note or a refusal. With none usual, any value does."""

    short: str
    long: str
    usual: tuple[int, ...] = ()
    note: str = ""
    """Why the value changes nothing, or where to find what it would print."""
    refusal: str = ""
    """Why the value cannot be honoured, and what to use instead."""


_EACH_LAUNCH = "--json gives the time of each launch after those of -w"
_NO_HOST = "no CUDA stream, graph or kernel takes part"

NCCL_FLAGS = (
    NcclFlag("-N", "--run_cycles", (1,), "the simulation gives the same times in every run"),
    NcclFlag("-z", "--blocking", (0,), "a rank starts each launch when its own last one has ended"),
    NcclFlag("-I", "--per_iter_timing", (0,), _EACH_LAUNCH),
    NcclFlag("-K", "--per_iter_skip", (0,), _EACH_LAUNCH),
    NcclFlag("-G", "--cudagraph", (0,), _NO_HOST),
    NcclFlag("-y", "--stream_null", (0,), _NO_HOST),
    NcclFlag("-x", "--cta_policy", (0,), _NO_HOST),
    NcclFlag("-V", "--device_cta_count", (16,), _NO_HOST),
    NcclFlag("-c", "--check", (1,), "an engine that moves data checks every launch once"),
    NcclFlag("-p", "--parallel_init", (0,), "setting up is not timed"),
    NcclFlag("-R", "--local_register", (0,), "buffers are always registered"),
    NcclFlag("-T", "--timeout", (0,), "a run that is stuck is found and reported"),
    NcclFlag("-C", "--report_cputime", (0,), "times are the device's; --json also gives wall_s"),
    NcclFlag("-S", "--report_timestamps", (0,), "time is simulated; --json also gives wall_s"),
    NcclFlag("-M", "--memory_report", (0,), "`mtia show` lists the memory that a program takes"),
    NcclFlag("-U", "--tuning", (0,), "`mtia compile --explain` says which algorithm is chosen"),
    # 1, the mean over ranks, is nccl-tests' default, so it gives what leaving -a out gives.
    NcclFlag("-a", "--average", (1, 3), refusal="a time is that of the slowest rank; use -a 3"),
    NcclFlag(
        "-m",
        "--agg_iters",
        (1,),
        refusal="a launch holds one collective; use -m 1, or give `compile_program` several",
    ),
    NcclFlag("-J", "--output_file", refusal="our JSON has other keys; use --json > FILE"),
    NcclFlag("-u", "--unalign", (0,), refusal="the compiler aligns every buffer; use -u 0"),
    NcclFlag("-D", "--device_implementation", (0,), refusal="use --algorithm to choose how to run"),
    NcclFlag("-H", "--host_rma_implementation", refusal="use --algorithm to choose how to run"),
)
