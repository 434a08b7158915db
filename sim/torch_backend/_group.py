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
from sim.torch_backend._options import Options, read_options
from sim.torch_backend._requests import Request, make_request
from sim.torch_backend._tensors import require_blocks, split_counts, uneven_shares
from sim.torch_backend._work import Work

_Tensors = list[Tensor]
# A script that calls a method itself may leave out the outer list of each argument.
_OneOrMore = _Tensors | Tensor
_Blocks = list[_Tensors] | _Tensors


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

    def allreduce(self, tensors: _OneOrMore, *given: Any, **named: Any) -> Work:
        tensors, opts = _listed(tensors), read_options(*given, **named)
        requests = [self._request(Kind.ALL_REDUCE, opts, [t], [t], t) for t in tensors]
        return self._member.collectives(requests, opts, tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: _OneOrMore, *given: Any, **named: Any) -> Work:
        tensors, opts = _listed(tensors), read_options(*given, **named)
        requests = [
            self._request(Kind.BROADCAST, opts, self._at_root(opts, [t]), [t], t) for t in tensors
        ]
        return self._member.collectives(requests, opts, tensors)

    def reduce(self, tensors: _OneOrMore, *given: Any, **named: Any) -> Work:
        tensors, opts = _listed(tensors), read_options(*given, **named)
        requests = [
            self._request(Kind.REDUCE, opts, [t], self._at_root(opts, [t]), t) for t in tensors
        ]
        return self._member.collectives(requests, opts, tensors)

    def allgather(self, outputs: _Blocks, inputs: _OneOrMore, *given: Any, **named: Any) -> Work:
        kind, opts = Kind.ALL_GATHER, read_options(*given, **named)
        requests = [
            self._request(kind, opts, [t], blocks, t, self._shares("receives", blocks, t))
            for t, blocks in zip(_listed(inputs), _nested(outputs), strict=True)
        ]
        return self._member.collectives(requests, opts, _joined(outputs))

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each member, with a tensor for each input."""
        return self.allgather([list(each) for each in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.allgather([output], source, opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([[output] for output in outputs], inputs, opts)

    def reduce_scatter(
        self, outputs: _OneOrMore, inputs: _Blocks, *given: Any, **named: Any
    ) -> Work:
        kind, opts = Kind.REDUCE_SCATTER, read_options(*given, **named)
        requests = [
            self._request(kind, opts, blocks, [t], t, self._shares("sends", blocks, t))
            for t, blocks in zip(_listed(outputs), _nested(inputs), strict=True)
        ]
        return self._member.collectives(requests, opts, _listed(outputs))

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter(output, [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self.reduce_scatter(outputs, [[source] for source in inputs], opts)

    def gather(self, outputs: _Blocks, inputs: _OneOrMore, *given: Any, **named: Any) -> Work:
        [tensor], opts = _listed(inputs), read_options(*given, **named)
        blocks = self._at_root(opts, _joined(outputs))
        check = self._even(opts, blocks, tensor)
        request = self._request(Kind.GATHER, opts, [tensor], blocks, tensor, check)
        return self._member.collectives([request], opts, blocks)

    def scatter(self, outputs: _OneOrMore, inputs: _Blocks, *given: Any, **named: Any) -> Work:
        [tensor], opts = _listed(outputs), read_options(*given, **named)
        blocks = self._at_root(opts, _joined(inputs))
        check = self._even(opts, blocks, tensor)
        request = self._request(Kind.SCATTER, opts, blocks, [tensor], tensor, check)
        return self._member.collectives([request], opts, [tensor])

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        receives: list[int],
        sends: list[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        def splits() -> dict[str, Any]:
            return {
                "sends": split_counts(source, sends, self.size()),
                "receives": split_counts(output, receives, self.size()),
            }

        opts = read_options(*given, **named)
        request = self._request(Kind.ALL_TO_ALL, opts, [source], [output], None, splits)
        return self._member.collectives([request], opts, [output])

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, *given: Any, **named: Any) -> Work:
        opts = read_options(*given, **named)
        sizes = {"sends": [t.numel() for t in inputs], "receives": [t.numel() for t in outputs]}
        request = self._request(Kind.ALL_TO_ALL, opts, inputs, outputs, None, lambda: sizes)
        return self._member.collectives([request], opts, outputs)

    def barrier(self, *given: Any, **named: Any) -> Work:
        opts = read_options(*given, **named)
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

    def _at_root(self, opts: Options, tensors: _Tensors) -> _Tensors:
        return tensors if self.rank() == opts.root else []

    def _shares(self, side: str, blocks: _Tensors, own: Tensor) -> Callable[[], dict[str, Any]]:
        return lambda: {side: uneven_shares(blocks, self.size(), self.rank(), own.numel())}

    def _even(self, opts: Options, blocks: _Tensors, own: Tensor) -> Callable[[], dict[str, Any]]:
        def check() -> dict[str, Any]:
            if self.rank() == opts.root:
                require_blocks(blocks, self.size(), own.numel())
            return {}

        return check

    def _request(
        self,
        kind: Kind,
        opts: Options,
        inputs: _Tensors,
        outputs: _Tensors,
        block: Tensor | None,
        splits: Callable[[], dict[str, Any]] = dict,
    ) -> Request:
        """`block` sets the count."""
        count = 0 if block is None else block.numel()
        call = Call(kind=kind, count=count, op=opts.op.op.name, root=opts.root)
        factor = opts.op.factor if call.op == "PREMUL_SUM" else None
        return make_request(
            call, inputs, outputs, members=self.size(), factor=factor, splits=splits
        )


def _listed(tensors: _OneOrMore) -> _Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _nested(blocks: list[Any]) -> list[_Tensors]:
    return [blocks] if blocks and isinstance(blocks[0], Tensor) else blocks


def _joined(blocks: _Blocks) -> _Tensors:
    return [tensor for tensors in _nested(blocks) for tensor in tensors]
