"""`mtia cache`."""

import json as json_module
from itertools import groupby
from typing import Annotated

import typer

from sim.cli import options as o

_STALE_DAYS = 14
_MAX_DAYS = 36_500


def cache(
    clear_stale: Annotated[
        bool, typer.Option("--clear-stale", help="Remove the stale entries.")
    ] = False,
    days: Annotated[
        int,
        o.option(
            "N",
            f"What is unused for N days is stale. [default: {_STALE_DAYS}]",
            min=0,
            max=_MAX_DAYS,
        ),
    ] = _STALE_DAYS,
    json: o.Json = False,
) -> None:
    """Show the cached tools and simulators, or clear those that are stale."""
    from hccl_compiler._printable import printable
    from hccl_compiler._tabulate import render_table
    from sim.tools._cache_entries import cache_entries, remove
    from sim.tools.cache import cache_root

    entries = cache_entries()
    removed = [each for each in entries if clear_stale and each.is_stale(days) and remove(each)]
    kept = sorted((each for each in entries if each not in removed), key=lambda each: each.kind)
    kinds = []
    for kind, grouped in groupby(kept, key=lambda each: each.kind):
        group = list(grouped)
        stale = [each for each in group if each.is_stale(days)]
        kinds.append(
            {
                "kind": kind,
                "entries": len(group),
                "bytes": sum(each.bytes for each in group),
                "stale_entries": len(stale),
                "stale_bytes": sum(each.bytes for each in stale),
            }
        )
    freed = sum(each.bytes for each in removed)
    warnings = [
        f"{each.folder.name} is being built, so it was left alone."
        for each in kept
        if clear_stale and each.is_stale(days)
    ]
    if json:
        found = {"folder": str(cache_root()), "kinds": kinds, "freed_bytes": freed}
        print(json_module.dumps(found | {"warnings": warnings}))
        return

    print(f"{printable(str(cache_root()))} holds {_megabytes(sum(e.bytes for e in kept))} MB.")
    if kinds:
        rows = [
            (kind, count, _megabytes(size), stale, _megabytes(stale_size))
            for kind, count, size, stale, stale_size in (each.values() for each in kinds)
        ]
        print(render_table(("kind", "entries", "MB", "stale", "stale MB"), rows, right=range(1, 5)))
    if clear_stale:
        print(f"Removed {len(removed)} of {len(entries)} entries, freeing {_megabytes(freed)} MB.")
    for warning in warnings:
        print(f"warning: {printable(warning)}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"
