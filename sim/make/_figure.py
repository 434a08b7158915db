"""A figure that a benchmark measures, beside its target."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = ", ".join(f"{how} {to:.4g}" for how, to in bounds.items() if math.isfinite(to))
        verdict = f" ({target}: {'met' if self.met else 'MISSED'})" if target else ""
        return f"{self.what}: {self.value:,.2f} {self.unit}{verdict}"
