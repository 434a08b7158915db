"""A training iteration of a transformer, with tensor, pipeline and data parallelism.

Each layer is split over `tp`, the layers are dealt to the stages of `pp`, and `dp` has copies of
the whole, which share the optimizer's state. The embedding and the output layer are left out.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hccl_compiler.errors import HcclError
from sim.workloads._builder import WorkloadBuilder
from sim.workloads._examples._common import GEMM_EFFICIENCY, efficiency_note, lay_out
from sim.workloads._mesh import Mesh
from sim.workloads._order import After
from sim.workloads._workload import Node, Workload

_BF16 = 2
_OPTIMIZER_BYTES = 2 * 12 + 2 * _BF16
"""For each weight, Adam reads and writes three fp32, reads a gradient and writes the weight."""
_QUERIES_FOR_A_KEY = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    mesh: Mapping[str, int]
    layers: int
    hidden: int
    feed_forward: int
    tokens: int
    """In a micro-batch, which is one sequence."""
    ranks_for_a_sequence: int
    """This sets the batch, so that different meshes of as many ranks do the same job."""
    efficiency: float

    def micro_batches(self, sizes: Mapping[str, int]) -> int:
        """Of each pipeline."""
        return math.ceil(sizes["tp"] * sizes["pp"] / self.ranks_for_a_sequence)

    @property
    def attention_weights(self) -> int:
        return 2 * self.hidden * (self.hidden + self.hidden // _QUERIES_FOR_A_KEY)

    @property
    def mlp_weights(self) -> int:
        return 3 * self.hidden * self.feed_forward

    @property
    def forward_flops(self) -> dict[str, int]:
        """Of each half of a layer. A token attends to half of the sequence, on average."""
        scores = 2 * self.tokens**2 * self.hidden
        return {
            "attention": 2 * self.tokens * self.attention_weights + scores,
            "mlp": 2 * self.tokens * self.mlp_weights,
        }


FULL = Shape(
    mesh={"tp": 8, "pp": 4, "dp": 2},
    layers=80,
    hidden=8192,
    feed_forward=28672,
    tokens=4096,
    ranks_for_a_sequence=4,
    efficiency=GEMM_EFFICIENCY,
)
SMALL = Shape(
    mesh={"tp": 2, "pp": 2, "dp": 2},
    layers=4,
    hidden=128,
    feed_forward=448,
    tokens=128,
    ranks_for_a_sequence=2,
    efficiency=0.02,  # or such small products would take no time beside the collectives
)

_Pass = tuple[bool, int]
"""Whether it goes forward, and its micro-batch."""


def iteration(shape: Shape, ranks: int | None, mesh: Mesh, seed: int) -> Workload:
    sizes = lay_out(shape.mesh, ranks, mesh)
    if sizes["pp"] > shape.layers:
        raise HcclError(f"{shape.layers} layers cannot fill a pipeline of {sizes['pp']} stages")
    batch = f"{sizes['dp'] * shape.micro_batches(sizes):,} x {shape.tokens:,} tokens"
    notes = (f"the mesh is {Mesh(sizes)}, and the batch {batch}", efficiency_note(shape.efficiency))
    return replace(_Iteration(shape, sizes).build(), notes=notes)


class _Iteration:
    def __init__(self, shape: Shape, sizes: Mapping[str, int]) -> None:
        self._shape, self._job = shape, WorkloadBuilder(mesh=sizes)
        self._tp, self._stages, self._dp = sizes["tp"], sizes["pp"], sizes["dp"]
        self._batches = shape.micro_batches(sizes)
        self._activation_bytes = shape.tokens * shape.hidden * _BF16
        self._layer_weights = (shape.attention_weights + shape.mlp_weights) // self._tp
        self._gathered: dict[int, Node | None] = {}
        self._scattered: dict[int, Node | None] = {}
        self._sent: dict[tuple[int, _Pass], Node] = {}
        """By the stage that receives it."""

    def build(self) -> Workload:
        for stage in range(self._stages):
            for layer in self._layers(stage):
                self._gathered[layer] = self._among_copies("all_gather", "weights", layer, stage)
        for stage, each_pass in self._passes():
            self._run(stage, each_pass)
        for stage in range(self._stages):
            layers = self._layers(stage)
            self._job.compute(
                f"optimizer, stage {stage}",
                memory_bytes=len(layers) * self._layer_weights * _OPTIMIZER_BYTES // self._dp,
                where={"pp": stage},
                after=self._scattered[layers[0]],
            )
        return self._job.build()

    def _layers(self, stage: int) -> range:
        layers = self._shape.layers
        return range(stage * layers // self._stages, (stage + 1) * layers // self._stages)

    def _passes(self) -> Iterator[tuple[int, _Pass]]:
        """Every stage's passes in its own order, and each after the send that it needs."""
        queues = [deque(self._schedule(stage)) for stage in range(self._stages)]
        while any(queues):
            for stage, queue in enumerate(queues):
                while queue and self._has_input(stage, queue[0]):
                    yield stage, queue.popleft()

    def _schedule(self, stage: int) -> Iterator[_Pass]:
        """1F1B: a stage runs ahead until the pipeline is full, and then alternates."""
        batches = self._batches
        ahead = min(self._stages - 1 - stage, batches)
        for turn in range(batches + ahead):
            if turn < batches:
                yield True, turn
            if turn >= ahead:
                yield False, turn - ahead

    def _has_input(self, stage: int, each_pass: _Pass) -> bool:
        source = stage - 1 if each_pass[0] else stage + 1
        return not 0 <= source < self._stages or (stage, each_pass) in self._sent

    def _run(self, stage: int, each_pass: _Pass) -> None:
        (forward, batch), shape = each_pass, self._shape
        label = f"{'forward' if forward else 'backward'}, batch {batch}"
        order = 1 if forward else -1
        # Each rank of a stage sends only its share of the activations, so the next gathers them.
        if last := self._sent.get((stage, each_pass)):
            last = self._among_shards("all_gather", f"input {label}, stage {stage}", stage, last)
        for layer in self._layers(stage)[::order]:
            for half, flops in list(shape.forward_flops.items())[::order]:
                name = f"{half} {label}, layer {layer}"
                task = self._job.compute(
                    name,
                    flops=flops * (1 if forward else 2) / self._tp / shape.efficiency,
                    where={"pp": stage},
                    after=[last, self._gathered.pop(layer, None)],
                )
                last = self._among_shards("all_reduce", f"sum of {name}", stage, task)
            if not forward and batch == self._batches - 1:
                self._scattered[layer] = self._among_copies(
                    "reduce_scatter", "gradients", layer, stage, last
                )
        if 0 <= (target := stage + order) < self._stages:
            self._sent[target, each_pass] = self._job.send(
                self._activation_bytes // self._tp,
                name=f"output {label}, stage {stage}",
                dtype="bf16",
                where={"pp": stage},
                to={"pp": target},
                stream="pipeline",
                after=last,
            )

    def _among_shards(self, kind: str, name: str, stage: int, after: Node) -> Node:
        if self._tp == 1:
            return after
        size, where = self._activation_bytes, {"pp": stage}
        return self._job.collective(
            kind, size, name=name, dtype="bf16", group="tp", where=where, after=after
        )

    def _among_copies(
        self, kind: str, what: str, layer: int, stage: int, after: After = None
    ) -> Node | None:
        if self._dp == 1:
            return None
        return self._job.collective(
            kind,
            self._layer_weights * _BF16,
            name=f"{what}, layer {layer}",
            dtype="bf16",
            group="dp",
            where={"pp": stage},
            stream="data",
            after=after,
        )
