"""Turns what a user typed into a program."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hccl_compiler import verifier
from hccl_compiler._kinds import DIVIDED_INPUT
from hccl_compiler._matrix import Splits, read_splits
from hccl_compiler._names import choose_name
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl import import_msccl
from hccl_compiler.program import Program
from hccl_compiler.program_file import load_program
from hccl_compiler.system import MAX_RANKS, System
from rtl.spec.wqe import ELEMENT_BYTES, DType, ReduceOp
from sim.inputs._algorithms import algorithm_file, load_algorithm
from sim.inputs._functions import with_functions
from sim.inputs._slots import is_one_dynamic, only_dynamic
from sim.inputs.names import DEFAULT_RANKS, ROOTED, choose, parse_dtype, parse_kind, parse_op
from sim.inputs.sizes import format_size, parse_size
from sim.inputs.tensors import load_rows
from sim.reference._tasks import require_functions
from sim.results.base import BaseResult
from sim.run import ENGINES
from sim.timing import load_any_system, names_baseline, time_collective

_MAX_BYTES = 1 << 48  # beyond any memory, which is the limit in practice
_DEFAULT_SIZE = "1M"
_TIERS: dict[str, Tier] = {"hbm": "hbm", "sram": "sram"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is the option of that name, or None if it was not given."""

    collective: str | None = None
    program: Path | None = None
    msccl: Path | None = None
    input: Path | None = None
    ranks: int | None = None
    size: str | None = None
    dtype: str | None = None
    op: str | None = None
    root: int | None = None
    splits: Path | None = None
    algorithm: str | None = None
    system: str | None = None
    rack_size: int | None = None
    memory: str | None = None
    chunk: str | None = None
    in_place: bool = False
    triggered: bool = False
    dynamic: bool = False
    functions: Path | None = None

    def build(
        self, seed: int = 1, *, runs_tasks: bool = False
    ) -> tuple[Program, NDArray[Any] | None]:
        """The program, and the rows of --input. With `runs_tasks`, no function may be missing."""
        compiles = self.collective is not None or self.msccl is not None
        if compiles == (self.program is not None):
            raise HcclError("name one thing to run: a collective, --program or --msccl")
        if self.input is not None and not self.dynamic:
            self._refuse(["size"], "--input, which is taken whole")
        if self.program is not None:
            return self._load(self.program, runs_tasks)
        self._refuse(["functions"], "anything but a compiled --program")
        rows, dtype = self._rows()
        if self.msccl is not None:
            return self._import(self.msccl, rows, dtype), rows
        program = compile_program(
            self.make_collective(rows, dtype, seed),
            self.make_system(),
            algorithm=load_algorithm(self.algorithm or "auto"),
            memory=self._tier(),
            chunk_bytes=self.chunk_bytes,
            triggered=self.triggered,
        )
        return program, rows

    def counts_for(self, program: Program) -> tuple[tuple[int, ...], ...] | None:
        """The `splits` of `run_program`: those of --splits, unless they were compiled in."""
        return self._matrix.counts if self._matrix and is_one_dynamic(program) else None

    @property
    def sources(self) -> dict[str, Path | str | None]:
        """By option, the files that describe the program. No output may take the place of one."""
        names = ("program", "msccl", "splits", "system", "functions")
        files = {name: getattr(self, name) for name in names}
        return files | {"algorithm": algorithm_file(self.algorithm)}

    @property
    def warnings(self) -> tuple[str, ...]:
        """What had to be guessed in reading the files."""
        return () if self._matrix is None else self._matrix.warnings

    @property
    def on_baseline(self) -> bool:
        return names_baseline(self.system)

    def estimate(
        self, engine: str, seed: int = 1, *, repeat: int = 1, warmup: int = 0, skew_us: float = 0
    ) -> BaseResult:
        """What takes the place of building and running, on the baseline."""
        unknown = [
            "program",
            "msccl",
            "input",
            "memory",
            "chunk",
            "triggered",
            "dynamic",
            "functions",
        ]
        self._refuse(unknown, f"--system {self.system}")
        if self.collective is None:
            raise HcclError("name a collective to run")
        return time_collective(
            self.make_collective(*self._rows(), seed),
            load_any_system(self.system or "", self.rack_size),
            engine=engine,
            algorithm=self.algorithm or "auto",
            repeat=repeat,
            warmup=warmup,
            skew_us=skew_us,
        )

    @property
    def chunk_bytes(self) -> int | None:
        return None if self.chunk is None else _parse_size_option("--chunk", self.chunk)

    def make_system(self) -> System:
        system = load_any_system("slice" if self.system is None else self.system, self.rack_size)
        if not isinstance(system, System):
            raise HcclError(f"{system.name} is an analytic baseline, and has no programs")
        return system

    def make_collective(self, rows: NDArray[Any] | None, dtype: DType, seed: int) -> Collective:
        kind = parse_kind(self.collective or "")
        op = self._op()
        self._refuse([] if kind in ROOTED else ["root"], kind)
        self._refuse([] if kind is Kind.ALL_TO_ALL_V else ["splits", "dynamic"], kind)
        splits = None if self._matrix is None else self._matrix.counts
        if splits is not None and not self.dynamic:
            self._refuse(["size"], "--splits, which gives the sizes")
        members = self._members(rows, splits)
        if self.dynamic:
            self._refuse(["in_place", "chunk", "triggered"], "--dynamic")
            capacity = self._capacity(members, dtype, splits)
            return Collective(kind=kind, group=range(members), dtype=dtype, capacity=capacity)

        common: dict[str, Any] = {
            "dtype": dtype,
            "op": op if kind in REDUCING else ReduceOp.SUM,
            "root": self.root or 0,
            "in_place": self.in_place,
        }
        if splits is not None:
            return Collective(kind=kind, group=range(members), splits=splits, **common)
        if rows is None:
            return Collective.of_size(kind, members, self._size(), seed=seed, **common)
        if kind is Kind.ALL_TO_ALL_V:
            raise HcclError("all_to_all_v with --input needs --splits")
        count = 0 if kind is Kind.BARRIER else _count_of(kind, rows)
        return Collective(kind=kind, group=range(members), count=count, **common)

    @cached_property
    def _matrix(self) -> Splits | None:
        return None if self.splits is None else read_splits(self.splits)

    def _capacity(self, members: int, dtype: DType, splits: tuple[Any, ...] | None) -> int:
        if splits is not None and self.size is None:
            return max(1, *map(max, splits))
        return self._size() // members // ELEMENT_BYTES[dtype]

    def _members(self, rows: NDArray[Any] | None, splits: tuple[Any, ...] | None) -> int:
        claims = {
            "--ranks": self.ranks,
            "--input": None if rows is None else len(rows),
            "--splits": None if splits is None else len(splits),
        }
        given = {name: count for name, count in claims.items() if count is not None}
        if len(set(given.values())) > 1:
            detail = ", ".join(f"{name} gives {count}" for name, count in given.items())
            raise HcclError(f"the numbers of ranks disagree: {detail}")
        members = next(iter(given.values()), DEFAULT_RANKS)
        if not 1 <= members <= MAX_RANKS:
            raise HcclError(f"{next(iter(given))} must give 1 to {MAX_RANKS} ranks, not {members}")
        return members

    def _load(self, path: Path, runs_tasks: bool) -> tuple[Program, NDArray[Any] | None]:
        free = {"program", "input", "system", "dtype", "ranks", "splits", "functions"}
        self._refuse((f.name for f in fields(self) if f.name not in free), "a compiled --program")
        system = None if self.system is None else self.make_system()
        program = load_program(path, system=system, verify=False)
        if self.functions is not None:
            program = with_functions(program, self.functions)
        if runs_tasks:
            require_functions(program)
        if self._matrix is not None:
            members = only_dynamic(program, "--splits").collective.members
            if (rows := len(self._matrix.counts)) != members:
                raise HcclError(f"{path} is for {members} ranks, but --splits gives {rows}")
        verifier.verify(program)  # after the quick checks
        self._require_ranks(program, path)
        dtypes = {operation.collective.dtype for operation in program.operations}
        if (dtype := self._dtype()) is not None and dtypes != {dtype}:
            raise HcclError(f"{path} was not compiled for {dtype.name.lower()}")
        if self.input is None:
            return program, None
        return program, load_rows(self.input, only_collective(program, "--input").dtype)[0]

    def _import(self, path: Path, rows: NDArray[Any] | None, dtype: DType) -> Program:
        self._refuse(["algorithm", "splits", "chunk", "triggered", "dynamic"], "--msccl")

        def program_for(**amount: Any) -> Program:
            return import_msccl(
                path,
                self.make_system(),
                dtype=dtype,
                op=self._op(),
                kind=self.collective,
                root=self.root,
                in_place=self.in_place or None,
                memory=self._tier(),
                **amount,
            )

        if rows is None:
            program = program_for(size=self._size())
        else:  # what a row holds depends on the collective, which only the file knows
            kind = program_for(count=0, verify=False).operations[0].collective.kind
            program = program_for(count=_count_of(kind, rows))
        self._require_ranks(program, path)
        return program

    def _require_ranks(self, program: Program, path: Path) -> None:
        if self.ranks not in (None, program.ranks):
            raise HcclError(f"{path} is for {program.ranks} ranks, not {self.ranks}")

    def _rows(self) -> tuple[NDArray[Any] | None, DType]:
        dtype = self._dtype()
        if self.input is not None:
            return load_rows(self.input, dtype)
        return None, DType.FP32 if dtype is None else dtype

    def _dtype(self) -> DType | None:
        return None if self.dtype is None else parse_dtype(self.dtype)

    def _op(self) -> ReduceOp:
        return parse_op("sum" if self.op is None else self.op)

    def _tier(self) -> Tier:
        return choose("memory", "hbm" if self.memory is None else self.memory, _TIERS)

    def _size(self) -> int:
        return _parse_size_option("--size", _DEFAULT_SIZE if self.size is None else self.size)

    def _refuse(self, names: Iterable[str], beside: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False:
                raise HcclError(f"--{name.replace('_', '-')} has no meaning with {beside}")


def _parse_size_option(option: str, text: str) -> int:
    """`parse_size`, with a limit, and with errors that name `option`."""
    try:
        size = parse_size(text)
    except HcclError as error:
        raise HcclError(f"{option}: {error}") from None
    if size > _MAX_BYTES:
        raise HcclError(f"{option} is at most {format_size(_MAX_BYTES)}, not {text}")
    return size


def only_collective(program: Program, option: str) -> Collective:
    if (program.tensors or program.tasks) and not is_one_dynamic(program):
        raise HcclError(
            f"{option} needs a program of one collective, not a graph; in Python, run_program "
            "takes a graph's tensors by name"
        )
    if len(program.operations) != 1:
        raise HcclError(
            f"{option} needs a program of one collective, not {len(program.operations)}"
        )
    return program.operations[0].collective


def _count_of(kind: Kind, rows: NDArray[Any]) -> int:
    members, length = rows.shape
    if kind not in DIVIDED_INPUT:
        return length
    if length % members:
        raise HcclError(f"{kind} cannot share rows of {length} elements among {members} ranks")
    return length // members


def choose_engine(engine: str | None, system: str | None) -> str:
    """The engine that the user named, or else the default for the system of that name."""
    if engine is None:
        return "model" if names_baseline(system) else "rtl"
    return choose_name("engine", engine, ENGINES)
