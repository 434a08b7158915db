"""The process group that torch.distributed calls. Torch fixes the names of its methods."""

# Torch's stubs declare overloads for Python callers, which neither it nor DDP uses on a backend.
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from sim.torch_backend._calls import Call
from sim.torch_backend._job import Job
from sim.torch_backend._post import Meeting
from sim.torch_backend._tensors import pack, require_blocks, require_plain, split_counts, unpack

_Tensors = list[Tensor]


def create_group(options: Any) -> "Group":
    """The default group starts a job, and subgroups join it."""
    if not options.global_ranks_in_group:
        job = Job(options.store, options.group_rank, options.group_size, options.timeout)
        return Group(job, options)
    if not isinstance(world := dist.group.WORLD, Group):
        raise HcclError('a subgroup can use "mtia" only after init_process_group("mtia")')
    return Group(world.job, options)


class Group(dist.ProcessGroup):
    """Each collective is complete when its call returns."""

    def __init__(self, job: Job, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # pyright: ignore[reportCallIssue]
        self.job = job
        self._is_default = not options.global_ranks_in_group
        self._ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        self._name: str = options.group_id
        self._timeout: timedelta = options.timeout
        self._calls = 0

    def getBackendName(self) -> str:
        return "mtia"

    def getGroupName(self) -> str:
        return self._name

    def shutdown(self) -> None:
        if self._is_default:
            self.job.end()

    def allreduce(self, tensors: _Tensors, opts: Any = None) -> dist.Work:
        for tensor in tensors:
            self._perform(Kind.ALL_REDUCE, opts, [tensor], [tensor], tensor)
        return _done(tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: _Tensors, opts: Any = None) -> dist.Work:
        for tensor in tensors:
            self._perform(Kind.BROADCAST, opts, self._at_root(opts, [tensor]), [tensor], tensor)
        return _done(tensors)

    def reduce(self, tensors: _Tensors, opts: Any = None) -> dist.Work:
        for tensor in tensors:
            self._perform(Kind.REDUCE, opts, [tensor], self._at_root(opts, [tensor]), tensor)
        return _done(tensors)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> dist.Work:
        for blocks, tensor in zip(outputs, inputs, strict=True):
            self._perform(Kind.ALL_GATHER, opts, [tensor], blocks, tensor, blocks)
        return _done([block for blocks in outputs for block in blocks])

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> dist.Work:
        return self.allgather([[output]], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> dist.Work:
        return self.allgather([[output] for output in outputs], inputs, opts)

    def reduce_scatter(
        self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None
    ) -> dist.Work:
        for tensor, blocks in zip(outputs, inputs, strict=True):
            self._perform(Kind.REDUCE_SCATTER, opts, blocks, [tensor], tensor, blocks)
        return _done(outputs)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter([output], [[source]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> dist.Work:
        return self.reduce_scatter(outputs, [[source] for source in inputs], opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> dist.Work:
        blocks = self._at_root(opts, [block for blocks in outputs for block in blocks])
        self._perform(Kind.GATHER, opts, inputs, blocks, inputs[0], blocks or None)
        return _done(blocks)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> dist.Work:
        blocks = self._at_root(opts, [block for blocks in inputs for block in blocks])
        self._perform(Kind.SCATTER, opts, blocks, outputs, outputs[0], blocks or None)
        return _done(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        receives: list[int],
        sends: list[int],
        opts: Any = None,
    ) -> dist.Work:
        def describe() -> Call:
            return Call(
                kind=Kind.ALL_TO_ALL_V,
                sends=split_counts(source, sends, self.size()),
                receives=split_counts(output, receives, self.size()),
            )

        self._exchange(Kind.ALL_TO_ALL, opts, describe, [source], [output])
        return _done([output])

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> dist.Work:
        sends, receives = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
        call = Call(kind=Kind.ALL_TO_ALL_V, sends=sends, receives=receives)
        self._exchange(Kind.ALL_TO_ALL, opts, lambda: call, inputs, outputs)
        return _done(outputs)

    def barrier(self, opts: Any = None) -> dist.Work:
        self._exchange(Kind.BARRIER, opts, lambda: Call(kind=Kind.BARRIER), [], [])
        return _done([])

    def send(self, *_: object) -> NoReturn:
        raise dist.DistBackendError("the mtia backend has collectives only, and no send or recv")

    recv = recv_anysource = send  # pyright: ignore[reportAssignmentType]

    def _at_root(self, opts: Any, tensors: _Tensors) -> _Tensors:
        return tensors if self.rank() == _root(opts) else []

    def _perform(
        self,
        kind: Kind,
        opts: Any,
        inputs: _Tensors,
        outputs: _Tensors,
        block: Tensor,
        blocks: _Tensors | None = None,
    ) -> None:
        """`block` sets the count, and `blocks` must hold as much for each member."""
        op = opts.reduceOp.op.name if hasattr(opts, "reduceOp") else "SUM"

        def describe() -> Call:
            if blocks is not None:
                require_blocks(blocks, self.size(), block.numel())
            return Call(kind=kind, count=block.numel(), op=op, root=_root(opts))

        self._exchange(kind, opts, describe, inputs, outputs)
        if op == "AVG":
            for tensor in outputs:
                tensor.data.div_(self.size())

    def _exchange(
        self,
        kind: Kind,
        opts: Any,
        describe: Callable[[], Call],
        inputs: _Tensors,
        outputs: _Tensors,
    ) -> None:
        """Meets the other members even if the arguments are bad, lest they wait in vain."""
        try:
            require_plain([*inputs, *outputs])
            call, data = describe(), pack(inputs)
            for tensor in [*inputs, *outputs][:1]:
                dtype = str(tensor.dtype).removeprefix("torch.")
                call = replace(call, dtype=dtype, element_bytes=tensor.element_size())
        except HcclError as error:
            call, data = Call(kind=kind, refusal=str(error)), b""
        self._calls += 1
        what = f"{kind} on ranks {list(self._ranks)}"
        meeting = Meeting(self._name, self._calls, self._ranks, what)
        timeout = getattr(opts, "timeout", self._timeout)  # negative if the caller set none
        timeout = timeout if timeout > timedelta(0) else self._timeout
        unpack(self.job.perform(meeting, call, data, timeout), outputs)


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", 0)


def _done(tensors: _Tensors) -> dist.Work:
    future = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)  # pyright: ignore[reportAttributeAccessIssue]
