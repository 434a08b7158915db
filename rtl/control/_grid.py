"""Hands the streams' tasks to the compute grid, and hears of their ends."""

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.streams import Arbiter, chain, fires
from rtl.spec.task import GridTask, TaskDone


class GridPort(wiring.Signature):
    """The chip's side. docs/integration.md is its manual.

    `done` is always accepted. `cancel` is high while an abort waits: the grid should end its tasks
    early, but must still take those that are offered, and report each one done.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "tasks": Out(stream.Signature(GridTask)),
                "done": In(wiring.Signature({"valid": Out(1), "payload": Out(TaskDone)})),
                "cancel": Out(1),
            }
        )


class TaskDesk(wiring.Component):
    """Passes each stream's `tasks` to the `grid`, and answers each with a pulse of its `ended` bit.

    `failed` is valid with that pulse. `progress` pulses when a task is handed out or ends.
    """

    def __init__(self, streams: int) -> None:
        super().__init__(
            {
                "tasks": In(stream.Signature(GridTask)).array(streams),
                "ended": Out(streams),
                "failed": Out(1),
                "cancel": In(1),
                "progress": Out(1),
                "grid": Out(GridPort()),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tasks, done = self.grid.tasks, self.grid.done
        m.submodules.arbiter = arbiter = Arbiter(GridTask, inputs=len(self.tasks))
        chain(m, arbiter.o, tasks)
        m.d.comb += [
            self.grid.cancel.eq(self.cancel),
            self.progress.eq(fires(tasks) | self.ended.any()),
        ]
        m.d.sync += self.failed.eq(done.payload.failed)
        for number, offers in enumerate(self.tasks):
            chain(m, offers, arbiter.i[number])
            outstanding = Signal(name=f"outstanding{number}")
            held = outstanding | fires(tasks) & (tasks.p.stream == number)
            reported = done.valid & (done.payload.stream == number)
            m.d.sync += [outstanding.eq(held & ~reported), self.ended[number].eq(held & reported)]
        return m
