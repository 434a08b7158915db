"""What `mtia run` and `mtia compile` do."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hccl_compiler import verifier
from hccl_compiler._files import WriteError, is_stream, require_writable
from hccl_compiler.compiler import explain_choice
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.program_file import save_program
from hccl_compiler.show import listing
from sim._engines import require_support
from sim.fabric import Impairments
from sim.inputs._launches import Launches
from sim.inputs._slots import as_static, is_one_dynamic, out_of_slots
from sim.inputs.tensors import inputs_from_rows, save_rows
from sim.jobs.request import Request, choose_engine, only_collective
from sim.native.cluster import Waves
from sim.native.session import Progress, RtlOptions
from sim.reference.dtypes import Tensors
from sim.results._link_plot import plot_link_load
from sim.results.base import BaseResult
from sim.results.plots import require_plot_path
from sim.results.result import Result
from sim.results.trace import write_trace
from sim.run import RecordingError, require_room, run_program
from sim.tools._deferred import deferring, raise_deferred
from sim.tools.files import require_distinct

Watcher = Callable[[Program, int], AbstractContextManager[Progress | None]]
"""Shows the progress of a program's run, over a number of launches."""


def unwatched(_program: Program, _launches: int) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass(frozen=True, kw_only=True)
class RunJob:
    """One run, and the files to save from it. Each field is the option of that name."""

    request: Request
    engine: str | None = None
    seed: int = 1
    repeat: int = 1
    skew: float = 0
    loss: float = 0
    threads: int | None = None
    output: Path | None = None
    trace: Path | None = None
    plot: Path | None = None
    pcap: Path | None = None
    waves: Path | None = None
    waves_rank: int = 0
    waves_cycles: str = ":"
    firmware: Path | None = None

    def run(self, watch: Watcher = unwatched) -> tuple[BaseResult, list[WriteError]]:
        """The result, and the failure of each file that could not be saved."""
        request, engine = self.request, choose_engine(self.engine, self.request.system)
        given = {"loss": self.loss, "threads": self.threads, "input": request.input, **self._files}
        given["firmware"] = self.firmware
        require_support(engine, {f"--{name}": value for name, value in given.items()})
        launches = Launches(self.repeat, skew_us=self.skew)
        options = RtlOptions(
            impairments=Impairments(loss=self.loss),
            threads=self.threads,
            pcap=self.pcap,
            waves=self._waves(),
            firmware=self.firmware,
        )
        self._check_paths()
        if request.on_baseline:
            for name in ("trace", "plot"):
                if self._files[name]:
                    raise HcclError(f"--{name} has no meaning with {request.system}")
            estimate = request.estimate(engine, self.seed, **asdict(launches))
            return estimate.with_warnings(request.warnings), []

        program, rows = request.build(self.seed, runs_tasks=engine != "model")
        require_room(program, engine, launches=launches.count)  # before the rows are read
        inputs, splits = given_inputs(request, program, rows), request.counts_for(program)
        if self.output:
            only_collective(program, "--output")
        try:
            with watch(program, launches.count) as progress:
                result = run_program(
                    program,
                    inputs,
                    engine=engine,
                    seed=self.seed,
                    trace=bool(self.trace),
                    options=replace(options, progress=progress),
                    splits=splits,
                    **asdict(launches),
                )
            unsaved = []
        except RecordingError as error:
            result, unsaved = error.result, list(error.failures)
        if self.output and result.outputs and not result.wrong:
            with deferring(unsaved):
                save_outputs(self.output, result, packed=splits is not None)
        if self.trace and result.timeline:
            with deferring(unsaved):
                write_trace(
                    self.trace,
                    program,
                    *result.timeline,
                    task_cycles=result.task_cycles,
                    splits=result.splits,
                )
        if self.plot and result.network:
            with deferring(unsaved):
                plot_link_load(self.plot, _plot_title(result), result.network)
        return result.with_warnings(request.warnings), unsaved

    @property
    def _files(self) -> dict[str, Path | None]:
        return {name: getattr(self, name) for name in ("output", "trace", "plot", "pcap", "waves")}

    def _check_paths(self) -> None:
        require_distinct(
            written=self._files, read=self.request.sources | {"firmware": self.firmware}
        )
        records = self._files | {"output": None}  # a result may replace its input
        require_distinct(written=records, read={"input": self.request.input})
        for path in filter(None, self._files.values()):
            require_writable(path)
        if self.plot:
            require_plot_path(self.plot)

    def _waves(self) -> Waves | None:
        if not (window := re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", self.waves_cycles)):
            raise HcclError(
                "--waves-cycles is FROM:TO, such as 2000:5000, with up to 18 digits in each, "
                f"not {self.waves_cycles!r}"
            )
        cycles = range(int(window[1] or 0), int(window[2] or 1 << 62))
        if not cycles:
            raise HcclError(f"--waves-cycles {self.waves_cycles} holds no cycle")
        if self.waves:
            return Waves(path=self.waves, rank=self.waves_rank, cycles=cycles)
        if self.waves_rank or self.waves_cycles != ":":
            raise HcclError("--waves-rank and --waves-cycles have no meaning without --waves")
        return None


def given_inputs(request: Request, program: Program, rows: NDArray[Any] | None) -> Tensors | None:
    """The rows of --input, as `run_program` takes them."""
    if rows is None:
        return None
    collective = only_collective(program, "--input")
    if is_one_dynamic(program):
        if (splits := request.counts_for(program)) is None:
            raise HcclError("all_to_all_v with --input needs --splits")
        collective = as_static(collective, splits)
    return [inputs_from_rows(collective, rows)]


def save_outputs(path: Path, result: Result, *, packed: bool) -> None:
    """For --output. `packed` says that the run was given its splits."""
    program, outputs = result.program, result.outputs or []
    rows = outputs[0] if packed or not is_one_dynamic(program) else out_of_slots(program, outputs)
    save_rows(path, rows, result.collectives[0].dtype)


def _plot_title(result: BaseResult) -> str:
    kinds = {collective.kind.value for collective in result.collectives}
    what = f" in {kinds.pop()}" if len(kinds) == 1 else ""
    return f"Link load{what} on {result._describe_system()}"


def compile_request(
    request: Request, output: Path | None, *, seed: int, verify: bool, explain: bool
) -> Iterator[str]:
    """Compiles and saves a program, and yields the parts of its report.

    If the program cannot be saved, the error comes after the report.
    """
    if not (output or verify or explain):
        raise HcclError("say where to save the program, with -o F.hccl")
    if request.dynamic and request.splits:
        raise HcclError("a --dynamic program has no splits; give them to mtia run --program")
    if request.dynamic and explain:
        raise HcclError("--explain has no meaning with --dynamic, which has only one algorithm")
    require_distinct(written={"output": output}, read=request.sources)
    if output and not is_stream(output):
        require_writable(output)
    program, _ = request.build(seed)
    if verify:
        verifier.verify(program)
    unsaved: list[WriteError] = []
    if output:
        with deferring(unsaved):
            save_program(program, output)
    yield listing(program, ranks=())
    yield from (f"warning: {warning}" for warning in request.warnings)
    if explain:
        asked = program.operations[0].collective
        yield explain_choice(asked, program.system, chunk_bytes=request.chunk_bytes)
    if verify:
        sampled = ", for sample splits; in bounds for all" if is_one_dynamic(program) else ""
        yield f"verified: right on every schedule{sampled}"
    raise_deferred(unsaved)
