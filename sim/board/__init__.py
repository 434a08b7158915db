"""Whole boards under Verilator. docs/board.md says what is simulated, and what is modelled."""

from importlib.util import find_spec

from sim.tools.process import ToolError

if not all(map(find_spec, ("litex", "liteeth", "litedram"))):
    raise ToolError("a board needs LiteX, which `make sim-board` and the extra `board` install")

from sim.board._bench import SimulatedBoard, SimulatedBoards
from sim.board._host import linked_boards

__all__ = ["SimulatedBoard", "SimulatedBoards", "linked_boards"]
