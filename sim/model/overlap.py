"""The overlap experiment: a kernel on every compute grid, beside a collective."""

from dataclasses import dataclass

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.model._census import census_of
from sim.model._limits import require_few_steps
from sim.model._pace import packets_in_train
from sim.model.engine import simulate
from sim.model.grid import Kernel

__all__ = ["Overlap", "overlap"]


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """How much longer each takes beside the other than alone: 0.2 is 20%."""

    kernel_slowdown: float
    collective_slowdown: float
    warnings: tuple[str, ...] = ()


def overlap(program: Program, kernel: Kernel, *, train_packets: int | None = None) -> Overlap:
    """The kernel repeats for as long as the program runs. They share nothing but memory."""
    census = census_of(program.wqes)
    train = packets_in_train(program, census) if train_packets is None else train_packets
    program_alone = simulate(program, train_packets=train)
    require_few_steps(program, census, train, kernel_cycles=program_alone.result.cycles or 0)
    together = simulate(program, kernel=kernel, train_packets=train)
    cycles = together.result.cycles or 1
    idle = ProgramBuilder(program.system, 1).build()
    kernel_alone = simulate(idle, kernel=kernel, kernel_cycles=cycles, train_packets=train)
    if together.step_cycles is None or kernel_alone.step_cycles is None:
        raise HcclError(
            f"the program ends after {cycles:,} cycles, before {kernel.name} has moved one tile"
        )
    return Overlap(
        kernel_slowdown=together.step_cycles / kernel_alone.step_cycles - 1,
        collective_slowdown=cycles / (program_alone.result.cycles or 1) - 1,
        warnings=together.result.warnings,
    )
