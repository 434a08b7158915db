"""The compiler's passes, which are not part of the supported API.

`tuning` runs once for a collective. It uses `_screening`, `survey`, `lanes` and `cost` to choose
the algorithm, the lanes and the waves. `cost` builds on `_wave`, and that on `_hardware` and
`_fabric_costs`. Then `lowering` takes each lane through `chunking`, `dataflow`, `storage`,
`schedule`, `_flags` and `encode`, while `connections`, `_routes`, `_scratch` and `assembly` collect
the program. `_repeats` spares some lanes of a large AllReduce those passes, and a dynamic AllToAllv
goes through `_dynamic` instead.

A pass takes tables and gives tables. A table is a dataclass of NumPy columns of equal length, and
one table refers to another by row number. docs/compiler.md explains lanes, waves and the protocol.

Each pass starts with a worked example. Together they are one session, which follows a Reduce of
256 bytes on three ranks through the passes. The session starts here, and goes on in `chunking`:

>>> import numpy as np
>>> from hccl_compiler import Collective, load_system
>>> from hccl_compiler.algorithms.flat import DIRECT
>>> system = load_system("slice")
>>> collective = Collective(kind="reduce", group=(0, 1, 2), count=64, root=0)
>>> def table(**columns):
...     print("row", *(f"{name:>7}" for name in columns))
...     for row, cells in enumerate(zip(*columns.values())):
...         print(f"{row:>3}", *(f"{cell:>7}" for cell in cells))
"""
