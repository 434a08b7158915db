"""The host driver for real hardware. docs/driver.md is its manual."""

from sim.hardware._board import Board, BoardError
from sim.hardware._linked import LinkedBoard, find_boards
from sim.hardware._mapped import MappedBoard
from sim.hardware._self_test import SelfTest, self_test
from sim.hardware._session import BoardSession

__all__ = [
    "Board",
    "BoardError",
    "BoardSession",
    "LinkedBoard",
    "MappedBoard",
    "SelfTest",
    "find_boards",
    "self_test",
]
