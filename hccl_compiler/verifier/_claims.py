"""What a program claims to compute. A dynamic AllToAllv claims its data, and its counts."""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import Array, ints
from hccl_compiler.verifier._memory import Memory
from rtl.spec.wqe import DType


@dataclass(frozen=True)
class Claim:
    operation: int
    collective: Collective
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    of_counts: bool = False


def claims_of(program: Program) -> list[Claim]:
    claims: list[Claim] = []
    for number, operation in enumerate(program.operations):
        collective, members = operation.collective, operation.collective.members
        claims.append(Claim(number, collective, operation.inputs, operation.outputs))
        if operation.counts is not None and operation.received is not None:
            exchange = Collective(
                kind=Kind.ALL_TO_ALL, group=collective.group, count=1, dtype=DType.INT32
            )
            addresses = (operation.counts,) * members, (operation.received,) * members
            claims.append(Claim(number, exchange, *addresses, of_counts=True))
    return claims


def input_places(claims: list[Claim], memory: Memory) -> Array:
    """The start and stop of every input, by claim and member."""
    rows = [
        (rank, claim.inputs[member] if size else 0, size)
        for claim in claims
        for member, rank in enumerate(claim.collective.group)
        for size in [claim.collective.input_count(member) * claim.collective.element_bytes]
    ]
    rank, address, size = ints(rows).reshape(-1, 3).T
    start = memory.places(rank, address, size)
    return np.column_stack([start, start + size])
