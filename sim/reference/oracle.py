"""Collectives as plain NumPy computes them. Nothing here knows of programs or the compiler."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import CANONICAL_NAN, ReduceOp
from sim.reference._random import RandomArrays
from sim.reference._sums import PossibleSums
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, bits_of

__all__ = ["expected_outputs", "random_inputs", "wrong_elements"]

_BLOCK = 1 << 14  # elements, so that temporaries stay in cache


def random_inputs(collective: Collective, seed: int) -> list[NDArray[Any]]:
    """An input for each member, drawn independently for every member and index.

    Integers take any value. Floats take either sign and a magnitude from 1/8 to 2, so that each
    shows in a sum, and a sum over 4,096 ranks cannot overflow fp16.
    """
    lengths = [collective.input_count(member) for member in range(collective.members)]
    return list(RandomArrays(collective.dtype, lengths, seed))


def expected_outputs(collective: Collective, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Each member's output. Float sums are taken in float64 and then rounded.

    A dynamic AllToAllv must have splits too. The unfilled part of each slot is zero.
    """
    dtype = NUMPY_DTYPE[collective.dtype]
    outputs = [np.zeros(collective.output_count(m), dtype) for m in range(collective.members)]
    for sources, places in _blocks(collective, inputs):
        result = _combine(collective, sources)
        for member, place in places:
            outputs[member][place] = result
    return outputs


def wrong_elements(
    collective: Collective, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
) -> list[NDArray[np.bool_]]:
    """For each member, which elements of its output are wrong.

    Bits must match exactly, except in a float sum of three or more members. That is wrong if it
    is outside the rounding bound of docs/verifier.md, which holds for any order of additions.
    """
    dtype = NUMPY_DTYPE[collective.dtype]
    counts = [collective.output_count(member) for member in range(collective.members)]
    if [output.shape for output in outputs] != [(count,) for count in counts]:
        raise ValueError(f"the outputs of this {collective.kind} must have lengths {counts}")
    if any(len(output) and output.dtype != dtype for output in outputs):
        raise ValueError(f"the outputs of this {collective.kind} must be of {dtype}")
    masks = [np.zeros(count, np.bool_) for count in counts]
    float_sum = collective.dtype in FLOATS and collective.op == ReduceOp.SUM
    for sources, places in _blocks(collective, inputs):
        results = [outputs[member][place] for member, place in places]
        if float_sum and len(sources) > 2:
            verdicts = _outside_bound(collective, sources, results)
        else:
            expected = bits_of(_combine(collective, sources))
            verdicts = [bits_of(result) != expected for result in results]
        for (member, place), wrong in zip(places, verdicts, strict=True):
            if wrong.any():  # pages of a mask that are never written take no memory
                masks[member][place] = wrong
    return masks


def _outside_bound(
    collective: Collective, sources: list[NDArray[Any]], results: list[NDArray[Any]]
) -> list[NDArray[np.bool_]]:
    with np.errstate(all="ignore"):
        possible = PossibleSums(collective.dtype, sources)
        first = possible.excludes(results[0])
        return [
            first
            if np.array_equal(bits_of(result), bits_of(results[0]))
            else possible.excludes(result)
            for result in results
        ]


def _combine(collective: Collective, sources: list[NDArray[Any]]) -> NDArray[Any]:
    if len(sources) == 1:
        return sources[0]
    is_float = collective.dtype in FLOATS
    with np.errstate(all="ignore"):
        wide = np.array(sources).astype(np.float64 if is_float else np.int64)
        if collective.op == ReduceOp.SUM:
            result = wide.sum(axis=0)
        else:
            result = wide.min(axis=0) if collective.op == ReduceOp.MIN else wide.max(axis=0)
        if not is_float:
            return result.astype(sources[0].dtype)
        signs = np.signbit(wide)
        negative = signs.any(axis=0) if collective.op == ReduceOp.MIN else signs.all(axis=0)
        result = np.where(result == 0, np.where(negative, -0.0, 0.0), result)
        narrow = result.astype(sources[0].dtype)
    bits_of(narrow)[np.isnan(result)] = CANONICAL_NAN[collective.dtype]
    return narrow


def _blocks(
    collective: Collective, inputs: Sequence[NDArray[Any]]
) -> Iterator[tuple[list[NDArray[Any]], list[tuple[int, slice]]]]:
    """Short runs of inputs to combine, each with the members and places that get the result."""
    for sources, places in _flows(collective, inputs):
        count = len(sources[0])
        for start in range(0, count, _BLOCK):
            stop = min(start + _BLOCK, count)
            yield (
                [source[start:stop] for source in sources],
                [(member, slice(at + start, at + stop)) for member, at in places],
            )


def _flows(
    collective: Collective, inputs: Sequence[NDArray[Any]]
) -> Iterator[tuple[list[NDArray[Any]], list[tuple[int, int]]]]:
    kind, count, root = collective.kind, collective.count, collective.root
    members = range(collective.members)
    givers = list(inputs) if kind in REDUCING else [inputs[root]]
    match kind:
        case Kind.ALL_REDUCE | Kind.BROADCAST:
            yield givers, [(member, 0) for member in members]
        case Kind.REDUCE:
            yield givers, [(root, 0)]
        case Kind.REDUCE_SCATTER | Kind.SCATTER:
            for member in members:
                yield [x[member * count : (member + 1) * count] for x in givers], [(member, 0)]
        case Kind.ALL_GATHER | Kind.GATHER:
            takers = members if kind == Kind.ALL_GATHER else [root]
            for member in members:
                yield [inputs[member]], [(taker, member * count) for taker in takers]
        case Kind.SEND_RECV:
            for member in members:
                yield [inputs[member - 1]], [(member, 0)]
        case Kind.ALL_TO_ALL_V if (room := collective.capacity) is not None:
            if collective.splits is None:
                raise HcclError("the result of a dynamic all_to_all_v depends on its splits")
            for sender, row in enumerate(collective.splits):
                source = inputs[sender]
                for member, filled in enumerate(row):
                    yield [source[member * room :][:filled]], [(member, sender * room)]
        case Kind.ALL_TO_ALL | Kind.ALL_TO_ALL_V:
            filled = [0 for _ in members]
            for sender in members:
                uneven = kind == Kind.ALL_TO_ALL_V and collective.splits
                row = uneven[sender] if uneven else [count for _ in members]
                for member, part in enumerate(np.split(inputs[sender], np.cumsum(row)[:-1])):
                    yield [part], [(member, filled[member])]
                    filled[member] += len(part)
        case Kind.BARRIER:
            pass
