"""Bounds on a workload, which keep it within memory. docs/limits.md lists them."""

from hccl_compiler.errors import HcclError

MAX_TABLE_BYTES = 16 << 20
MAX_STEPS = 1_000_000
"""Over all seeds of a replay."""
MAX_SYSTEMS = 100
MAX_REPEAT = 10**9
MAX_STEP_BYTES = 10**13
MAX_PAIRS = 1 << 26
"""An uneven exchange keeps a count for each pair of its ranks, at about 40 bytes each."""
MAX_MEMBERS = 1 << 26
"""The ranks of all steps' groups together, where steps that are alike count once."""
MAX_PARTS = 1 << 24
"""The ranks of all nodes of a graph together, and also their dependencies."""
MAX_FACTOR = 10**6
"""By which compute may be slowed."""
MAX_TALKING_STREAMS = 256
"""Streams of communication on one rank."""
MAX_WHOLE_EFFORT_S = 300
"""Of a graph that is run as one program, as `_effort` counts."""
MAX_RTL_CYCLES = 10**10
"""Of the compute of a graph that runs on the RTL, over all its ranks."""


def require_few_pairs(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise HcclError(
            f"the all_to_all_v steps have more than the limit of {MAX_PAIRS:,} pairs of ranks in "
            "all; use fewer steps or ranks"
        )
