"""Fills the model's tables of compute tasks."""

import math
from typing import Any

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from rtl.spec.wqe import ELEMENT_BYTES
from sim.model._records import table
from sim.model._tables import Span, Task
from sim.model.grid import Kernel


def task_tables(program: Program, endless: Kernel | None, time_slice: float) -> tuple[Any, Any]:
    """`State.tasks` and `State.results`. An `endless` kernel takes the place of all tasks."""
    if endless:
        return table(Task, 1, **_load(endless, time_slice)), table(Span, 0)
    tasks, written = table(Task, len(program.tasks)), []
    for row, task in enumerate(program.tasks):
        if task.kernel and task.steps < 1:
            raise HcclError(f"task {task.name!r} must make at least one step, not {task.steps}")
        if not all(0 <= index < len(program.tensors) for index in task.writes):
            raise HcclError(f"task {task.name!r} writes a tensor that the program lacks")
        load = _load(task.kernel, time_slice) if task.kernel else {}
        span = {"first_result": len(written), "end_result": len(written) + len(task.writes)}
        tasks[row] = table(Task, 1, steps=task.steps, **span, **load)[0]
        written += [program.tensors[index] for index in task.writes]
    return tasks, table(
        Span,
        len(written),
        address=[tensor.address for tensor in written],
        bytes=[max(each.lengths, default=0) * ELEMENT_BYTES[each.dtype] for each in written],
    )


def _load(kernel: Kernel, time_slice: float) -> dict[str, float]:
    pieces = math.ceil(kernel.port_cycles / time_slice)
    divided = ("port_cycles", "hbm_read", "hbm_write", "sram_read", "sram_write")
    each = {name: getattr(kernel, name) / pieces for name in divided}
    return {"compute": kernel.compute_cycles, "pieces": pieces, **each}
