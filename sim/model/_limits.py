"""Refuses a job that is too large for the model, before it has taken the time or the memory."""

import numpy as np

from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Program
from sim.model._census import Census
from sim.model.grid import PES

MAX_STEPS = 1 << 32
"""Trains, and time slices of NMCs and of the grid, over all ranks and launches; and also WQEs.
So many take an hour or more."""
MAX_TABLE_BYTES = 8 << 30
"""For each of the tables that has a row for every rank and every flag, or every QP number."""
MAX_PENDING_EVENTS = 1 << 26
"""About one for each WQE or train that is under way at the same moment."""


def require_few_steps(
    program: Program, census: Census, train: int, kernel_cycles: float = 0, launches: int = 1
) -> None:
    """`train` is the packets in a train, and `kernel_cycles` the time for which the grid runs.

    The kernels of the program's own tasks are counted too.
    """
    wqes, chip = program.wqes, program.system.chip
    sent, reduced = launches * census.sent_bytes, launches * census.reduced_bytes
    train_bytes = train * program.system.mtu
    kernel_cycles += launches * _task_port_cycles(program) / program.ranks
    port_cycles = reduced / chip.nmc.width + kernel_cycles * program.ranks * PES
    steps = (sent + port_cycles * chip.nic.width) / train_bytes
    if steps > MAX_STEPS:
        grid = f", and runs a kernel for {kernel_cycles:.3g} cycles" if kernel_cycles else ""
        raise HcclError(
            f"this job is too large for the model: it sends {sent / 1e9:,.0f} GB and reduces "
            f"{reduced / 1e9:,.0f} GB over all ranks{grid}. That is {steps:.2g} steps of "
            f"{train_bytes:,} bytes, and the limit is {MAX_STEPS:.2g}; use a smaller size or "
            "fewer ranks"
        )
    if launches * len(wqes) > MAX_STEPS:
        raise HcclError(
            f"this job is too large for the model: it runs {len(wqes):,} WQEs {launches:,} times, "
            f"and the limit is {MAX_STEPS:.2g} in all; use fewer launches"
        )


def _task_port_cycles(program: Program) -> float:
    """For one processing element of each rank, in all. A step is at least one event."""
    chip = program.system.chip
    least = program.system.mtu / chip.nic.width
    each = [
        task.steps * max(task.kernel.port_cycles, least) if task.kernel else 0.0
        for task in program.tasks
    ]
    tasks = program.packets["task"]
    return float(np.array(each, float)[tasks[tasks != NONE]].sum())


def require_small_table(what: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise HcclError(
            f"this program is too large for the model: {what} would take {size / 2**30:,.0f} GiB, "
            f"and the limit is {MAX_TABLE_BYTES >> 30} GiB"
        )


def require_few_events(pending: int) -> None:
    if pending > MAX_PENDING_EVENTS:
        raise HcclError(
            f"this job is too large for the model: more than {MAX_PENDING_EVENTS:,} packets and "
            "WQEs are under way at once; use a smaller size, or a system with smaller latencies "
            "and switch buffers"
        )
