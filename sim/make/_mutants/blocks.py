"""The builds that are mutated, and the tests that run on them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amaranth.lib import wiring

from rtl.export.ports import standard_ports
from sim.make._block_runs import Run
from sim.tools.process import ToolError


@dataclass(frozen=True)
class Build:
    top: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Those that tell its runs from the runs of other configurations."""
    scope: str = ""
    """The path from `top` to the logic under test, if there is other logic around that."""
    place: str = ""
    """The path from the block to that logic, if it is only a part of the block."""

    def select(self, runs: Sequence[Run]) -> list[Run]:
        """If the runs of this configuration differ in their ports, those of the commonest kind."""
        ours = [
            run
            for run in runs
            if run.top == self.top and self.parameters.items() <= run.parameters.items()
        ]
        if not ours:
            raise ToolError(f"no test runs on {self.top} with {dict(self.parameters)}")
        ((commonest, _),) = Counter(_ports(run.design) for run in ours).most_common(1)
        return [run for run in ours if _ports(run.design) == commonest]


BLOCKS = {
    "control": [Build("control")],
    "nmc": [Build("nmc", {"width": 8}), Build("nmc", {"width": 16})],
    "engine": [
        Build("engine", {"config": "fpga"}, scope="engine.sequencer"),
        Build("engine", {"config": "slice"}, scope="engine.sequencer"),
        Build("processor", place="processor"),
    ],
    "nic": [Build("nic", {"build": "fpga"})],
}
"""A block's mutants are drawn from its first build, and put in each build that has their logic.

The others have what the first is too small to use, such as deeper queues and a second NIC.
"""


def _ports(design: wiring.Component) -> tuple[tuple[str, int], ...]:
    return tuple((p.name, 1 if p.value is None else len(p.value)) for p in standard_ports(design))
