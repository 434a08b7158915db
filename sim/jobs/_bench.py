"""What `mtia bench` does: a collective over a range of sizes, with nccl-tests' options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from hccl_compiler._kinds import ROOTED, parse_kind
from hccl_compiler._names import plain
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import MOVE_ONLY_DTYPES, DType
from sim._engines import require_support
from sim.fabric import Impairments
from sim.inputs._data import RunData
from sim.inputs._launches import Launches
from sim.inputs.names import DEFAULT_RANKS, choose
from sim.jobs._nccl_flags import MAX_VALUE, NCCL_FLAGS
from sim.jobs._run import Watcher, unwatched
from sim.jobs.request import Request, _parse_size_option, choose_engine
from sim.native.session import RtlOptions
from sim.reference._counts import predict_splits
from sim.results import table
from sim.results.base import BaseResult
from sim.results.plots import plot_bandwidth, require_plot_path
from sim.run import require_room, run_program
from sim.timing import link_ceiling, load_any_system
from sim.tools.files import require_distinct

MAX_ROWS = 10_000

_PLACEMENTS = {"both": (False, True), "out": (False,), "in": (True,)}
_OPS = ("sum", "min", "max")
_OPS_OF_NCCL_ALONE = ("prod", "avg", "mulsum")


@dataclass(frozen=True, kw_only=True)
class BenchJob:
    """Each field is the option of that name.

    In `request`, the collective may be the name of an nccl-tests program, and `dtype` and `op`
    may be "all".
    """

    request: Request
    first: str = "32K"
    last: str | None = None
    factor: int | None = None
    step: str = "1M"
    root: str | None = None
    iters: int = 1
    warmup_iters: int = 0
    skew: float = 0
    gpus: int | None = None
    nthreads: int | None = None
    nccl_flags: Mapping[str, str] = field(default_factory=dict[str, str])
    """The values given to `NCCL_FLAGS`, by short name."""
    placement: str = "both"
    engine: str | None = None
    loss: float = 0
    seed: int = 1
    threads: int | None = None
    plot: Path | None = None

    def check(self) -> None:
        """Raises now what would otherwise show only after an hour of small sizes."""
        require_support(self._engine, {"--loss": self.loss, "--plot": self.plot})
        _ = self.notes, self._options, self._kind, self._launches
        if self.plot:
            require_distinct(written={"plot": self.plot}, read=self.request.sources)
            require_plot_path(self.plot)
        if (rows := len(self._variants) * len(self._sizes)) > MAX_ROWS:
            raise HcclError(
                f"that is {rows:,} rows, and the limit is {MAX_ROWS:,}; "
                "ask for fewer sizes, or for one type, reduction or root"
            )
        largest = self._sized(self._variants[0], self._sizes[-1], self._placements[0])
        if largest.on_baseline:
            largest.estimate(self._engine, self.seed, **asdict(self._launches))
        else:
            program, _ = largest.build(self.seed)
            self._launches.require_fit(program)
            require_room(program, self._engine, launches=self._launches.count)

    @property
    def title(self) -> str:
        system = load_any_system(self.request.system or "slice", self.request.rack_size)
        kind = f"dynamic {self._kind}" if self.request.dynamic else self._kind
        title = f"{kind} on {self._ranks} x {system.name}, {self._engine} engine"
        return title if self._launches.is_single else f"{title}; launches: {self._launches}"

    @cached_property
    def notes(self) -> list[str]:
        """Where the options mean something else here than to nccl-tests."""
        notes = _flag_notes(self.nccl_flags)
        for option, text in (("-b", self.first), ("-e", self.last), ("-i", self.step)):
            if decimal := re.fullmatch(r"(.*[KMGT])B", (text or "").strip(), re.IGNORECASE):
                notes.append(
                    f"{option} {text} is decimal here, {_parse_size_option(option, decimal[0]):,} "
                    f"bytes; nccl-tests reads it as binary, which is written {decimal[1]}"
                )
        if self.request.dynamic:
            notes.append("-b and -e give the room; the table has the bytes that the counts fill")
        if self.request.ranks is None and self._ranks == 1:
            notes.append("-g and -t give one rank; if mpirun started more, use --ranks for its -np")
        return notes

    def rows(self, watch: Watcher = unwatched) -> Iterator[table.Row]:
        """Measures one row after another, in nccl-tests' order."""
        for variant, size in product(self._variants, self._sizes):
            results = {
                in_place: self._measure(self._sized(variant, size, in_place), watch)
                for in_place in self._placements
            }
            collective = table.collective_of(results[self._placements[0]])
            yield table.Row(collective, results.get(False), results.get(True))

    def save_plot(self, rows: Sequence[table.Row]) -> None:
        if not (self.plot and rows):
            return
        series: dict[str, list[tuple[int, float]]] = {}
        times: dict[str, list[tuple[int, float]]] = {}
        for row in rows:
            variant = f"{table._variant_of(row)}, " if len(self._variants) > 1 else ""
            for name, result in (("out of place", row.out_of_place), ("in place", row.in_place)):
                if result:
                    series.setdefault(variant + name, []).append((result.bytes, result.busbw or 0))
                    times.setdefault(variant + name, []).append((result.bytes, result.time_us or 0))
        system = load_any_system(self.request.system or "slice", self.request.rack_size)
        ceiling = link_ceiling(system, rows[0].collective)
        plot_bandwidth(self.plot, self.title, series, ceiling, times)

    def _measure(self, request: Request, watch: Watcher) -> BaseResult:
        launches = asdict(self._launches)
        if request.on_baseline:
            return request.estimate(self._engine, self.seed, **launches)
        program, _ = request.build(self.seed)
        splits = None  # the same in every launch, so that a row has one size
        if request.dynamic:
            splits = predict_splits(program, RunData(program, None, self.seed)(0)).splits[0]
        with watch(program, self._launches.count) as progress:
            options = replace(self._options, progress=progress)
            result = run_program(
                program,
                engine=self._engine,
                seed=self.seed,
                options=options,
                splits=splits,
                **launches,
            )
        return replace(result, outputs=None, _tensors=None)  # a table's would not fit in memory

    def _sized(self, variant: dict[str, Any], size: int, in_place: bool) -> Request:
        common = {"collective": self._kind, "ranks": self._ranks}
        return replace(self.request, **common, **variant, size=str(size), in_place=in_place)

    @cached_property
    def _engine(self) -> str:
        return choose_engine(self.engine, self.request.system)

    @cached_property
    def _launches(self) -> Launches:
        return Launches(self.iters, self.warmup_iters, self.skew)

    @cached_property
    def _options(self) -> RtlOptions:
        threads = self.threads if self._engine == "rtl" else None  # the others use one
        return RtlOptions(impairments=Impairments(loss=self.loss), threads=threads)

    @cached_property
    def _placements(self) -> tuple[bool, ...]:
        placements = choose("placement", self.placement, _PLACEMENTS)
        if self.request.dynamic and False not in placements:
            raise HcclError("--placement in has no meaning with --dynamic, which is never in place")
        return (False,) if self.request.dynamic else placements

    @cached_property
    def _sizes(self) -> list[int]:
        return table.sweep_sizes(
            _parse_size_option("-b", self.first),
            _parse_size_option("-e", self.last or self.first),
            factor=self.factor,
            step=_parse_size_option("-i", self.step),
        )

    @cached_property
    def _kind(self) -> Kind:
        if self.request.collective is None:
            raise HcclError("name a collective, as in: mtia bench all_reduce")
        name = re.sub("_perf(_mpi)?$", "", Path(self.request.collective).name)
        if name == "hypercube":
            raise HcclError("hypercube is an AllGather by another algorithm; use all_gather")
        return parse_kind(name)

    @cached_property
    def _ranks(self) -> int:
        """nccl-tests has -g times -t ranks in each process. --ranks counts those of all."""
        ranks = self.request.ranks
        if self.gpus is None and self.nthreads is None:
            ranks = DEFAULT_RANKS if ranks is None else ranks
        else:
            in_process = (self.gpus or 1) * (self.nthreads or 1)
            if in_process > MAX_RANKS:
                raise HcclError(f"-g and -t must give 1 to {MAX_RANKS} ranks, not {in_process}")
            ranks = in_process if ranks is None else ranks
            if ranks % in_process:
                raise HcclError(
                    f"--ranks {ranks} counts every rank, so it must be a multiple of the "
                    f"{in_process} that -g and -t give each process; use --ranks alone"
                )
        if not 1 <= ranks <= MAX_RANKS:
            raise HcclError(f"--ranks must give 1 to {MAX_RANKS} ranks, not {ranks}")
        return ranks

    @cached_property
    def _variants(self) -> list[dict[str, Any]]:
        """The type, reduction and root of each pass over the sizes."""
        every = product(self._dtypes(), self._ops(), self._roots())
        return [{"dtype": dtype, "op": op, "root": root} for dtype, op, root in every]

    def _dtypes(self) -> Sequence[str | None]:
        if plain(self.request.dtype or "") != "all":
            return [self.request.dtype]
        reduces = self._kind in REDUCING
        return [dtype.name for dtype in DType if not (reduces and dtype in MOVE_ONLY_DTYPES)]

    def _ops(self) -> Sequence[str | None]:
        op = plain(self.request.op or "")
        if self._kind not in REDUCING and op in ("all", *_OPS_OF_NCCL_ALONE):
            return [None]
        if op in _OPS_OF_NCCL_ALONE:
            raise HcclError(f"the NMCs have no {op}; use -o sum, min or max")
        return _OPS if op == "all" else [self.request.op]

    def _roots(self) -> Sequence[int | None]:
        every = self.root in ("all", "-1")
        root = None if every or self.root is None else _whole_number("-r", self.root)
        if self._kind not in ROOTED:
            return [None]
        return range(self._ranks) if every else [root]


def _flag_notes(given: Mapping[str, str]) -> list[str]:
    """One note for each reason why flags change nothing. Raises if one cannot be honoured."""
    by_reason: dict[str, list[str]] = {}
    for flag in NCCL_FLAGS:
        text = given.get(flag.short)
        if text is None or (flag.usual and _whole_number(flag.short, text) in flag.usual):
            continue
        if flag.refusal:
            raise HcclError(f"{flag.short} {text} cannot be honoured: {flag.refusal}")
        by_reason.setdefault(flag.note, []).append(f"{flag.short} {text}")
    return [f"no effect from {' '.join(flags)}: {reason}" for reason, flags in by_reason.items()]


def _whole_number(option: str, text: str) -> int:
    if not (re.fullmatch(r"\+?[0-9]{1,10}", text) and int(text) <= MAX_VALUE):
        raise HcclError(f"{option} takes a whole number from 0 to {MAX_VALUE:,}, not {text!r}")
    return int(text)
