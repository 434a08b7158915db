"""Design sweeps: a grid of systems, and collectives or workloads. docs/sweeps.md is the manual."""

from sim.sweep._file import load_sweep
from sim.sweep._point import Point
from sim.sweep._run import Outcome, run_sweep

__all__ = ["Outcome", "Point", "load_sweep", "run_sweep"]
