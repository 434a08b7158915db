"""Which boards the options of `mtia board` name, and how they are opened."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.errors import SimulationError
from sim.hardware import Board, BoardSession, LinkedBoard, MappedBoard, find_boards
from sim.hardware._chip import Bitstream

_PLACE = r"([^,@]+)(?:@(0[xX][0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,18}))?"


@dataclass(frozen=True, kw_only=True)
class BoardChoice:
    """Each field is the option of that name. By default it is all the boards that answer."""

    port: Sequence[str] = ()
    window: Sequence[str] = ()
    simulate: int | None = None
    rank: int | None = None
    generation: int | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.port, self.window, self.simulate))) > 1:
            raise HcclError("give only one of --port, --window and --simulate")
        for option, names in (("--port", self.port), ("--window", self.window)):
            if len(set(names)) < len(names):
                raise HcclError(f"{option} names one board twice")
        if self.rank is not None and self.generation is None:
            raise HcclError("--rank needs a --generation, which all hosts share and none has used")

    @property
    def count(self) -> int:
        if not (count := self.simulate or len(self._names)):
            reasons = self._search[1] or ["no USB device here has a board's serial bridge"]
            raise HcclError(f"found no board: {'; '.join(reasons)}")
        return count

    @property
    def warnings(self) -> list[str]:
        """A search must not leave a board out in silence."""
        reasons = self._search[1] if self._is_search else []
        return [f"A device that may be a board was left out: {reason}" for reason in reasons]

    @contextmanager
    def opened(self, count: int | None = None) -> Iterator[list[Board]]:
        """The first `count` boards, or all."""
        if (count := count or self.count) > self.count:
            raise HcclError(
                f"{count} ranks need as many boards, but there are only {self.count}; "
                "if other hosts have the rest, give this one's first as --rank"
            )
        with ExitStack() as stack:
            if self.simulate:
                from sim.board import SimulatedBoards, linked_boards  # it needs the board's extra

                yield [*linked_boards(stack.enter_context(SimulatedBoards(count)))]
            else:
                yield [stack.enter_context(self._open(name)) for name in self._names[:count]]

    @contextmanager
    def session(self, system: System, ranks: int) -> Iterator[BoardSession]:
        first = self.rank or 0
        if first >= ranks:
            raise HcclError(f"--rank must be from 0 to {ranks - 1}, not {first}")
        count = ranks if self.rank is None else min(self.count, ranks - first)
        with self.opened(count) as boards:
            by_rank = dict(enumerate(boards, first))
            with BoardSession(system, by_rank, ranks=ranks, generation=self.generation) as session:
                yield session

    def describe(self) -> tuple[list[dict[str, object]], list[str]]:
        """What each board says of itself, and why others say nothing. It changes no board."""
        if self.simulate:
            with self.opened() as boards:
                return list(map(_describe, boards)), []
        rows = list[dict[str, object]]()
        reasons = list(self._search[1]) if self._is_search else []
        for name in self._names:
            try:
                with self._open(name) as board:
                    rows.append(_describe(board))
            except (HcclError, SimulationError) as error:
                reasons.append(str(error))
        return rows, reasons

    @property
    def _is_search(self) -> bool:
        return not (self.port or self.window or self.simulate)

    @property
    def _names(self) -> Sequence[str]:
        return self.port or self.window or self._search[0]

    @cached_property
    def _search(self) -> tuple[list[str], list[str]]:
        return find_boards()

    def _open(self, name: str) -> Board:
        if not self.window:
            return LinkedBoard.open(name)
        if not (parts := re.fullmatch(f"{_PLACE},{_PLACE}", name)):
            raise HcclError(
                "--window is REGISTERS,MEMORY, each a file or FILE@OFFSET, as in "
                f"/dev/uio0,/dev/mem@0x40000000, not {quoted(name)}"
            )
        register_offset, memory_offset = (int(parts[group] or "0", 0) for group in (2, 4))
        return MappedBoard(
            parts[1], parts[3], register_offset=register_offset, memory_offset=memory_offset
        )


def _describe(board: Board) -> dict[str, object]:
    bitstream = Bitstream.of(board)
    return {
        "board": board.name,
        "system": bitstream.preset,
        "config_hash": bitstream.config_hash,
        "clock_hz": bitstream.clock_hz,
        "engines": bitstream.engines,
        "nics": bitstream.nics,
        "memory_bytes": board.memory_bytes(),
        "ethernet_fault": board.ethernet_fault(),
    }
