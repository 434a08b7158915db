"""Has the processor fetch what the next events will touch. It changes no result.

The tables of thousands of ranks are far larger than a cache, and one event after another goes to
another rank. An event finds its rows through up to three others, so it is visited three times on
its way to the head of the queue. A wrong guess costs only time.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sim.model._events import BUCKETS, Kind
from sim.model._tables import NONE, TRAINS_KEPT, State, compiled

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


_fetch: Any = _prefetch_row


@compiled
def _is_of_a_qp(kind: int) -> bool:
    return (
        kind == Kind.SWITCHED
        or kind == Kind.WRITE
        or kind == Kind.LANDED
        or kind == Kind.ACK_SWITCHED
        or kind == Kind.DOORBELL
    )


@compiled
def _first_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ or kind == Kind.RELEASED:
        _fetch(m.ports, subject)
    elif _is_of_a_qp(kind):
        _fetch(m.qps, subject)
        _fetch(m.wqes, event.wqe)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        _fetch(m.owners, subject)
        _fetch(m.marks, subject)
    elif kind == Kind.ADVANCE or kind == Kind.REDUCE:
        _fetch(m.engines, subject)


@compiled
def _second_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        for number in (port.oldest, port.read, port.picked):
            _fetch(m.trains, subject * TRAINS_KEPT + number % TRAINS_KEPT)
        _fetch(m.qps, port.ready)
        _fetch(m.qps, port.again)
    elif _is_of_a_qp(kind):
        _fetch(m.qps, m.qps[subject].peer)
        _fetch(m.ports, m.qps[subject].port)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        _fetch(m.subgraphs, m.owners[subject])
    elif kind == Kind.ADVANCE:
        _fetch(m.subgraphs, m.engines[subject].ready)
    elif kind == Kind.REDUCE:
        _fetch(m.wqes, m.engines[subject].nmc)


@compiled
def _third_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        _fetch(m.wqes, m.trains[subject, port.oldest % TRAINS_KEPT].wqe)
        _fetch(m.wqes, m.trains[subject, port.read % TRAINS_KEPT].wqe)
        _fetch(m.wqes, m.qps[port.ready].send)
    elif _is_of_a_qp(kind):
        _fetch(m.ports, m.qps[m.qps[subject].peer].port)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        _fetch(m.engines, m.subgraphs[m.owners[subject]].engine)
    elif kind == Kind.ADVANCE:
        _fetch(m.wqes, m.subgraphs[m.engines[subject].ready].next)


@compiled
def look_ahead(m: State) -> None:
    """Visits the next four events of the present cycle."""
    index = m.buckets[m.run[0].cycle % BUCKETS].first
    if index == NONE:
        return
    _third_rows(m, m.events[index])
    index = m.events[index].link
    if index == NONE:
        return
    _second_rows(m, m.events[index])
    index = m.events[index].link
    if index == NONE:
        return
    _first_rows(m, m.events[index])
    _fetch(m.events, m.events[index].link)
