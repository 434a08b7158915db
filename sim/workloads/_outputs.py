"""The files that `mtia replay` saves."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hccl_compiler._files import WriteError, is_stream, require_writable
from sim.results.plots import plot_times, require_plot_path
from sim.tools._deferred import deferring
from sim.tools.files import require_distinct
from sim.workloads._comparison import Comparison
from sim.workloads._figures import label
from sim.workloads._perfetto import write_perfetto
from sim.workloads._replay import Replay
from sim.workloads._save import save_workload
from sim.workloads._timeline import plot_timeline


@dataclass(frozen=True, kw_only=True)
class Outputs:
    plot: Path | None
    trace: Path | None
    save: Path | None

    def check(self, **inputs: Iterable[str | Path | None]) -> None:
        """Call it before the slow work, with the files that each option reads."""
        if self.plot:
            require_plot_path(self.plot)
        for path in (self.trace, self.save):
            if path and not is_stream(path):
                require_writable(path)
        for option, sources in inputs.items():
            for source in sources:
                require_distinct(written=asdict(self), read={option: source})

    def write(self, comparison: Comparison) -> list[WriteError]:
        """Saves those of the first seed, and gives the failure of each that it could not."""
        replays, unsaved = comparison.runs[0], list[WriteError]()
        if self.plot:
            with deferring(unsaved):
                if replays[0].workload.nodes:
                    plot_timeline(self.plot, replays, list(comparison.phrases()))
                else:
                    _plot_steps(self.plot, replays)
        if self.trace:
            with deferring(unsaved):
                write_perfetto(self.trace, replays)
        if self.save:
            with deferring(unsaved):
                save_workload(replays[0].workload, self.save)
        return unsaved


def _plot_steps(path: Path, replays: Sequence[Replay]) -> None:
    workload = replays[0].workload
    series = {
        f"{label(each)}: {each.total_us:,.0f} µs": [op.time_us for op in each.ops]
        for each in replays
    }
    steps = [f"{step.name} {step.collective.kind}" for step in workload.steps]
    plot_times(path, f"{workload.name} on {workload.ranks} ranks", steps, series)
