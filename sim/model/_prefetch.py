"""A hint to the processor, for the compiled loop: this row of a table is wanted soon."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LINE_BYTES = 64


@intrinsic
def _prefetch_row(_: Any, table: Any, row: Any) -> Any:
    """`row` counts through all dimensions. It may be out of range, as a prefetch cannot fault."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        rows = context.make_array(table)(context, builder, arguments[0]).data
        size = context.get_abi_sizeof(context.get_data_type(table.dtype))
        start = builder.bitcast(builder.gep(rows, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read_and_keep_data = [cgutils.int32_t(option) for option in (0, 3, 1)]
        for offset in sorted({*range(0, size, _LINE_BYTES), size - 1}):
            builder.call(hint, [builder.gep(start, [cgutils.intp_t(offset)]), *read_and_keep_data])
        return context.get_dummy_value()

    return types.void(table, types.intp), generate


fetch: Any = _prefetch_row
