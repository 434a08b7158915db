"""The operations and tasks of a graph, for a summary and for JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import NONE, Program

_MOST_ROWS = 20


def tasks_as_json(program: Program, task_cycles: NDArray[np.int64] | None) -> list[dict[str, Any]]:
    """An entry for each name. The times are over its ranks, and None if the engine keeps none."""
    us_per_cycle = 1e6 / program.system.chip.clock_hz
    indices: dict[str, list[int]] = {}
    for index, task in enumerate(program.tasks):
        indices.setdefault(task.name, []).append(index)
    held = program.packets["task"]
    ranks = np.bincount(held[held != NONE], minlength=len(program.tasks))
    spans: dict[str, list[tuple[int, int]]] = {}
    for _, index, start, end in [] if task_cycles is None else task_cycles.tolist():
        spans.setdefault(program.tasks[index].name, []).append((start, end))
    entries: list[dict[str, Any]] = []
    for name, own in indices.items():
        times: dict[str, float | None] = dict.fromkeys(("time_us", "start_us", "end_us"))
        if name in spans:
            start, end = np.array(spans[name]).T * us_per_cycle
            times = dict(
                zip(times, map(float, ((end - start).mean(), start.min(), end.max())), strict=True)
            )
        entries.append({"name": name, "ranks": int(ranks[own].sum()), **times})
    return entries


def task_rows(program: Program, task_cycles: NDArray[np.int64] | None) -> list[tuple[str, str]]:
    def text(entry: dict[str, Any]) -> str:
        where = f"{entry['name']}, on {entry['ranks']:,} rank{'s' * (entry['ranks'] != 1)}"
        return where if entry["time_us"] is None else f"{where}: {entry['time_us']:,.2f} us"

    return shortened("task", [text(entry) for entry in tasks_as_json(program, task_cycles)])


def shortened(label: str, texts: list[str]) -> list[tuple[str, str]]:
    if len(texts) > _MOST_ROWS:
        texts = [*texts[: _MOST_ROWS - 1], f"and {len(texts) - _MOST_ROWS + 1:,} more"]
    return [(label, text) for text in texts]
