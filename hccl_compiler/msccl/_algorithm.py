"""An MSCCL algorithm: for each GPU, thread blocks that run their steps in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.msccl._xml import Element
from hccl_compiler.system import MAX_RANKS

_MAX_CHUNKS = 1 << 24
_MAX_CHANNEL = 1024
_NOBODY = -1

KINDS: dict[str, Kind | None] = {
    "allreduce": Kind.ALL_REDUCE,
    "allgather": Kind.ALL_GATHER,
    "reducescatter": Kind.REDUCE_SCATTER,
    "reduce_scatter": Kind.REDUCE_SCATTER,
    "alltoall": Kind.ALL_TO_ALL,
    "broadcast": Kind.BROADCAST,
    "reduce": Kind.REDUCE,
    "gather": Kind.GATHER,
    "scatter": Kind.SCATTER,
    "custom": None,
    "send": None,
    "recv": None,
    "alltoallv": None,
}
"""By the attribute `coll`. None is for a word that does not define the result."""


@dataclass(frozen=True)
class Effect:
    """A step takes a value, may reduce its source into that, and may store and send the result."""

    receives: bool = False
    reads: bool = False
    accumulates: bool = False
    """Whether the first operand is what the destination holds."""
    stores: bool = False
    sends: bool = False

    @property
    def directions(self) -> tuple[str, ...]:
        """The attributes of the <tb> that name the step's peers."""
        return ("send",) * self.sends + ("recv",) * self.receives


_EFFECTS = {
    "s": Effect(reads=True, sends=True),
    "r": Effect(receives=True, stores=True),
    "rcs": Effect(receives=True, stores=True, sends=True),
    "rrc": Effect(receives=True, reads=True, stores=True),
    "rrs": Effect(receives=True, reads=True, sends=True),
    "rrcs": Effect(receives=True, reads=True, stores=True, sends=True),
    "cpy": Effect(reads=True, stores=True),
    "re": Effect(reads=True, accumulates=True, stores=True),
    "nop": Effect(),
}


@dataclass(frozen=True)
class Place:
    buffer: str
    chunk: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    where: str
    effect: Effect
    source: Place | None
    destination: Place | None
    chunks: int
    dependency: tuple[int, int] | None
    """A block of the same GPU, and a step of that."""

    def stores_in(self, buffer: str) -> bool:
        """Whether the step changes that buffer, which a copy of chunks onto themselves does not."""
        if self.effect == _EFFECTS["cpy"] and self.source == self.destination:
            return False
        return self.destination is not None and self.destination.buffer == buffer


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    send_peer: int
    receive_peer: int
    channel: int
    steps: list[Step]


@dataclass(frozen=True, kw_only=True)
class Gpu:
    scratch_chunks: int
    blocks: list[Block]

    @property
    def steps(self) -> Iterator[Step]:
        return (step for block in self.blocks for step in block.steps)

    def step(self, block: int, index: int) -> Step:
        return self.blocks[block].steps[index]


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    name: str
    line: int
    coll: str
    chunks: int
    """The attribute `nchunksperloop`."""
    in_place: bool
    out_of_place: bool
    gpus: list[Gpu]
    receiver: dict[Step, Step]
    """For each step that sends, the peer's step that receives."""


def read_algorithm(root: Element) -> Algorithm:
    coll = root.choice("coll", KINDS) if "coll" in root.attributes else "custom"
    ranks = root.integer("ngpus", 1, MAX_RANKS, default=max(len(root.children), 1))
    if len(root.children) != ranks:
        raise root.error(f"has ngpus={ranks}, but {len(root.children)} <gpu> elements")
    in_place = root.integer("inplace", 0, 1, default=0)
    out_of_place = root.integer("outofplace", 0, 1, default=1 - in_place)
    if not in_place and not out_of_place:
        raise root.error("runs neither in place nor out of place")
    elements = root.numbered_children("id")
    gpus = [_gpu(element, rank, ranks) for rank, element in enumerate(elements)]
    return Algorithm(
        name=root.attributes.get("name") or "msccl",
        line=root.line,
        coll=coll,
        chunks=root.integer("nchunksperloop", 1, _MAX_CHUNKS),
        in_place=bool(in_place),
        out_of_place=bool(out_of_place),
        gpus=gpus,
        receiver=_match(gpus),
    )


def _gpu(element: Element, rank: int, ranks: int) -> Gpu:
    elements = element.numbered_children("id")
    lengths = [len(block.children) for block in elements]
    blocks: list[Block] = []
    used: dict[tuple[str, int, int], Element] = {}
    for number, block in enumerate(elements):
        peers = {way: block.integer(way, _NOBODY, ranks - 1) for way in ("send", "recv")}
        channel = block.integer("chan", 0, _MAX_CHANNEL)
        for way, peer in peers.items():
            if peer == rank:
                raise block.error(f"has {way}={peer}, which is its own GPU")
        steps = [
            _step(step, f"gpu {rank}, tb {number}, step {index}", peers, lengths)
            for index, step in enumerate(block.numbered_children("s"))
        ]
        # Messages have no tags, so each direction of a channel can serve only one block.
        for way in sorted({way for step in steps for way in step.effect.directions}):
            if (other := used.setdefault((way, peers[way], channel), block)) is not block:
                raise block.error(f"has the same {way} and chan as the <tb> of line {other.line}")
        blocks.append(
            Block(send_peer=peers["send"], receive_peer=peers["recv"], channel=channel, steps=steps)
        )
    return Gpu(scratch_chunks=element.integer("s_chunks", 0, _MAX_CHUNKS), blocks=blocks)


def _step(element: Element, name: str, peers: dict[str, int], lengths: list[int]) -> Step:
    effect = _EFFECTS[element.choice("type", _EFFECTS)]
    for way in effect.directions:
        if peers[way] == _NOBODY:
            raise element.error(f"needs a peer, but its <tb> has {way}=-1")

    def place(side: str) -> Place:
        buffer = element.choice(f"{side}buf", ("i", "o", "s"))
        return Place(buffer, element.integer(f"{side}off", 0, _MAX_CHUNKS))

    block = element.integer("depid", _NOBODY, len(lengths) - 1)
    return Step(
        where=f"line {element.line} ({name})",
        effect=effect,
        source=place("src") if effect.reads else None,
        destination=place("dst") if effect.stores else None,
        chunks=0 if effect == Effect() else element.integer("cnt", 0, _MAX_CHUNKS),
        dependency=None
        if block == _NOBODY
        else (block, element.integer("deps", 0, lengths[block] - 1)),
    )


def _match(gpus: list[Gpu]) -> dict[Step, Step]:
    """Messages match in order, for each sender, receiver and channel."""
    sends: dict[tuple[int, int, int], list[Step]] = {}
    receives: dict[tuple[int, int, int], list[Step]] = {}
    for rank, gpu in enumerate(gpus):
        for block in gpu.blocks:
            for step in block.steps:
                if step.effect.sends:
                    sends.setdefault((rank, block.send_peer, block.channel), []).append(step)
                if step.effect.receives:
                    path = block.receive_peer, rank, block.channel
                    receives.setdefault(path, []).append(step)
    receiver: dict[Step, Step] = {}
    for path in sorted(sends.keys() | receives.keys()):
        for send, receive in zip_longest(sends.get(path, ()), receives.get(path, ())):
            if send is None:
                raise HcclError(f"{receive.where}: deadlock: gpu {path[0]} never sends this")
            if receive is None:
                raise HcclError(f"{send.where}: gpu {path[1]} never receives this")
            if send.chunks != receive.chunks:
                raise HcclError(
                    f"{send.where} sends {send.chunks} chunks, "
                    f"but {receive.where} receives {receive.chunks}"
                )
            receiver[send] = receive
    return receiver
