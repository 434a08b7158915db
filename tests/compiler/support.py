"""Collectives and checks that the compiler's tests share."""

import random
import re
from pathlib import Path

import numpy as np

from hccl_compiler import Collective, Kind, algorithms_for
from hccl_compiler.system import MTIA300
from hccl_compiler.system_file import override_system
from hccl_compiler.verifier import verify
from sim.reference.engine import run_reference
from sim.reference.oracle import random_inputs, wrong_elements

KIND_AND_ALGORITHM = [(kind, name) for kind in Kind for name in algorithms_for(kind)]


def racks_of(size, **network):
    return override_system(MTIA300, {"network": {"rack_size": size, **network}})


def collective(kind, group, count=0, *, seed=0, **fields):
    """`group` may be a number of ranks. An AllToAllv gets seeded splits of at most `count`."""
    group = tuple(range(group) if isinstance(group, int) else group)
    if kind == Kind.ALL_TO_ALL_V and "splits" not in fields:
        draw = random.Random(seed)
        fields["splits"] = tuple(
            tuple(draw.choice([0, count, draw.randint(0, count)]) for _ in group) for _ in group
        )
    return Collective(kind=kind, group=group, count=count, **fields)


def assert_right(program, seed=0):
    """Proves the program, and compares a shuffled run of it with plain NumPy."""
    verify(program, no_rnr=True, same_bits=True)
    collectives = [operation.collective for operation in program.operations]
    inputs = [random_inputs(each, seed + index) for index, each in enumerate(collectives)]
    outputs = run_reference(program, inputs, seed=seed)
    for each, given, got in zip(collectives, inputs, outputs, strict=True):
        assert not any(map(np.any, wrong_elements(each, given, got))), each
        if each.kind == Kind.ALL_REDUCE:
            assert len({output.tobytes() for output in got}) == 1


def examples(page):
    """The Python code in a page of the docs."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
