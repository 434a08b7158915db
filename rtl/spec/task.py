"""What the control block and the compute grid tell each other. docs/integration.md has the port."""

from amaranth.lib import data

__all__ = ["GridTask", "TaskDone"]


class GridTask(data.Struct):
    """A TASK entry, as the grid gets it. A stream has at most one outstanding."""

    number: 32
    stream: 4
    argument: 64


class TaskDone(data.Struct):
    """The outstanding task of `stream` has ended, and all that it wrote is in memory."""

    stream: 4
    failed: 1
