"""How often a program is launched, and how late each rank starts."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program

MAX_LAUNCHES = 100_000
MAX_STARTS = 1 << 24
"""Launches times ranks. A run keeps a few numbers for each."""
MAX_SKEW_US = 1_000_000

_DELAY_STREAM = 1 << 40  # no member has this number, so delays and data are drawn apart
_SEED_STRIDE = 0x9E37_79B9_7F4A_7C15  # 2^64 over the golden ratio keeps the seeds far apart


@dataclass(frozen=True)
class Launches:
    """`warmup` launches that are not timed, and then `repeat` that are."""

    repeat: int = 1
    warmup: int = 0
    skew_us: float = 0

    def __post_init__(self) -> None:
        for name, count, least in (("timed", self.repeat, 1), ("warm-up", self.warmup, 0)):
            if not (isinstance(count, Integral) and least <= count <= MAX_LAUNCHES):
                raise HcclError(
                    f"the number of {name} launches must be a whole number from {least} to "
                    f"{MAX_LAUNCHES:,}, not {quoted(count)}"
                )
        if not (isinstance(self.skew_us, Real) and 0 <= self.skew_us <= MAX_SKEW_US):
            raise HcclError(
                f"the skew must be from 0 to {MAX_SKEW_US:,} us, not {quoted(self.skew_us)}"
            )

    def __str__(self) -> str:
        warmup = f", after {self.warmup:,} to warm up" if self.warmup else ""
        skew = f", with ranks up to {self.skew_us:,.10g} us late" if self.skew_us else ""
        return f"{self.repeat:,}{warmup}{skew}"

    @property
    def count(self) -> int:
        return self.warmup + self.repeat

    @property
    def is_single(self) -> bool:
        """One launch, which all ranks start in the same cycle."""
        return self.count == 1 and not self.skew_us

    def require_fit(self, program: Program) -> None:
        if self.count > 1 and program.launch_counter is None:
            raise HcclError(
                f"this program cannot be launched {self.count:,} times back to back: it has no "
                "launch counter, so its host would have to clear its flags in between; compile it "
                "again, or if it is hand-written, use ProgramBuilder.launch_counter"
            )
        if self.count * program.ranks > MAX_STARTS:
            raise HcclError(
                f"{self.count:,} launches on {program.ranks:,} ranks are too many: "
                f"the limit on their product is {MAX_STARTS:,}"
            )

    def delays(self, program: Program, seed: int) -> NDArray[np.int64]:
        """By launch and rank, the cycles by which it starts late. All engines use these."""
        generator = np.random.default_rng([seed % 2**64, _DELAY_STREAM])
        most = program.system.cycles(self.skew_us * 1000)
        return generator.integers(0, most, (self.count, program.ranks), np.int64, endpoint=True)


def seed_of_launch(seed: int, launch: int) -> int:
    """For the data of a launch, counted from 0. The first has that of a single run."""
    return seed + launch * _SEED_STRIDE
