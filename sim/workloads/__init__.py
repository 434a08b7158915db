"""Workloads: graphs of compute and communication, written or recorded. See docs/workloads.md."""

from sim.workloads._builder import WorkloadBuilder
from sim.workloads._load import load_workload
from sim.workloads._replay import Replay, TimedStep, replay
from sim.workloads._save import save_workload
from sim.workloads._schedule import Stretch
from sim.workloads._workload import Skipped, Step, Workload

__all__ = [
    "Replay",
    "Skipped",
    "Step",
    "Stretch",
    "TimedStep",
    "Workload",
    "WorkloadBuilder",
    "load_workload",
    "replay",
    "save_workload",
]
