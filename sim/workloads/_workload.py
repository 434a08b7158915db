"""What every kind of workload file is read into."""

from dataclasses import dataclass

from hccl_compiler.collective import Collective


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    collective: Collective
    repeat: int = 1
    algorithm: str = "auto"


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """Records of a trace that are not replayed."""

    name: str
    count: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    steps: tuple[Step, ...]
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()
    """What had to be assumed."""
    built_in: bool = False

    @property
    def ranks(self) -> int:
        return 1 + max((max(step.collective.group) for step in self.steps), default=-1)
