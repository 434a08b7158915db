"""Hands the streams' tasks to the compute grid, and hears of their ends."""

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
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
        for offers, port in zip(self.tasks, arbiter.i, strict=True):
            chain(m, offers, port)

        streams = range(len(self.tasks))
        outstanding, taken, reported = (
            Signal(len(streams), name=name) for name in ("outstanding", "taken", "reported")
        )
        m.d.comb += [
            taken.eq(Cat(fires(tasks) & (tasks.p.stream == number) for number in streams)),
            reported.eq(Cat(done.valid & (done.payload.stream == number) for number in streams)),
        ]
        m.d.sync += [
            outstanding.eq((outstanding | taken) & ~reported),
            self.ended.eq((outstanding | taken) & reported),
        ]
        self._check(Checks(m, platform), outstanding, taken, reported)
        return m

    def _check(self, checks: Checks, outstanding: Signal, taken: Signal, reported: Signal) -> None:
        tasks, done = self.grid.tasks, self.grid.done
        for number, offers in enumerate(self.tasks):
            checks.expect_stable("a stream with a task", offers)
            checks.expect(
                "a stream offers a task of its own, once its last has ended",
                (offers.p.stream == number) & ~outstanding[number],
                when=offers.valid,
            )
        checks.guarantee_stable("the grid port", tasks)
        checks.guarantee("the grid gets one task of a stream at a time", taken & outstanding == 0)

        checks.cover("the grid makes a task wait", tasks.valid & ~tasks.ready)
        checks.cover("every stream has a task at the grid", outstanding.all())
        checks.cover("a task ends in the cycle in which it is taken", taken & reported)
        checks.cover("a task fails", self.ended.any() & self.failed)
        checks.cover(
            "the grid reports no task", done.valid & (reported & (outstanding | taken) == 0)
        )
        checks.cover("a task is handed out during an abort", self.cancel & taken.any())
        checks.cover("a task ends during an abort", self.cancel & self.ended.any())
