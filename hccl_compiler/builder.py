"""Builds a program from hand-written WQEs. docs/algorithms.md has an example."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._kinds import parse_dtype, parse_op
from hccl_compiler._topology import Topology
from hccl_compiler.allocator import Allocator, Tier
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.image import code_bytes
from hccl_compiler.program import (
    CONNECTION_DTYPE,
    DEPENDENCY_DTYPE,
    NONE,
    PACKET_DTYPE,
    SUBGRAPH_DTYPE,
    Buffer,
    Operation,
    Program,
    Region,
    Task,
    TaskFunction,
    Tensor,
)
from hccl_compiler.system import MAX_RANKS, System
from rtl.spec.config import MAX_WINDOW
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    LAUNCH_FLAG_BYTES,
    SIZING_FIELDS,
    WQE_DTYPE,
    Compare,
    DType,
    Mode,
    Opcode,
    ReduceOp,
)

_FIELD_LIMITS = {name: 1 << 8 * WQE_DTYPE[name].itemsize for name in WQE_DTYPE.names or ()}


@dataclass(frozen=True)
class QueuePair:
    """One end of a connection."""

    nic: int
    qp: int


class SubgraphBuilder:
    """The WQEs of one subgraph. Each method appends one and returns its index.

    Each also takes `after`, the index of an earlier WQE that must complete first, and any field
    of `rtl.spec.wqe.Wqe`, such as `flow=Flow.FENCE`. With `count_address=` the WQE is sized, and
    takes the other names of `SIZING_FIELDS` too.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, opcode: int, *, after: int | None = None, **fields: int) -> int:
        """Any WQE whose fields fit their widths, even one that the hardware will refuse."""
        index = len(self._rows)
        if after is not None:
            if not 0 <= after < index:
                raise HcclError(f"WQE {index} cannot come after WQE {after}")
            fields["wqe_sync"] = index - after
        if "count_address" in fields:
            fields["mode"] = fields.get("mode", 0) | Mode.SIZED
        fields = {SIZING_FIELDS.get(name, name): value for name, value in fields.items()}
        fields["opcode"] = opcode
        for name, value in fields.items():
            if name not in _FIELD_LIMITS:
                raise HcclError(f"a WQE has no field {name!r}")
            if not 0 <= value < _FIELD_LIMITS[name]:
                raise HcclError(f"{name} = {value} does not fit in a WQE")
        self._rows.append(tuple(int(fields.get(name, 0)) for name in _FIELD_LIMITS))
        return index

    def send(self, end: QueuePair, source: int, length: int, **fields: int) -> int:
        return self._network(Opcode.SEND, end, source=source, length=length, **fields)

    def recv(self, end: QueuePair, target: int = 0, length: int = 0, **fields: int) -> int:
        """Takes a SEND into `target`, or a WRITE with immediate, which needs no buffer."""
        return self._network(Opcode.RECV, end, target=target, length=length, **fields)

    def write(
        self,
        end: QueuePair,
        source: int,
        target: int,
        length: int,
        region: Region,
        *,
        immediate: int | None = None,
        **fields: int,
    ) -> int:
        return self._network(
            Opcode.WRITE if immediate is None else Opcode.WRITE_IMM,
            end,
            source=source,
            target=target,
            length=length,
            rkey=region.rkey,
            value=immediate or 0,
            **fields,
        )

    def write_and_signal(
        self,
        end: QueuePair,
        source: int,
        target: int,
        length: int,
        region: Region,
        flag: int,
        flag_region: Region,
        *,
        mode: int = 0,
        **fields: int,
    ) -> int:
        """A WRITE, which may be empty, that then raises the launch flag at `flag` at the peer."""
        addresses = {"source": source, "target": target, "operand": flag}
        keys = {"rkey": region.rkey, "value": flag_region.rkey}
        mode |= Mode.SIGNAL.value
        return self._network(
            Opcode.WRITE, end, length=length, mode=mode, **addresses, **keys, **fields
        )

    def reduce(
        self,
        target: int,
        source: int,
        operand: int,
        length: int,
        dtype: DType | str = DType.FP32,
        op: ReduceOp | str = ReduceOp.SUM,
        *,
        stride: int | None = None,
        **fields: int,
    ) -> int:
        """With `count=`, all operands but `source` lie `stride` bytes apart, from `operand` on."""
        if stride is not None:
            fields["value"] = stride
        dtype, op = parse_dtype(dtype), parse_op(op)
        addresses = {"target": target, "source": source, "operand": operand}
        return self.add(Opcode.REDUCE, length=length, dtype=dtype, op=op, **addresses, **fields)

    def copy(self, target: int, source: int, length: int, **fields: int) -> int:
        fields = {"dtype": DType.UINT8, "target": target, "source": source, **fields}
        return self.add(Opcode.REDUCE, op=ReduceOp.COPY, length=length, **fields)

    def set(self, target: int, value: int, **fields: int) -> int:
        return self.add(Opcode.SET, target=target, value=value, **fields)

    def wait(self, source: int, value: int, compare: Compare = Compare.GE, **fields: int) -> int:
        return self.add(Opcode.WAIT, source=source, value=value, compare=compare, **fields)

    def signal(self, flag: int, *, mode: int = 0, **fields: int) -> int:
        """A SET that raises a launch flag on this rank."""
        return self.add(Opcode.SET, target=flag, mode=mode | Mode.SIGNAL, **fields)

    def wait_for_signals(self, flag: int, count: int = 1, **fields: int) -> int:
        """A WAIT until this launch has raised `count` launch flags, the first at `flag`."""
        return self.add(Opcode.WAIT, source=flag, count=count, mode=Mode.SIGNAL, **fields)

    def nop(self, **fields: int) -> int:
        return self.add(Opcode.NOP, **fields)

    def rows(self) -> Sequence[tuple[int, ...]]:
        """The fields of each WQE so far, in the order of `WQE_DTYPE`."""
        return self._rows

    def _network(self, opcode: Opcode, end: QueuePair, **fields: int) -> int:
        return self.add(opcode, nic=end.nic, qp=end.qp, **fields)


class ProgramBuilder:
    """Checks that a program fits the system. Whether it is right is for the verifier to say."""

    def __init__(self, system: System, ranks: int) -> None:
        _require_range("ranks", ranks, 1, MAX_RANKS)
        self._system = system
        self._ranks = ranks
        self._allocator = Allocator(system)
        self._topology = Topology(system, ranks)
        self._operations: list[Operation] = []
        self._launch_counter: int | None = None
        self._connections: list[tuple[int, ...]] = []
        self._qps_used: Counter[tuple[int, int]] = Counter()
        self._subgraphs: list[tuple[tuple[int, int, int, int], SubgraphBuilder]] = []
        self._packets: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._dependencies: set[tuple[int, int, int]] = set()
        self._tensors: list[Tensor] = []
        self._tasks: list[Task] = []
        self._functions: dict[str, TaskFunction] = {}

    def buffer(
        self,
        name: str,
        size: int,
        *,
        memory: Tier = "hbm",
        initial: bytes | None = None,
        offset: int = 0,
    ) -> Buffer:
        """`size` bytes on every rank, `offset` bytes past a page. `initial=b""` clears them."""
        return self._allocator.buffer(name, size, memory, initial=initial, offset=offset)

    def launch_flags(self, name: str, count: int, *, memory: Tier = "sram") -> Buffer:
        """A buffer of `count` launch flags, each of `LAUNCH_FLAG_BYTES`."""
        return self.buffer(name, count * LAUNCH_FLAG_BYTES, memory=memory, initial=b"")

    def launch_counter(self) -> int:
        """Numbers the program's launches, and claims that it can be launched again and again.

        Gives the address of a launch flag, which each rank must `signal` once in every launch.
        """
        if self._launch_counter is None:
            self._launch_counter = self.launch_flags("launches", 1).address
        return self._launch_counter

    def region(self, buffer: Buffer) -> Region:
        """Lets peers write to `buffer`."""
        return self._allocator.region(buffer.address, buffer.bytes)

    def connect(self, rank: int, peer: int, *, nic: int = 0) -> tuple[QueuePair, QueuePair]:
        """A new pair of QPs: the end at `rank`, then the end at `peer`."""
        network = self._system.network
        _require_range("rank", rank, 0, self._ranks - 1)
        _require_range("peer", peer, 0, self._ranks - 1)
        _require_range("nic", nic, 0, self._system.cabled_nics - 1)
        if rank == peer:
            raise HcclError(f"rank {rank} cannot connect to itself")
        if network.is_scale_up(nic) and rank // network.rack_size != peer // network.rack_size:
            raise HcclError(f"scale-up NIC {nic} cannot join ranks {rank} and {peer} of two racks")
        if nic not in self._topology.nics_between(rank, peer):
            raise HcclError(f"failures have cut rank {rank} from rank {peer} on NIC {nic}")
        qp, peer_qp = self._qps_used[rank, nic], self._qps_used[peer, nic]
        if max(qp, peer_qp) == self._system.chip.nic.qps:
            raise HcclError(f"a NIC of {self._system.name} has only {max(qp, peer_qp)} QPs")
        self._qps_used.update([(rank, nic), (peer, nic)])
        self._connections += [(rank, peer, nic, qp, peer_qp), (peer, rank, nic, peer_qp, qp)]
        return QueuePair(nic, qp), QueuePair(nic, peer_qp)

    def subgraph(
        self, rank: int, *, packet: int = 0, engine: int = 0, window: int = 16
    ) -> SubgraphBuilder:
        """A new subgraph. Those of a packet start in the order made; an empty one is dropped."""
        chip = self._system.chip
        _require_range("rank", rank, 0, self._ranks - 1)
        _require_range("packet", packet, 0, 2**32 - 1)
        _require_range("engine", engine, 0, chip.engines - 1)
        _require_range("window", window, 1, min(MAX_WINDOW, chip.engine_credits))
        wqes = SubgraphBuilder()
        self._subgraphs.append(((rank, packet, engine, window), wqes))
        return wqes

    def packet(
        self,
        rank: int,
        packet: int,
        *,
        stream: int = 0,
        after: Sequence[int] = (),
        task: int = NONE,
        operation: int = NONE,
    ) -> None:
        """Puts a packet in a stream, behind the packets `after` of the rank's other streams.

        `task` is the index of a task that it holds, and `operation` of the one that it is part of.
        """
        _require_range("rank", rank, 0, self._ranks - 1)
        _require_range("stream", stream, 0, self._system.chip.streams - 1)
        _require_range("task", task, NONE, len(self._tasks) - 1)
        _require_range("operation", operation, NONE, len(self._operations) - 1)
        for number in (packet, *after):
            _require_range("packet", number, 0, 2**32 - 1)
        self._packets[rank, packet] = stream, task, operation
        self._dependencies.update((rank, packet, earlier) for earlier in after)

    def tensor(
        self,
        buffer: Buffer,
        dtype: DType | str,
        *,
        ranks: Sequence[int] | None = None,
        **fields: Any,
    ) -> int:
        """Makes `buffer` a `Tensor`, on all ranks by default. Gives its index."""
        dtype, ranks = parse_dtype(dtype), tuple(range(self._ranks) if ranks is None else ranks)
        lengths = (buffer.bytes // ELEMENT_BYTES[dtype],) * len(ranks)
        fields = {"name": buffer.name, "address": buffer.address, "lengths": lengths, **fields}
        self._tensors.append(Tensor(dtype=dtype, ranks=ranks, **fields))
        return len(self._tensors) - 1

    def task(self, name: str, function: TaskFunction | None = None, **fields: Any) -> int:
        """A `Task` for packets to hold. Gives its index."""
        if function is not None and self._functions.setdefault(name, function) is not function:
            raise HcclError(f"two tasks with different functions are both named {name!r}")
        self._tasks.append(Task(name=name, function=name if function else None, **fields))
        return len(self._tasks) - 1

    def operation(
        self,
        collective: Collective,
        inputs: int | Sequence[int],
        outputs: int | Sequence[int],
        *,
        algorithm: str = "hand-written",
        trigger: int | None = None,
        signal: int | None = None,
        counts: int | None = None,
        received: int | None = None,
    ) -> None:
        """Claims that the program performs `collective`. Give one address, or one a member."""

        def by_member(addresses: int | Sequence[int]) -> tuple[int, ...]:
            if isinstance(addresses, int):
                return (addresses,) * collective.members
            if len(addresses) != collective.members:
                raise HcclError(f"{collective.members} members have {len(addresses)} addresses")
            return tuple(addresses)

        self._operations.append(
            Operation(
                collective=collective,
                algorithm=algorithm,
                inputs=by_member(inputs),
                outputs=by_member(outputs),
                trigger=trigger,
                signal=signal,
                counts=counts,
                received=received,
            )
        )

    def build(self) -> Program:
        rows: list[tuple[int, ...]] = []
        table: list[tuple[int, ...]] = []
        for place, wqes in sorted(self._subgraphs, key=lambda subgraph: subgraph[0][:2]):
            if len(wqes):
                table.append((*place, len(wqes), len(rows)))
                rows += wqes.rows()
        subgraphs = np.array(table, SUBGRAPH_DTYPE)
        packets, dependencies = self._stream_tables(table)
        return Program(
            system=self._system,
            ranks=self._ranks,
            operations=tuple(self._operations),
            wqes=np.array(rows, WQE_DTYPE),
            subgraphs=subgraphs,
            connections=np.array(sorted(self._connections), CONNECTION_DTYPE),
            buffers=tuple(self._allocator.buffers),
            regions=tuple(self._allocator.regions),
            code_address=self._allocator.code(code_bytes(subgraphs, packets, dependencies)),
            launch_counter=self._launch_counter,
            packets=packets,
            dependencies=dependencies,
            tasks=tuple(self._tasks),
            tensors=tuple(self._tensors),
            functions=dict(self._functions),
        )

    def _stream_tables(
        self, subgraphs: list[tuple[int, ...]]
    ) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """If any packet was described, the others are in stream 0."""
        packets = dict(self._packets)
        for rank, packet, *_ in subgraphs if packets else ():
            packets.setdefault((rank, packet), (0, NONE, NONE))
        for rank, packet, after in self._dependencies:
            if (rank, after) not in packets:
                raise HcclError(f"packet {packet} follows packet {after}, which rank {rank} lacks")
        return (
            np.array([(*key, *row) for key, row in sorted(packets.items())], PACKET_DTYPE),
            np.array(sorted(self._dependencies), DEPENDENCY_DTYPE),
        )


def _require_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise HcclError(f"{name} must be from {low} to {high}, not {value}")
