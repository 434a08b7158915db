"""Meta's published results beside ours. docs/model.md is the manual."""

from sim.reproduce._experiments import EXPERIMENTS
from sim.reproduce._report import Row, Settings, as_text

__all__ = ["EXPERIMENTS", "Row", "Settings", "as_text"]
