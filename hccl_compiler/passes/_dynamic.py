"""Lowers a dynamic AllToAllv to one work packet. docs/compiler.md describes its protocol.

With room for 1,000 elements a pair, a slot is all head. Rank 0 of three sends each peer a count, a
sized WRITE and a flag. It then gathers the counts, and copies its own slot and the two heads:

>>> from hccl_compiler import compile_program
>>> dynamic = Collective(kind="all_to_all_v", group=range(3), capacity=1000)
>>> program = compile_program(dynamic, system)
>>> its_wqes = program.wqes[: program.subgraphs["count"][0]]
>>> print(*(Opcode(x["opcode"]).name + "*" * bool(x["mode"] & Mode.SIZED) for x in its_wqes))
SET WRITE WRITE WRITE* WRITE WRITE* WRITE REDUCE WAIT REDUCE REDUCE* WAIT REDUCE* REDUCE*
"""

from dataclasses import dataclass

import numpy as np

from hccl_compiler._binding import COUNT_BYTES
from hccl_compiler.collective import Collective
from hccl_compiler.columns import Ints, Mask
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._dynamic_parts import Part, Way, cut_slots
from hccl_compiler.passes._dynamic_subgraphs import Fields, Subgraphs
from hccl_compiler.passes._hardware import Costs
from hccl_compiler.passes.assembly import Assembly
from hccl_compiler.passes.lowering import LANDING_ALIGNMENT
from hccl_compiler.program import MAX_WQES
from hccl_compiler.system import System
from rtl.spec.wqe import (
    GRANULE_BYTES,
    LAUNCH_FLAG_BYTES,
    SLICES,
    DType,
    Flow,
    Mode,
    Opcode,
    ReduceOp,
)

_SMALLEST_COPY_BYTES = 1 << 15
_SHARE_OF_MEMORY = 8  # landing space takes one part in so many of what is free
_COPY: Fields = {"opcode": Opcode.REDUCE, "op": ReduceOp.COPY, "dtype": DType.UINT8}


def lower_dynamic(
    assembly: Assembly,
    system: System,
    collective: Collective,
    *,
    input: int,
    output: int,
    counts: int,
    received: int,
    prefix: str,
) -> None:
    """Adds the collective's packet, given the addresses of its tensors."""
    try:
        _Exchange(
            assembly, system, collective, _Tensors(input, output, counts, received), prefix
        ).run()
    except HcclError as error:
        what = f"a dynamic all_to_all_v on {collective.members} ranks"
        raise HcclError(f"cannot compile {what}: {error}") from None
    assembly.end_packet()


@dataclass(frozen=True)
class _Tensors:
    input: int
    output: int
    counts: int
    received: int


@dataclass(frozen=True)
class _Messages:
    """A WRITE in each row. Those of one sender are in the order in which it sends them."""

    sender: Ints
    receiver: Ints
    slice: Ints
    nic: Ints


class _Flags:
    """At each member, launch flags for some of its peers, in the order of those peers."""

    def __init__(self, address: int, pairs: Mask, each: int) -> None:
        self.place: Ints = np.pad(np.cumsum(pairs, axis=1, dtype=np.int32), ((0, 0), (1, 0)))
        """By member and peer, how many of these peers come before that one."""
        self._address, self._each = address, each
        self.end = address + int(self.place.max()) * each * LAUNCH_FLAG_BYTES

    def first(self, member: Ints | int, peer: Ints | int) -> Ints:
        return self._address + self.place[member, peer] * np.int64(self._each * LAUNCH_FLAG_BYTES)

    def of(self, messages: _Messages) -> Ints:
        return self.first(messages.receiver, messages.sender) + messages.slice * LAUNCH_FLAG_BYTES


class _Exchange:
    """The members are cut into blocks, and each rank has a team of engines for each block.

    An engine of a team sends to the peers of its block, over some of the NICs. So no two subgraphs
    send on one QP, and the flags that an engine waits for lie in a row.
    """

    def __init__(
        self,
        assembly: Assembly,
        system: System,
        collective: Collective,
        tensors: _Tensors,
        prefix: str,
    ) -> None:
        self._assembly, self._system, self._tensors = assembly, system, tensors
        self._prefix, self._dtype = prefix, collective.dtype
        self._slot = (collective.capacity or 0) * collective.element_bytes
        self._group: Ints = np.array(collective.group, np.int64)
        self._size = size = collective.members
        self._all: Ints = np.arange(size)
        self._engines = system.chip.engines
        blocks = min(size, self._engines)
        self._team = self._engines // blocks
        self._edges: Ints = np.arange(blocks + 1) * size // blocks
        self._block: Ints = np.repeat(np.arange(blocks), np.diff(self._edges))
        self._collector = self._engine(self._all, 0)
        """The engine that gathers each member's counts. Its block has one peer less than others."""
        self._subgraphs = Subgraphs(size)

        room = max(assembly.allocator.spare(tier) for tier in ("sram", "hbm")) // _SHARE_OF_MEMORY
        self._parts = cut_slots(system, self._group, self._slot, room=room // 2)
        self._refuse_too_large()
        self._messages = {part: self._messages_of(part, part.slices) for part in self._parts}
        self._nics, self._qps = self._connect()
        self._allocate_flags()

    def run(self) -> None:
        early = [part for part in self._parts if part.way is not Way.BODY]
        late = [part for part in self._parts if part.way is Way.BODY]
        landed_counts = self._landing("new_counts", self._size * COUNT_BYTES)
        landings = {
            part: self._landing(f"landing{number}", part.peers * _stride(part))
            for number, part in enumerate(early)
        }
        self._send_counts(landed_counts)
        for part in early:
            self._send(part, landings[part])
        self._collect_counts(landed_counts)
        self._await_grants(late)
        for part in late:
            self._send(part, None)
        self._copy_own_slot()
        self._await_collector()
        for part in early:
            if part.way is Way.HEAD:
                self._copy_to_output(part, landings[part])
        for part in self._parts:
            if part.way is not Way.HEAD:
                self._raise_flags_of_empty(part)
        for part in early:
            if part.way is Way.DETOUR:
                self._copy_to_output(part, landings[part])
        member, block = self._all_blocks()
        for part in self._parts:
            if not part.copies:  # its flags have not been awaited
                self._await_block(self._flags[part], member, block * self._team, block)
        self._subgraphs.hand_to(self._assembly, self._group)

    # ---- Resources ----

    def _all_blocks(self) -> tuple[Ints, Ints]:
        """Each member with each block."""
        blocks = len(self._edges) - 1
        return np.divmod(np.arange(self._size * blocks), blocks)

    def _engine(self, peer: Ints, nic: Ints | int) -> Ints:
        return self._block[peer] * self._team + nic % self._team

    def _refuse_too_large(self) -> None:
        """Before any table of WQEs is built. Those that pass are checked exactly later."""
        wqes, system = self._size * (self._size - 1), self._system
        for part in self._parts:
            wqes += int(part.pairs.sum()) * (2 * part.slices + part.copies)
            if (qps := -(-part.peers * part.slices // len(part.nics))) > system.chip.nic.qps:
                raise HcclError(
                    f"a rank needs at least {qps:,} QPs on one NIC, and a NIC of {system.name} "
                    f"has {system.chip.nic.qps:,}"
                )
        if wqes > MAX_WQES:
            raise HcclError(f"it needs at least {wqes:,} WQEs, and the limit is {MAX_WQES:,}")

    def _messages_of(self, part: Part, slices: int) -> _Messages:
        """The last slice comes first, as it is the first to fill.

        The NICs turn with the distance to the peer, so that both ends use all of them alike.
        """
        by_distance = part.pairs[self._all, (self._all + self._all[:, None]) % self._size]
        distance, sender = (np.tile(column, slices) for column in np.nonzero(by_distance))
        nth = np.repeat(np.arange(slices), len(sender) // slices)
        turned = distance + part.turn + nth * len(part.nics) // slices
        nic = part.nics[0] + turned % len(part.nics)
        return _Messages(sender, (sender + distance) % self._size, slices - 1 - nth, nic)

    def _connect(self) -> tuple[Ints, Ints]:
        """The NIC and the QP of each sender, receiver and planned NIC."""
        is_used = np.zeros((self._size, self._size, self._system.network.nics), bool)
        for each in self._messages.values():
            is_used[each.sender, each.receiver, each.nic] = True
        sender, receiver, nic = np.nonzero(is_used)
        nics, qps = np.zeros(is_used.shape, np.int8), np.zeros(is_used.shape, np.int16)
        nics[is_used], qps[is_used] = self._assembly.connections.links(
            0, self._group[sender], self._group[receiver], nic
        )
        return nics, qps

    def _allocate_flags(self) -> None:
        others = ~np.eye(self._size, dtype=bool)
        flags = self._size + sum(part.peers * part.slices for part in self._parts)
        size, assembly = flags * LAUNCH_FLAG_BYTES, self._assembly
        buffer = assembly.shared_buffer(f"{self._prefix}flags", size, assembly.flag_tier(size), b"")
        self._collected = buffer.address
        """The flag that says that all counts are in `received`."""
        last = self._count_flags = _Flags(buffer.address + LAUNCH_FLAG_BYTES, others, 1)
        self._flags: dict[Part, _Flags] = {}
        for part in self._parts:
            last = self._flags[part] = _Flags(last.end, part.pairs, part.slices)

    def _landing(self, name: str, size: int) -> range:
        """The half of a new buffer that odd launches use."""
        half, assembly = -(-size // LANDING_ALIGNMENT) * LANDING_ALIGNMENT, self._assembly
        tier = assembly.flag_tier(2 * half * _SHARE_OF_MEMORY)
        start = assembly.shared_buffer(self._prefix + name, 2 * half, tier).address
        return range(start, start + half)

    # ---- Fields ----

    def _write(self, messages: _Messages, target: Ints) -> Fields:
        pair = messages.sender, messages.receiver, messages.nic
        link: Fields = {"opcode": Opcode.WRITE, "nic": self._nics[pair], "qp": self._qps[pair]}
        return link | {"target": target, "rkey": self._assembly.rkey(target)}

    def _signal(self, flag: Ints) -> Fields:
        return {"operand": flag, "value": self._assembly.rkey(flag)}

    def _sized(self, count: Ints, start: int, length: int, nth: Ints, slices: int) -> Fields:
        return {
            "dtype": self._dtype,
            "count_address": count,
            "skipped_granules": start // GRANULE_BYTES,
            "length": length,
            "first_slice": nth * SLICES // slices,
            "omitted_slices": SLICES - (nth + 1) * SLICES // slices,
        }

    def _landed(self, part: Part, landing: range, sender: Ints, receiver: Ints) -> Ints:
        return landing.start + self._flags[part].place[receiver, sender] * np.int64(_stride(part))

    # ---- Sending ----

    def _send_counts(self, landing: range) -> None:
        for part in self._parts:
            if part.start == 0:
                each = self._messages_of(part, 1)
                fields = self._write(each, landing.start + each.sender * COUNT_BYTES)
                fields |= self._signal(self._count_flags.of(each))
                fields["source"] = self._tensors.counts + each.receiver * COUNT_BYTES
                fields |= {"mode": Mode.SIGNAL | Mode.ALTERNATE_TARGET, "alternate": len(landing)}
                fields["length"] = COUNT_BYTES
                self._subgraphs.append(each.sender, self._engine(each.receiver, each.nic), fields)

    def _send(self, part: Part, landing: range | None) -> None:
        """The last part is capped. A count over capacity fills it, so its flags stay down."""
        each, tensors = self._messages[part], self._tensors
        mode = Mode.SIZED | (Mode.CAPPED if part.start + part.length == self._slot else 0)
        if landing is None:
            fields = self._write(each, tensors.output + each.sender * self._slot + part.start)
        else:
            fields = self._write(each, self._landed(part, landing, each.sender, each.receiver))
            fields["alternate"] = len(landing)
            mode |= Mode.ALTERNATE_TARGET
        fields["source"] = tensors.input + each.receiver * self._slot + part.start
        count = tensors.counts + each.receiver * COUNT_BYTES
        fields |= self._sized(count, part.start, part.length, each.slice, part.slices)
        flag = self._flags[part].of(each)
        if part.way is Way.HEAD:
            # A flag that always goes spares the receiver a sized SET, when it has the least time.
            signal = self._write(each, flag) | self._signal(flag) | {"mode": Mode.SIGNAL}
            kinds = [fields | {"mode": mode}, signal]
        else:
            kinds = [fields | self._signal(flag) | {"mode": mode | Mode.SIGNAL}]
        self._subgraphs.append(each.sender, self._engine(each.receiver, each.nic), *kinds)

    def _await_grants(self, late: list[Part]) -> None:
        """A peer's count says that it has started, so that its output may be written."""
        sends = np.zeros((self._size, self._engines), bool)
        for each in (self._messages[part] for part in late):
            sends[each.sender, self._engine(each.receiver, each.nic)] = True
        sends[self._all, self._collector] = False
        member, engine = np.nonzero(sends)
        self._await_block(self._count_flags, member, engine, engine // self._team)

    def _copy_own_slot(self) -> None:
        """On no more NMCs than leave the NICs their share of memory."""
        nmcs = self._engines if self._size == 1 else Costs(self._system).uncontended_nmcs
        pieces = max(1, min(nmcs, self._engines, self._slot // _SMALLEST_COPY_BYTES))
        member, piece = np.divmod(np.arange(self._size * pieces), pieces)
        tensors, offset = self._tensors, member * self._slot
        fields = _COPY | {"source": tensors.input + offset, "target": tensors.output + offset}
        fields |= self._sized(tensors.counts + member * COUNT_BYTES, 0, self._slot, piece, pieces)
        fields["mode"] = Mode.SIZED | Mode.CAPPED
        engine = (self._collector[member] - piece) % self._engines
        self._subgraphs.append(member, engine, fields)

    # ---- Receiving ----

    def _collect_counts(self, landing: range) -> None:
        """A sized WQE cannot read a count that alternates, so all are copied to `received`."""
        member, engine, append = self._all, self._collector, self._subgraphs.append
        copy = _COPY | {"flow": Flow.FENCE, "alternate": len(landing)}
        own = member * COUNT_BYTES
        fields: Fields = {"source": self._tensors.counts + own, "target": landing.start + own}
        append(
            member, engine, copy | fields | {"length": COUNT_BYTES, "mode": Mode.ALTERNATE_TARGET}
        )
        flags = self._count_flags
        self._subgraphs.wait(member, engine, flags.first(member, 0), flags.first(member, -1))
        fields = {"source": landing.start, "target": self._tensors.received}
        fields |= {"length": self._size * COUNT_BYTES, "mode": Mode.ALTERNATE_SOURCE}
        append(member, engine, copy | fields)
        if self._engines > 1:
            append(
                member,
                engine,
                {"opcode": Opcode.SET, "mode": Mode.SIGNAL, "target": self._collected},
            )

    def _await_collector(self) -> None:
        reads = np.zeros((self._size, self._engines), bool)
        for part, each in self._messages.items():
            if part.way is not Way.HEAD:
                reads[each.receiver, self._engine(each.sender, each.nic)] = True
            for piece in range(part.copies):
                reads[each.receiver, self._copier(part, self._block[each.sender], piece)] = True
        reads[self._all, self._collector] = False
        member, engine = np.nonzero(reads)
        flag = np.full(len(member), self._collected)
        self._subgraphs.wait(member, engine, flag, flag + LAUNCH_FLAG_BYTES)

    def _raise_flags_of_empty(self, part: Part) -> None:
        each = self._messages[part]
        count = self._tensors.received + each.sender * COUNT_BYTES
        fields = self._sized(count, part.start, part.length, each.slice, part.slices)
        fields |= {"opcode": Opcode.SET, "mode": Mode.SIGNAL | Mode.SIZED}
        fields["target"] = self._flags[part].of(each)
        self._subgraphs.append(each.receiver, self._engine(each.sender, each.nic), fields)

    def _copier(self, part: Part, block: Ints, piece: int) -> Ints:
        """Each piece of a slot has another NMC, as far as they go."""
        before = sum(each.copies for each in self._parts[: self._parts.index(part)])
        return (block * self._team + before + piece) % self._engines

    def _copy_to_output(self, part: Part, landing: range) -> None:
        member, peer = np.nonzero(part.pairs)
        waiter, block = self._all_blocks()
        count = self._tensors.received + peer * COUNT_BYTES
        fields = _COPY | {"mode": Mode.SIZED | Mode.ALTERNATE_SOURCE, "alternate": len(landing)}
        fields["source"] = self._landed(part, landing, peer, member)
        fields["target"] = self._tensors.output + peer * self._slot + part.start
        for piece in range(part.copies):
            self._await_block(self._flags[part], waiter, self._copier(part, block, piece), block)
            fields |= self._sized(count, part.start, part.length, np.array(piece), part.copies)
            self._subgraphs.append(member, self._copier(part, self._block[peer], piece), fields)

    def _await_block(self, flags: _Flags, member: Ints, engine: Ints, block: Ints) -> None:
        start, end = (flags.first(member, self._edges[block + step]) for step in (0, 1))
        self._subgraphs.wait(member, engine, start, end)


def _stride(part: Part) -> int:
    return -(-part.length // LANDING_ALIGNMENT) * LANDING_ALIGNMENT
