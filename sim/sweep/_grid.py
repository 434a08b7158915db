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

from hccl_compiler._names import choose_name
from hccl_compiler._printable import quoted
from hccl_compiler._toml import TomlFile
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import DType
from sim.inputs.names import DEFAULT_RANKS, choose, parse_algorithm, parse_dtype, parse_kind
from sim.inputs.sizes import parse_size
from sim.results.table import sweep_sizes
from sim.timing import TIMED_ENGINES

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


def _one_seed(seeds: list[int]) -> list[int]:
    if len(seeds) > 1:
        raise HcclError("seed must be one number")
    return seeds


_Axis = Annotated[list[T], BeforeValidator(listed)]
"""One value, or a list of them."""


class Grid(BaseModel):
    model_config = ConfigDict(validate_default=True)

    systems: _Axis[Annotated[str, _name_of(str)]] = ["mtia300"]
    collectives: _Axis[Annotated[Kind, _name_of(parse_kind)]] = []
    sizes: _Axis[Annotated[list[int], PlainValidator(_sizes)]] = []
    """A list for each entry, which may be a range."""
    ranks: _Axis[Annotated[int, _between(1, MAX_RANKS)]] = [DEFAULT_RANKS]
    dtypes: _Axis[Annotated[DType, _name_of(parse_dtype)]] = ["fp32"]  # pyright: ignore
    algorithms: _Axis[Annotated[str, _name_of(parse_algorithm)]] = ["auto"]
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


KEYS = {spelling: name for name in Grid.model_fields for spelling in (name, name.removesuffix("s"))}
"""Each key of the file, by its plural and its singular."""


def read_grid(file: TomlFile) -> tuple[Grid, dict[str, str]]:
    """The grid, and how the file spells each of its keys."""
    spelled: dict[str, str] = {}
    for key in file.table:
        try:
            name = choose("key", key, {name: name for name in Grid.model_fields}, KEYS)
        except HcclError as error:
            raise file.error((key,), error) from None
        if spelled.setdefault(name, key) != key:
            raise file.error((spelled[name],), f"{name} is set twice")
    try:
        values = {name: file.table[key] for name, key in spelled.items()}
        return Grid.model_validate(values), spelled
    except ValidationError as errors:
        error = errors.errors()[0]
        name = str(error["loc"][0])
        reason = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("missing", "extra_forbidden"):  # only a range has keys left to check
            reason = 'a range is written as { from = "1M", to = "1G", factor = 2 }'
        raise file.error((spelled.get(name, name),), f"in {name}, {reason}") from None
