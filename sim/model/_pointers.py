"""How compiled code reaches the tables: through one pointer, to a directory of them all.

Numba would pass `State` to every function as some hundreds of numbers, and test every index for a
negative sign. That makes the loop slow to compile and slow to run. With the types here, `m.nics[3]`
is one load and one addition. An index must be in range, and cannot count from the end.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)
from numpy.typing import NDArray

_ENTRY_WORDS = 4  # a table's address, and the lengths of up to three axes
_LINE_BYTES = 64


def directory_of(tables: Sequence[NDArray[Any]]) -> NDArray[np.uintp]:
    """It is valid for as long as the tables live. They must be contiguous."""
    directory = np.zeros((len(tables), _ENTRY_WORDS), np.uintp)
    for entry, table in zip(directory, tables, strict=True):
        entry[: 1 + table.ndim] = table.ctypes.data, *table.shape
    return directory


class _Table(types.Type):
    """Its value points to its entry in the directory."""

    def __init__(self, name: str, array: types.Array) -> None:
        if array.layout != "C":
            raise TypeError(f"the table {name} is not contiguous")
        self.dtype, self.ndim = array.dtype, array.ndim
        super().__init__(f"Table_{name}")


class _Tables(types.Type):
    """Its value points to the directory."""

    def __init__(self, state: Any) -> None:
        self.tables = {
            name: _Table(name, each) for name, each in zip(state.fields, state, strict=True)
        }
        super().__init__("Tables")


@register_model(_Table)
@register_model(_Tables)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, cgutils.intp_t.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _Tables

    def generic_resolve(self, state: _Tables, name: str) -> _Table | None:
        return state.tables.get(name)


@lower_getattr_generic(_Tables)
def _entry(_: Any, builder: Any, state: _Tables, directory: Any, name: str) -> Any:
    return builder.gep(directory, [cgutils.intp_t(list(state.tables).index(name) * _ENTRY_WORDS)])


def _word(builder: Any, entry: Any, place: int, kind: Any = cgutils.intp_t) -> Any:
    address = builder.gep(entry, [cgutils.intp_t(place)])
    word = builder.load(builder.bitcast(address, kind.as_pointer()))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))  # no store changes it
    return word


def _row(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """Where a row lies. The first two of `kinds` and `values` are a table and an index."""
    (table, index, *_), (entry, value, *_) = kinds, values
    axes = [(value, index)]
    if isinstance(index, types.BaseTuple):
        axes = zip(cgutils.unpack_tuple(builder, value), index, strict=True)  # pyright: ignore[reportArgumentType]
    row, *inner = (context.cast(builder, *axis, types.intp) for axis in axes)
    for place, each in enumerate(inner, start=2):
        row = builder.add(builder.mul(row, _word(builder, entry, place)), each)
    rows = _word(builder, entry, 0, context.get_data_type(table.dtype).as_pointer())
    return builder.gep(rows, [row])


def _is_row(table: Any, index: Any) -> bool:
    axes = len(index) if isinstance(index, types.BaseTuple) else 1
    return isinstance(table, _Table) and table.ndim == axes


@type_callable(operator.getitem)
def _type_of_row(_: Any) -> Any:
    return lambda table, index: table.dtype if _is_row(table, index) else None


@lower_builtin(operator.getitem, _Table, types.Any)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    row = _row(context, builder, signature.args, values)
    return context.unpack_value(builder, signature.return_type, row)


@type_callable(operator.setitem)
def _type_of_store(_: Any) -> Any:
    return lambda table, index, value: types.none if _is_row(table, index) else None


@lower_builtin(operator.setitem, _Table, types.Any, types.Any)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    table, _, given = signature.args
    value = context.cast(builder, values[2], given, table.dtype)
    context.pack_value(builder, table.dtype, value, _row(context, builder, signature.args, values))
    return context.get_dummy_value()


@type_callable(len)
def _type_of_length(_: Any) -> Any:
    return lambda table: types.intp if isinstance(table, _Table) else None


@lower_builtin(len, _Table)
def _length(_: Any, builder: Any, __: Any, values: Any) -> Any:
    return _word(builder, values[0], 1)


@intrinsic
def _through(_: Any, state: Any, directory: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_array(directory)(context, builder, values[1]).data

    return _Tables(state)(state, directory), generate


@intrinsic
def _prefetch(_: Any, table: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = context.get_abi_sizeof(context.get_data_type(table.dtype))
        start = builder.bitcast(_row(context, builder, signature.args, values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read_and_keep_data = [cgutils.int32_t(option) for option in (0, 3, 1)]
        for offset in sorted({*range(0, size, _LINE_BYTES), size - 1}):
            builder.call(hint, [builder.gep(start, [cgutils.intp_t(offset)]), *read_and_keep_data])
        return context.get_dummy_value()

    return types.void(table, index), generate


through: Any = _through
"""`through(state, directory)` stands for `state` in compiled code."""
fetch: Any = _prefetch
"""`fetch(table, index)` tells the processor that a row is wanted soon. It may be out of range."""
