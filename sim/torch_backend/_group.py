"""The process group that torch.distributed calls. Torch fixes the names of its methods."""

# Torch's stubs declare overloads for Python callers, which neither it nor DDP uses on a backend.
# pyright: reportIncompatibleMethodOverride=false, reportAssignmentType=false

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from sim.torch_backend._calls import RECV, SEND, Call
from sim.torch_backend._job import Job
from sim.torch_backend._member import Member
from sim.torch_backend._requests import Request, make_request
from sim.torch_backend._tensors import require_blocks, split_counts, uneven_shares
from sim.torch_backend._work import Work

_Tensors = list[Tensor]


def create_group(options: Any, *, loads_early: bool = False) -> "Group":
    """The default group starts a job, and subgroups join it.

    A job `loads_early` if it will not be able to import our packages later.
    """
    if not options.global_ranks_in_group:
        job = Job(options.store, options.group_rank, options.group_size, options.timeout)
        if loads_early:
            job.simulator.load()
        return Group(job, options)
    if not isinstance(world := dist.group.WORLD, Group):
        raise HcclError('a subgroup can use "mtia" only after init_process_group("mtia")')
    return Group(world._member.job, options)


class Group(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, job: Job, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # pyright: ignore[reportCallIssue]
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, None)
        self._member = Member(job, options)
        self._store = options.store
        self._is_default = not options.global_ranks_in_group
        self._description = ""

    def getBackendName(self) -> str:
        return "mtia"

    def getGroupName(self) -> str:
        return self._member.name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        """The group is its own backend. Torch would refuse to give a backend of Python's."""
        return self if device.type == "cpu" else super()._get_backend(device)

    def get_group_store(self) -> Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.timeout = timeout

    def shutdown(self) -> None:
        if self._is_default:
            self._member.job.end()

    def abort(self) -> None:
        if self._is_default:
            self._member.job.end(aborted=True)

    def allreduce(self, tensors: _Tensors | Tensor, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        requests = [self._request(Kind.ALL_REDUCE, opts, [t], [t], t) for t in tensors]
        return self._member.collectives(requests, opts, tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: _Tensors | Tensor, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        requests = [
            self._request(Kind.BROADCAST, opts, self._at_root(opts, [t]), [t], t) for t in tensors
        ]
        return self._member.collectives(requests, opts, tensors)

    def reduce(self, tensors: _Tensors, opts: Any = None) -> Work:
        requests = [
            self._request(Kind.REDUCE, opts, [t], self._at_root(opts, [t]), t) for t in tensors
        ]
        return self._member.collectives(requests, opts, tensors)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            return self.allgather([outputs], [inputs], opts)  # pyright: ignore[reportArgumentType]
        requests = [
            self._request(
                Kind.ALL_GATHER, opts, [t], blocks, t, self._shares("receives", blocks, t)
            )
            for blocks, t in zip(outputs, inputs, strict=True)
        ]
        return self._member.collectives(requests, opts, _joined(outputs))

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each member, with a tensor for each input."""
        return self.allgather([list(each) for each in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.allgather([[output]], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([[output] for output in outputs], inputs, opts)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        kind = Kind.REDUCE_SCATTER
        requests = [
            self._request(kind, opts, blocks, [t], t, self._shares("sends", blocks, t))
            for t, blocks in zip(outputs, inputs, strict=True)
        ]
        return self._member.collectives(requests, opts, outputs)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [[source]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self.reduce_scatter(outputs, [[source] for source in inputs], opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        blocks, [tensor] = self._at_root(opts, _joined(outputs)), inputs
        check = self._even(opts, blocks, tensor)
        request = self._request(Kind.GATHER, opts, inputs, blocks, tensor, check)
        return self._member.collectives([request], opts, blocks)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        blocks, [tensor] = self._at_root(opts, _joined(inputs)), outputs
        check = self._even(opts, blocks, tensor)
        request = self._request(Kind.SCATTER, opts, blocks, outputs, tensor, check)
        return self._member.collectives([request], opts, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        receives: list[int],
        sends: list[int],
        opts: Any = None,
    ) -> Work:
        def splits() -> dict[str, Any]:
            return {
                "sends": split_counts(source, sends, self.size()),
                "receives": split_counts(output, receives, self.size()),
            }

        request = self._request(Kind.ALL_TO_ALL, opts, [source], [output], None, splits)
        return self._member.collectives([request], opts, [output])

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        sizes = {"sends": [t.numel() for t in inputs], "receives": [t.numel() for t in outputs]}
        request = self._request(Kind.ALL_TO_ALL, opts, inputs, outputs, None, lambda: sizes)
        return self._member.collectives([request], opts, outputs)

    def barrier(self, opts: Any = None) -> Work:
        return self._member.collectives([Request(Call(kind=Kind.BARRIER))], opts, [])

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._member.transfer(SEND, tensors, peer, tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._member.transfer(RECV, tensors, peer, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        return self._member.transfer(RECV, tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._member.begin_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._member.end_batch()

    # Older names, which libraries still call on a group.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _at_root(self, opts: Any, tensors: _Tensors) -> _Tensors:
        return tensors if self.rank() == _root(opts) else []

    def _shares(self, side: str, blocks: _Tensors, own: Tensor) -> Callable[[], dict[str, Any]]:
        return lambda: {side: uneven_shares(blocks, self.size(), self.rank(), own.numel())}

    def _even(self, opts: Any, blocks: _Tensors, own: Tensor) -> Callable[[], dict[str, Any]]:
        def check() -> dict[str, Any]:
            if self.rank() == _root(opts):
                require_blocks(blocks, self.size(), own.numel())
            return {}

        return check

    def _request(
        self,
        kind: Kind,
        opts: Any,
        inputs: _Tensors,
        outputs: _Tensors,
        block: Tensor | None,
        splits: Callable[[], dict[str, Any]] = dict,
    ) -> Request:
        """`block` sets the count."""
        op = _reduction(opts)
        count = 0 if block is None else block.numel()
        call = Call(kind=kind, count=count, op=op.op.name, root=_root(opts))
        factor = op.factor if call.op == "PREMUL_SUM" else None
        return make_request(
            call, inputs, outputs, members=self.size(), factor=factor, splits=splits
        )


def _reduction(opts: Any) -> Any:
    """A script that calls a group's method itself may give an operator in place of options."""
    if isinstance(opts, dist.ReduceOp.RedOpType):
        return dist.ReduceOp(opts)
    if isinstance(opts, dist.ReduceOp):
        return opts
    return getattr(opts, "reduceOp", dist.ReduceOp(dist.ReduceOp.SUM))


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _listed(tensors: _Tensors | Tensor) -> _Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _joined(lists: list[_Tensors]) -> _Tensors:
    return [tensor for tensors in lists for tensor in tensors]
