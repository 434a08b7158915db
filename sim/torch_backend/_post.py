"""Messages between the ranks, through torch's store. No wait outlasts the rank that it is for."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import psutil
from torch._C._distributed_c10d import PrefixStore, Store

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError

_PIECE_BYTES = 4 << 20  # a TCPStore refuses values over 8 MiB
_WATCH_S = 0.25
_LEFT = "has left the job"


class RankLost(SimulationError):
    """A call can never finish, so the members of its group are out of step for good."""


class Deadlock(RankLost):
    """Ranks wait for each other, in any of their groups."""


@dataclass(frozen=True, kw_only=True)
class Meeting:
    """The `number`th call on a channel, counted from 1.

    A group has one channel for its collectives, and one for each sender, receiver and tag.
    """

    group: str
    channel: str
    ranks: tuple[int, ...]
    leader: int
    """The rank that simulates it."""
    what: str
    number: int = 0
    """It is 0 for a receive from any rank, until that has found its send."""

    @property
    def is_collective(self) -> bool:
        return self.channel == self.group


class Post:
    """Joins the job, and waits for all ranks to do so with the same `settings`."""

    def __init__(self, store: Store, rank: int, ranks: int, settings: Mapping[str, str]) -> None:
        # torchrun's store outlives destroy_process_group, so each life gets keys of its own.
        # A clone has its own connection, which no wait of the script's can hold up.
        clone: Store = store.clone()  # pyright: ignore[reportAttributeAccessIssue]
        self._store = store = PrefixStore(str(store.add(f"lives/{rank}", 1)), clone)
        self.rank, self._ranks = rank, range(ranks)
        mine = {"the machine": socket.gethostname(), **settings}
        store.set(f"joined/{rank}", json.dumps([os.getpid(), mine]))
        joined = [json.loads(store.get(f"joined/{other}")) for other in self._ranks]
        for other, (_, theirs) in enumerate(joined):
            if differing := [name for name in mine if mine[name] != theirs[name]]:
                raise HcclError(f"{differing[0]} must be the same for ranks {rank} and {other}")
        self._processes = [_find_process(pid) for pid, _ in joined]

    def send(self, meeting: Meeting, to: int, header: Any, data: bytes) -> None:
        self._put(_key(meeting, self.rank, to), header, data)

    def receive(
        self, meeting: Meeting, sender: int, watch: Callable[[list[int]], None]
    ) -> tuple[Any, bytes]:
        """Calls `watch` a few times a second, with the members that have not arrived."""
        key = _key(meeting, sender, self.rank)
        for _ in poll(lambda: self._store.check([key])):
            late = self.late(meeting)
            for rank in (*late, sender):
                # It may have done its part, and then gone, since we last looked.
                if (fate := self.fate(rank, meeting.group)) and (
                    rank in self.late(meeting) or (rank == sender and not self._store.check([key]))
                ):
                    raise RankLost(f"{meeting.what} cannot finish: rank {rank} {fate}")
            watch(late)
        return self._take(key)

    def arrive(self, meeting: Meeting) -> None:
        self._store.add(f"arrivals/{meeting.channel}/{self.rank}", 1)

    def late(self, meeting: Meeting) -> list[int]:
        """The members that have not made this call yet."""
        return [
            rank
            for rank in meeting.ranks
            if self._store.add(f"arrivals/{meeting.channel}/{rank}", 0) < meeting.number
        ]

    def give_up(self, reason: str, group: str = "") -> None:
        """Ends the waits of the other ranks for this one, in one group or in all."""
        self._store.set(f"fate/{group}/{self.rank}", f"gave up, as {reason}")

    def fate(self, rank: int, group: str = "") -> str | None:
        """Why `rank` will make no more calls in the group, if that is so."""
        lives = self._lives(rank)
        for key in (f"fate/{group}/{rank}", f"fate//{rank}"):
            if self._store.check([key]):
                return self._store.get(key).decode()
        return None if lives else "has died"

    def leave(self, last_words: Any) -> None:
        self._store.compare_set(f"fate//{self.rank}", "", _LEFT)
        self._put(f"last words/{self.rank}", None, json.dumps(last_words).encode())

    def last_words(self, rank: int, timeout: timedelta) -> Any:
        """Waits for `rank` to leave. None if it dies, gives up or stays."""
        key = f"last words/{rank}"
        for waited in poll(lambda: self._store.check([key])):
            if self.fate(rank) not in (None, _LEFT) or not self._lives(rank):
                break
            if waited > timeout.total_seconds():
                break
        return json.loads(self._take(key)[1]) if self._store.check([key]) else None

    def block_on(self, meeting: Meeting) -> None:
        """Says that this rank makes no call until `meeting` ends, and looks for a deadlock.

        That is a circle of ranks, each blocked on a call that the next has not made. All meetings
        are read before any arrivals, so a rank that has moved on is in no circle.
        """
        self._store.set(f"blocked/{self.rank}", json.dumps(asdict(meeting)))
        keys = {rank: f"blocked/{rank}" for rank in self._ranks}
        meetings = {
            rank: Meeting(**fields)
            for rank, key in keys.items()
            if self._store.check([key]) and (fields := json.loads(self._store.get(key)))
        }
        paths, seen = [[self.rank]], set[int]()
        for path in paths:
            for rank in self.late(meetings[path[-1]]):
                if rank == self.rank:
                    calls = (f"rank {r} is in {meetings[r].what}" for r in path)
                    raise Deadlock(f"the ranks wait for each other: {', and '.join(calls)}")
                if rank in meetings and rank not in seen:
                    seen.add(rank)
                    paths.append([*path, rank])

    def unblock(self) -> None:
        self._store.set(f"blocked/{self.rank}", "null")

    def _put(self, key: str, header: Any, data: bytes) -> None:
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", data[start : start + _PIECE_BYTES])  # pyright: ignore[reportArgumentType]
        self._store.set(key, json.dumps([header, len(starts)]))

    def _take(self, key: str) -> tuple[Any, bytes]:
        header, pieces = json.loads(self._pop(key))
        return header, b"".join(self._pop(f"{key}/{piece}") for piece in range(pieces))

    def _pop(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _lives(self, rank: int) -> bool:
        process = self._processes[rank]
        try:
            return bool(
                process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return False


def poll(is_ready: Callable[[], object]) -> Iterator[float]:
    """Until `is_ready`, yields the seconds waited, a few times a second."""
    began, watched = time.monotonic(), 0.0
    while not is_ready():
        waited = time.monotonic() - began
        if waited > watched + _WATCH_S:
            watched = waited
            yield waited
        time.sleep(min(0.0005 + waited / 8, 0.05))


def _key(meeting: Meeting, sender: int, receiver: int) -> str:
    return f"mail/{meeting.channel}/{meeting.number}/{sender}/{receiver}"


def _find_process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None
