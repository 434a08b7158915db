"""Workloads: lists of collectives, written by hand or recorded. docs/workloads.md is the manual."""

from sim.workloads._load import load_workload
from sim.workloads._replay import Replay, TimedStep, replay
from sim.workloads._workload import Skipped, Step, Workload

__all__ = ["Replay", "Skipped", "Step", "TimedStep", "Workload", "load_workload", "replay"]
