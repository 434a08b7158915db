"""Whole boards under Verilator. docs/board.md says what is simulated, and what is modelled."""

from sim.board._bench import SimulatedBoard, SimulatedBoards
from sim.board._host import linked_boards

__all__ = ["SimulatedBoard", "SimulatedBoards", "linked_boards"]
