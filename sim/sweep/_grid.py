"""What a sweep file may say, as a pydantic model."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
)

from hccl_compiler._names import choose_name, plain
from hccl_compiler._printable import quoted
from hccl_compiler._toml import TomlFile
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import DType
from sim.inputs._algorithms import algorithm_file
from sim.inputs.names import choose, parse_algorithm, parse_dtype, parse_kind
from sim.inputs.sizes import parse_size
from sim.results.table import sweep_sizes
from sim.timing import TIMED_ENGINES
from sim.workloads._conditions import Conditions
from sim.workloads._mesh import Mesh, format_ranks
from sim.workloads._options import parse_slow

T = TypeVar("T")

_MAX_NUMBER = 1 << 63
_MAX_FACTOR = 1 << 30


def listed(value: Any) -> list[Any]:
    if value == []:
        raise HcclError("give at least one value")
    return value if isinstance(value, list) else [value]


def whole(value: Any, least: int, most: int) -> int:
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise HcclError(f"{quoted(value)} is not a whole number from {least} to {most:,}")
    return int(value)


def _between(least: int, most: int) -> PlainValidator:
    return PlainValidator(lambda value: whole(value, least, most))


def _name_of(parse: Callable[[str], object]) -> PlainValidator:
    def validate(value: object) -> object:
        if not isinstance(value, str):
            raise HcclError(f"{quoted(value)} must be a name in quotes")
        return parse(value)

    return PlainValidator(validate)


def _size(value: Any) -> int:
    return whole(parse_size(value) if isinstance(value, str) else value, 0, _MAX_NUMBER)


def _engine(name: str) -> str:
    return choose_name("engine", name, TIMED_ENGINES)


class _Range(BaseModel, extra="forbid"):
    first: Annotated[int, PlainValidator(_size), Field(alias="from")]
    last: Annotated[int, PlainValidator(_size), Field(alias="to")]
    factor: Annotated[int, _between(2, _MAX_FACTOR)] = 2


def _sizes(value: Any) -> list[int]:
    if not isinstance(value, dict):
        return [_size(value)]
    span = _Range.model_validate(value)
    return sweep_sizes(span.first, span.last, factor=span.factor, step=0)


def _chunks(value: Any) -> list[int | str]:
    if isinstance(value, str) and plain(value) == "auto":
        return ["auto"]
    return [whole(size, 1, _MAX_NUMBER) for size in _sizes(value)]


def _algorithm(text: str) -> str:
    return text if algorithm_file(text) else parse_algorithm(text)


def _mesh(text: str) -> str:
    return str(Mesh(text))


def _group(value: object) -> str:
    """A list within the list is the ranks of one group."""
    if isinstance(value, list):
        return format_ranks([whole(rank, 0, MAX_RANKS - 1) for rank in listed(value)])
    if not isinstance(value, str):
        raise HcclError(f'{quoted(value)} is not a group; write "8-15", "0-63:8" or an axis')
    return value


def _slow(text: str) -> str:
    return text if plain(text) not in ("", "none") and parse_slow([text]) else "none"


def _condition(name: str) -> PlainValidator:
    def validate(value: Any) -> object:
        if type(value) not in (int, float):
            raise HcclError(f"{quoted(value)} is not a number")
        if abs(value) > _MAX_NUMBER:  # a whole number may be too large to become a float
            raise HcclError(f"{quoted(value)} is far too large")
        return float(getattr(Conditions(**{name: value}), name))

    return PlainValidator(validate)


def _one_seed(seeds: list[int]) -> list[int]:
    if len(seeds) > 1:
        raise HcclError("seed must be one number")
    return seeds


_Axis = Annotated[list[T], BeforeValidator(listed)]
"""One value, or a list of them."""
_Text = Annotated[str, _name_of(str)]


class Grid(BaseModel):
    """The keys of every sweep. An axis whose default is None has no column unless it is given."""

    model_config = ConfigDict(validate_default=True)

    systems: _Axis[_Text] = ["mtia300"]
    ranks: _Axis[Annotated[int, _between(1, MAX_RANKS)]] | None = None
    meshes: _Axis[Annotated[str, _name_of(_mesh)]] | None = None
    algorithms: _Axis[Annotated[str, _name_of(_algorithm)]] = ["auto"]
    chunks: _Axis[Annotated[list[int | str], PlainValidator(_chunks)]] | None = None
    """A list for each entry, which may be a range."""
    engine: _Axis[Annotated[str, _name_of(_engine)]] = ["model"]
    seed: Annotated[_Axis[Annotated[int, _between(0, _MAX_NUMBER)]], AfterValidator(_one_seed)] = [
        1
    ]
    fields: dict[str, Any] = {}
    """Fields of a system. The system's own model checks them."""

    @field_validator("fields", mode="before")
    @classmethod
    def _require_table(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise HcclError("give a table, under a line that reads [fields]")
        return value


class CollectiveGrid(Grid):
    collectives: _Axis[Annotated[Kind, _name_of(parse_kind)]] = []
    sizes: _Axis[Annotated[list[int], PlainValidator(_sizes)]] = []
    dtypes: _Axis[Annotated[DType, _name_of(parse_dtype)]] = ["fp32"]  # pyright: ignore
    groups: _Axis[Annotated[str, PlainValidator(_group)]] | None = None


class WorkloadGrid(Grid):
    workloads: _Axis[_Text] = []
    slow: _Axis[Annotated[str, _name_of(_slow)]] | None = None
    jitter: _Axis[Annotated[float, _condition("jitter")]] | None = None
    compute_scale: _Axis[Annotated[float, _condition("compute_scale")]] | None = None


_NAMES = {name: name for name in CollectiveGrid.model_fields | WorkloadGrid.model_fields}
KEYS = {
    **{spelling: name for name in _NAMES for spelling in (name, name.removesuffix("s"))},
    **dict.fromkeys(("chunk_bytes", "chunk_size", "chunk_sizes"), "chunks"),
    "mesh": "meshes",
}
"""Each key of the file, by its plural and its singular."""


def read_grid(file: TomlFile) -> tuple[Grid, dict[str, str]]:
    """The grid, and how the file spells each of its keys."""
    spelled: dict[str, str] = {}
    for key in file.table:
        try:
            name = choose("key", key, _NAMES, KEYS)
        except HcclError as error:
            raise file.error((key,), error) from None
        if spelled.setdefault(name, key) != key:
            raise file.error((spelled[name],), f"{name} is set twice")
    model = WorkloadGrid if "workloads" in spelled else CollectiveGrid
    for key in (key for name, key in spelled.items() if name not in model.model_fields):
        reason = "which say that themselves" if model is WorkloadGrid else "which have no compute"
        swept = "workloads" if model is WorkloadGrid else "collectives"
        raise file.error((key,), f"{key} has no meaning in a sweep of {swept}, {reason}")
    try:
        values = {name: file.table[key] for name, key in spelled.items()}
        return model.model_validate(values), spelled
    except ValidationError as errors:
        error = errors.errors()[0]
        name = str(error["loc"][0])
        reason = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("missing", "extra_forbidden"):  # only a range has keys left to check
            reason = 'a range is written as { from = "1M", to = "1G", factor = 2 }'
        raise file.error((spelled.get(name, name),), f"in {name}, {reason}") from None
