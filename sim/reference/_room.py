"""Refuses work that this machine's memory cannot hold, before it starts to swap."""

import os

from hccl_compiler.errors import HcclError


def require_memory(needed: int, work: str, advice: str) -> None:
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise HcclError(
            f"{work} needs about {needed / 1e9:,.0f} GB of memory, and this machine has "
            f"{present / 1e9:,.0f} GB; {advice}"
        )
