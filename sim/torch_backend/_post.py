"""Messages between the ranks, through torch's store. No wait outlasts the rank that it is for."""

import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any

import psutil
from torch._C._distributed_c10d import PrefixStore, Store

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError

_PIECE_BYTES = 4 << 20  # a TCPStore refuses values over 8 MiB
_WATCH_S = 0.25


class RankLost(SimulationError):
    """A collective can never finish, so the ranks are out of step for good."""


@dataclass(frozen=True)
class Meeting:
    """The `number`th collective of a group, counted from 1."""

    group: str
    number: int
    ranks: tuple[int, ...]
    what: str


class Post:
    """Joins the job, and waits for all ranks to do so with the same `settings`."""

    def __init__(self, store: Store, rank: int, ranks: int, settings: Mapping[str, str]) -> None:
        # torchrun's store outlives destroy_process_group, so each life gets keys of its own.
        self._store = store = PrefixStore(str(store.add(f"lives/{rank}", 1)), store)
        self._rank, self._ranks = rank, range(ranks)
        mine = {"the machine": socket.gethostname(), **settings}
        store.set(f"joined/{rank}", json.dumps([os.getpid(), mine]))
        joined = [json.loads(store.get(f"joined/{other}")) for other in self._ranks]
        for other, (_, theirs) in enumerate(joined):
            if differing := [name for name in mine if mine[name] != theirs[name]]:
                raise HcclError(f"{differing[0]} must be the same for ranks {rank} and {other}")
        self._processes = [_find_process(pid) for pid, _ in joined]

    def send(self, meeting: Meeting, to: int, header: Any, data: bytes) -> None:
        key, starts = _key(meeting, self._rank, to), range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", data[start : start + _PIECE_BYTES])  # pyright: ignore[reportArgumentType]
        self._store.set(key, json.dumps([header, len(starts)]))

    def arrive(self, meeting: Meeting) -> None:
        self._store.add(f"arrivals/{meeting.group}/{self._rank}", 1)

    def receive(self, meeting: Meeting, sender: int, timeout: timedelta) -> tuple[Any, bytes]:
        """`timeout` is for the members to arrive. The simulation has a watchdog of its own."""
        key = _key(meeting, sender, self._rank)
        for waited in self._poll(key):
            self._store.set(f"waiting/{self._rank}", json.dumps(astuple(meeting)))
            late = self._late(meeting)
            for rank in (*late, sender):
                # It may have done its part, and then gone, since we last looked.
                if (fate := self._fate(rank)) and (
                    rank in self._late(meeting) or (rank == sender and not self._store.check([key]))
                ):
                    raise RankLost(f"{meeting.what} cannot finish: rank {rank} {fate}")
            if late:
                self._refuse_deadlock()
                if waited > timeout.total_seconds():
                    raise RankLost(
                        f"{meeting.what} timed out after {timeout.total_seconds():g} s: "
                        f"rank {late[0]} has not called it"
                    )
        header, pieces = json.loads(self._take(key))
        return header, b"".join(self._take(f"{key}/{piece}") for piece in range(pieces))

    def give_up(self, reason: str) -> None:
        """Ends the waits of the other ranks for this one."""
        self._store.set(f"fate/{self._rank}", f"gave up, as {reason}")

    def leave(self, last_words: Any) -> None:
        self._store.compare_set(f"fate/{self._rank}", "", "has left the job")
        self._store.set(f"last words/{self._rank}", json.dumps(last_words))

    def last_words(self, rank: int, timeout: timedelta) -> Any:
        """Waits for `rank` to leave. None if it dies, gives up or stays."""
        key = f"last words/{rank}"
        for waited in self._poll(key):
            if self._fate(rank) not in (None, "has left the job") or not self._lives(rank):
                break
            if waited > timeout.total_seconds():
                break
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _poll(self, key: str) -> Iterator[float]:
        """Until `key` is set, yields the seconds waited, a few times a second."""
        began, watched = time.monotonic(), 0.0
        while not self._store.check([key]):
            waited = time.monotonic() - began
            if waited > watched + _WATCH_S:
                watched = waited
                yield waited
            time.sleep(min(0.0005 + waited / 8, 0.05))

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _late(self, meeting: Meeting) -> list[int]:
        return [
            rank
            for rank in meeting.ranks
            if self._store.add(f"arrivals/{meeting.group}/{rank}", 0) < meeting.number
        ]

    def _lives(self, rank: int) -> bool:
        process = self._processes[rank]
        try:
            return bool(
                process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return False

    def _fate(self, rank: int) -> str | None:
        lives = self._lives(rank)
        if self._store.check([f"fate/{rank}"]):
            return self._store.get(f"fate/{rank}").decode()
        return None if lives else "has died"

    def _refuse_deadlock(self) -> None:
        """Looks for a circle of ranks, each in a collective that the next has not reached.

        All meetings are read before any arrivals, so a rank that has moved on is in no circle.
        """
        meetings = {
            rank: Meeting(*json.loads(self._store.get(f"waiting/{rank}")))
            for rank in self._ranks
            if self._store.check([f"waiting/{rank}"])
        }
        paths, seen = [[self._rank]], set[int]()
        for path in paths:
            for rank in self._late(meetings[path[-1]]):
                if rank == self._rank:
                    calls = (f"rank {r} is in {meetings[r].what}" for r in path)
                    raise RankLost(f"the ranks wait for each other: {', and '.join(calls)}")
                if rank in meetings and rank not in seen:
                    seen.add(rank)
                    paths.append([*path, rank])


def _key(meeting: Meeting, sender: int, receiver: int) -> str:
    return f"mail/{meeting.group}/{meeting.number}/{sender}/{receiver}"


def _find_process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None
