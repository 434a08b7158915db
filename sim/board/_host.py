"""Gives simulated boards to the driver of real ones."""

from sim.board._bench import SimulatedBoard, SimulatedBoards
from sim.hardware import LinkedBoard

_TIMEOUT_S = 0.005  # simulated; the link's whole window passes in half of that


class _DirectlyLoaded(LinkedBoard):
    def __init__(self, board: SimulatedBoard, bench: SimulatedBoards, name: str) -> None:
        super().__init__(board.serial, name=name, clock=bench, timeout_s=_TIMEOUT_S)
        self._board = board

    def store(self, address: int, data: bytes) -> None:
        self.flush()
        self._board.write_dram(address, data)

    def load(self, address: int, length: int) -> bytes:
        self.flush()
        return self._board.read_dram(address, length)


def linked_boards(bench: SimulatedBoards, back_door: bool = True) -> list[LinkedBoard]:
    """With `back_door`, programs and tensors go straight to the DRAM's model, to save time.

    Registers, the DRAM's start-up and the self-test's memory test cross the link in either case.
    """
    return [
        _DirectlyLoaded(board, bench, f"board {index}")
        if back_door
        else LinkedBoard(board.serial, name=f"board {index}", clock=bench, timeout_s=_TIMEOUT_S)
        for index, board in enumerate(bench)
    ]
