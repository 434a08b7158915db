"""One point of a sweep, and the work that a worker does for it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from importlib import metadata
from typing import Any, ClassVar

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike
from rtl.spec.wqe import DType
from sim.errors import SimulationError
from sim.inputs._algorithms import load_algorithm
from sim.sweep._sources import OwnAlgorithm, Source
from sim.timing import AnySystem, time_collective
from sim.workloads import WorkloadBuilder, replay
from sim.workloads._algorithms import with_chunks
from sim.workloads._mesh import ALL_RANKS, Groups, Mesh
from sim.workloads._options import parse_slow

AUTO = "auto"

Row = dict[str, Any]
Fields = tuple[tuple[str, Any], ...]
"""Dotted names of a system's fields, with their values."""


@dataclass(frozen=True, kw_only=True)
class Point:
    """A collective on a system. A setting that is None is not in the sweep, so has no column."""

    MEASURED: ClassVar = (
        *("bytes", "chosen_algorithm", "time_us", "algbw", "busbw", "bottleneck", "wrong"),
    )
    TIME: ClassVar = "time_us"
    JOB: ClassVar = ("engine", "collective", "ranks", "dtype", "size")
    """The columns that say what is to be done. The other settings are the design that does it."""

    system: AnySystem
    fields: Fields
    """What the sweep changed in the system, which is applied already."""
    engine: str
    kind: Kind
    ranks: int
    dtype: DType
    algorithm: str
    size: int
    seed: int
    mesh: str | None = field(default=None, repr=False)
    group: str | None = field(default=None, repr=False)
    chunk: int | str | None = field(default=None, repr=False)
    own_algorithm: OwnAlgorithm | None = field(default=None, repr=False)

    @property
    def subject(self) -> str:
        return self.kind.value

    @property
    def groups(self) -> Groups:
        """Those that run it at once. Each has `ranks` members."""
        return Mesh(self.mesh).groups(self.group, None, ALL_RANKS[: self.ranks])

    @property
    def collective(self) -> Collective:
        return Collective.of_size(
            self.kind, self.groups[0], self.size, dtype=self.dtype, seed=self.seed
        )

    def as_row(self) -> Row:
        return {
            **_system_columns(self),
            "collective": self.kind.value,
            **_given(mesh=self.mesh, group=self.group),
            "ranks": self.ranks,
            "dtype": self.dtype.name.lower(),
            "algorithm": self.algorithm,
            **_given(chunk=self.chunk),
            "size": self.size,
        }

    def _measure(self) -> Row:
        found = self._alone() if len(self.groups) == 1 else self._side_by_side()
        return {name: found[name.removeprefix("chosen_")] for name in (*self.MEASURED, "warnings")}

    def _alone(self) -> Row:
        return time_collective(
            self.collective,
            self.system,
            engine=self.engine,
            algorithm=_algorithm(self),
            seed=self.seed,
            chunk_bytes=_chunk_bytes(self),
        ).as_json()

    def _side_by_side(self) -> Row:
        ranks = max(map(max, self.groups)) + 1
        builder = WorkloadBuilder(ranks=ranks, seed=self.seed)
        chunk = _chunk_bytes(self)
        builder.collective(
            self.kind, self.size, dtype=self.dtype, group=self.groups, chunk_bytes=chunk
        )
        run = replay(builder.build(), self.system, engine=self.engine, algorithm=_algorithm(self))
        slowest = run.ops[0].as_json()
        algbw = slowest["bytes"] / slowest["time_us"] / 1e3 if slowest["time_us"] else None
        return slowest | {"algbw": algbw, "wrong": run.wrong, "warnings": list(run.warnings)}


@dataclass(frozen=True, kw_only=True)
class WorkloadPoint:
    """A workload on a system. A setting that is None is not in the sweep, so has no column."""

    MEASURED: ClassVar = ("total_us", "compute_us", "exposed_us", "waiting_us", "wrong")
    TIME: ClassVar = "total_us"
    JOB: ClassVar = ("engine", "workload", "ranks", "slow", "jitter", "compute_scale")

    system: AnySystem
    fields: Fields
    engine: str
    source: Source
    algorithm: str
    seed: int
    chunk: int | str | None = field(default=None, repr=False)
    slow: str | None = field(default=None, repr=False)
    jitter: float | None = field(default=None, repr=False)
    compute_scale: float | None = field(default=None, repr=False)
    own_algorithm: OwnAlgorithm | None = field(default=None, repr=False)

    @property
    def subject(self) -> str:
        return self.source.name

    @property
    def conditions(self) -> dict[str, Any]:
        """As `replay` takes them."""
        slow = parse_slow([self.slow] if self.slow not in (None, "none") else [])
        scaled = _given(jitter=self.jitter, compute_scale=self.compute_scale)
        return {"slow": slow, "seed": self.seed, **scaled}

    def as_row(self) -> Row:
        return {
            **_system_columns(self),
            "workload": self.source.name,
            **_given(mesh=self.source.mesh),
            "ranks": self.source.workload.ranks,
            "algorithm": self.algorithm,
            **_given(chunk=self.chunk, slow=self.slow, jitter=self.jitter),
            **_given(compute_scale=self.compute_scale),
        }

    def _measure(self) -> Row:
        workload = with_chunks(self.source.workload, _chunk_bytes(self))
        run = replay(
            workload, self.system, engine=self.engine, algorithm=_algorithm(self), **self.conditions
        )
        return {name: getattr(run, name) for name in self.MEASURED} | {"warnings": [*run.warnings]}


AnyPoint = Point | WorkloadPoint


def measure(point: AnyPoint) -> Row:
    """The `MEASURED` columns and `warnings`, or an `error`."""
    try:
        row = point._measure()
    except (HcclError, SimulationError) as error:
        return {"error": str(error)}
    except Exception as error:  # whatever befalls one point, the others go on
        return {"error": f"{type(error).__name__}: {error}"}
    return row | {"error": "the result is wrong"} if row["wrong"] else row


def keys_of(points: Sequence[AnyPoint]) -> list[str]:
    """What a result is saved under. It changes with any field of the system, and the release.

    Users' stored results are found by this text, so the `repr` of a point must not change. A field
    that is added to a point or a system is declared with `repr=False`, and counts once it is set.
    """
    try:
        version = metadata.version("open-mtia")
    except metadata.PackageNotFoundError:  # run from a checkout
        version = ""
    texts = (
        f"{version} {replace(point, fields=())!r}{''.join(_set_apart(point.system))}"
        + "".join(_later_settings(point))
        for point in points
    )
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]


def _set_apart(section: Any, prefix: str = " ") -> Iterator[str]:
    """The fields that `repr` leaves out, where they differ from their defaults."""
    for each in fields(section):
        value = getattr(section, each.name)
        if each.name == "spines" and not section.has_own_uplinks:
            continue  # they are the preset's, which stored results name without them
        if each.repr and is_dataclass(value):
            yield from _set_apart(value, f"{prefix}{each.name}.")
        elif not each.repr and value != each.default:
            yield f"{prefix}{each.name}={value!r}"


def _later_settings(point: AnyPoint) -> Iterator[str]:
    for each in fields(point):
        if not each.repr and (value := getattr(point, each.name)) not in (None, AUTO):
            yield f" {each.name}={value!r}"


def _system_columns(point: AnyPoint) -> Row:
    changed = {name: json.dumps(v) if isinstance(v, tuple) else v for name, v in point.fields}
    return {"system": point.system.name, **changed, "engine": point.engine}


def _given(**settings: object) -> Row:
    return {name: value for name, value in settings.items() if value is not None}


def _chunk_bytes(point: AnyPoint) -> int | None:
    return point.chunk if isinstance(point.chunk, int) else None


def _algorithm(point: AnyPoint) -> AlgorithmLike:
    return load_algorithm(point.own_algorithm.text if point.own_algorithm else point.algorithm)
