"""The inputs of each launch of a run: those that the user gave, and seeded data for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Operation, Program, Tensor
from sim.inputs._launches import seed_of_launch
from sim.inputs._slots import checked_splits, into_slots, only_dynamic
from sim.reference._ports import input_ports, require_inputs
from sim.reference._values import Place, Values
from sim.reference.dtypes import NUMPY_DTYPE, Tensors
from sim.reference.scoreboard import _seeded_on_demand

ByRank = Sequence[ArrayLike] | Mapping[int, ArrayLike] | NDArray[Any]
Inputs = Tensors | Mapping[str, ByRank]


class RunData:
    """Call it with the number of a launch, from 0. The arguments are those of `run_program`."""

    def __init__(
        self, program: Program, inputs: Inputs | None, seed: int, splits: ArrayLike | None = None
    ) -> None:
        self._program, self._seed = program, seed
        self._indices = [index for index, tensor in enumerate(program.tensors) if tensor.is_input]
        self._fixed: dict[int, Sequence[NDArray[Any]]] = {}
        """By input port, what every launch gets."""
        self.splits: NDArray[np.int64] | None = None
        """If they were given. The run's inputs and outputs are then those of a static AllToAllv."""
        self._take_bound_splits()
        if splits is not None:
            self._take_static(inputs, splits)
        elif isinstance(inputs, Mapping):
            self._take_named(inputs)
        elif inputs is not None:
            require_inputs(input_ports(program), inputs)
            self._fixed = dict(enumerate(inputs))

    def __call__(self, launch: int) -> Tensors:
        seeded = _seeded_on_demand(self._program, seed_of_launch(self._seed, launch))
        return [self._fixed.get(port, arrays) for port, arrays in enumerate(seeded)]

    def _take_named(self, inputs: Mapping[str, ByRank]) -> None:
        program = self._program
        if not program.tensors:
            raise HcclError("the program has no tensors, so its inputs are a list, by operation")
        ports = {program.tensors[index].name: port for port, index in enumerate(self._indices)}
        for name, arrays in inputs.items():
            if name not in ports:
                hint = suggestion(str(name), ports)
                raise HcclError(f"the program has no input tensor {quoted(name)}{hint}")
            tensor = program.tensors[self._indices[ports[name]]]
            self._fixed[ports[name]] = _of_tensor(tensor, arrays, program.ranks)

    def _take_static(self, inputs: Inputs | None, splits: ArrayLike) -> None:
        operation = only_dynamic(self._program, "splits")
        self.splits = checked_splits(operation.collective, splits)
        self._store_counts(operation, self.splits)
        if isinstance(inputs, Mapping):
            raise HcclError(
                "with splits, the inputs are a list, as for a static all_to_all_v; "
                "to give tensors by name, give the counts among them"
            )
        if inputs is not None:
            slots = into_slots(operation.collective, self.splits, inputs)
            self._store(Values(self._program).inputs_of(operation), slots)

    def _take_bound_splits(self) -> None:
        """A program that is bound to its splits is right only with those as its counts."""
        addresses = {self._program.tensors[index].address for index in self._indices}
        for operation in self._program.operations:
            if operation.counts in addresses and (splits := operation.collective.splits):
                self._store_counts(operation, np.array(splits))

    def _store_counts(self, operation: Operation, splits: NDArray[np.int64]) -> None:
        places = Values(self._program).counts_at(operation, operation.counts)
        self._store(places, list(splits.astype(np.uint32)))

    def _store(self, places: Sequence[Place], arrays: Sequence[NDArray[Any]]) -> None:
        drawn = dict[int, list[NDArray[Any]]]()
        for place, array in zip(places, arrays, strict=True):
            if place.key is None:
                continue
            index, rank = place.key
            tensor = self._program.tensors[index]
            if not tensor.is_input:
                raise HcclError(f"the host cannot store {quoted(tensor.name)}, as it is no input")
            port = self._indices.index(index)
            if port not in drawn:
                self._fixed[port] = drawn[port] = list(self(0)[port])
            drawn[port][tensor.ranks.index(rank)].view(np.uint8)[place.span] = array.view(np.uint8)


def _of_tensor(tensor: Tensor, given: Any, ranks: int) -> list[NDArray[Any]]:
    """`given` goes by rank, unless it is a list with an array for just the tensor's ranks."""
    name = f"tensor {quoted(tensor.name)}"
    if isinstance(given, Mapping):
        by_rank = cast(Mapping[int, Any], given)
    else:
        arrays: list[Any] = list(given) if np.iterable(given) else []
        if len(arrays) not in (ranks, len(tensor.ranks)):
            raise HcclError(
                f"{name} needs an array for each of its {len(tensor.ranks)} ranks, "
                f"but got {len(arrays):,}"
            )
        by_rank = dict(
            zip(range(ranks) if len(arrays) == ranks else tensor.ranks, arrays, strict=True)
        )
    for rank in set(tensor.ranks).symmetric_difference(by_rank):
        if rank in tensor.ranks:
            raise HcclError(f"{name} needs an array for rank {rank}")
        if by_rank[rank] is not None and np.size(by_rank[rank]):
            raise HcclError(f"{name} is not on rank {quoted(rank)}, but got an array for it")
    return [
        _flat(f"{name} on rank {rank}", by_rank[rank], length, NUMPY_DTYPE[tensor.dtype])
        for rank, length in zip(tensor.ranks, tensor.lengths, strict=True)
    ]


def _flat(name: str, given: Any, length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Only integers are converted. For a float type, a word might be a value or might be bits."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise HcclError(f"{name} got no array: {error}") from None
    if not array.size or (dtype.kind in "iu" and array.dtype.kind in "iu"):
        array = converted if np.array_equal(converted := array.astype(dtype), array) else array
    if array.size != length or array.dtype != dtype:
        raise HcclError(
            f"{name} needs {length:,} elements of {dtype}, not shape {array.shape} of {array.dtype}"
        )
    return array.reshape(-1)
