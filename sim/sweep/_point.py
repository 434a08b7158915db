"""One point of a sweep, and the work that a worker does for it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib import metadata
from typing import Any

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType
from sim.errors import SimulationError
from sim.timing import AnySystem, time_collective

MEASURED = ("bytes", "chosen_algorithm", "time_us", "algbw", "busbw", "bottleneck", "wrong")

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Point:
    system: AnySystem
    fields: tuple[tuple[str, Any], ...]
    """What the sweep changed in the system, which is applied already."""
    engine: str
    kind: Kind
    ranks: int
    dtype: DType
    algorithm: str
    size: int
    seed: int

    @property
    def collective(self) -> Collective:
        return Collective.of_size(
            self.kind, self.ranks, self.size, dtype=self.dtype, seed=self.seed
        )

    def as_row(self) -> Row:
        return {
            "system": self.system.name,
            **dict(self.fields),
            "engine": self.engine,
            "collective": self.kind.value,
            "ranks": self.ranks,
            "dtype": self.dtype.name.lower(),
            "algorithm": self.algorithm,
            "size": self.size,
        }


def keys_of(points: list[Point]) -> list[str]:
    """What a result is saved under. It changes with any field of the system, and the release.

    Users' stored results are found by this text, so the `repr` of a point must not change. A field
    that is added to a system is therefore declared with `repr=False`, and counts once it is set.
    """
    try:
        version = metadata.version("open-mtia")
    except metadata.PackageNotFoundError:  # run from a checkout
        version = ""
    texts = (
        f"{version} {replace(point, fields=())!r}{''.join(_set_apart(point.system))}"
        for point in points
    )
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]


def _set_apart(section: Any, prefix: str = " ") -> Iterator[str]:
    """The fields that `repr` leaves out, where they differ from their defaults."""
    for field in fields(section):
        value = getattr(section, field.name)
        if field.name == "spines" and not section.has_own_uplinks:
            continue  # they are the preset's, which stored results name without them
        if field.repr and is_dataclass(value):
            yield from _set_apart(value, f"{prefix}{field.name}.")
        elif not field.repr and value != field.default:
            yield f"{prefix}{field.name}={value!r}"


def measure(point: Point) -> Row:
    """The `MEASURED` columns and `warnings`, or an `error`."""
    try:
        found = time_collective(
            point.collective,
            point.system,
            engine=point.engine,
            algorithm=point.algorithm,
            seed=point.seed,
        ).as_json()
    except (HcclError, SimulationError) as error:
        return {"error": str(error)}
    except Exception as error:  # whatever befalls one point, the others go on
        return {"error": f"{type(error).__name__}: {error}"}
    row = {name: found[name.removeprefix("chosen_")] for name in (*MEASURED, "warnings")}
    return row | {"error": "the result is wrong"} if row["wrong"] else row
