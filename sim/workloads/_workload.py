"""What every kind of workload file is read into."""

from dataclasses import dataclass
from functools import cached_property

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
    warnings: tuple[str, ...] = ()
    """A sentence for each thing that the reader dropped or guessed."""
    min_ranks: int = 0
    """The job has this many ranks even if the last of them are in no step's group."""

    @cached_property
    def ranks(self) -> int:
        highest = max((max(step.collective.group) for step in self.steps), default=-1)
        return max(highest + 1, self.min_ranks)


def sentence(note: str) -> str:
    """A note, as it is spelled when it is a warning too."""
    return f"{note[:1].upper()}{note[1:]}."
