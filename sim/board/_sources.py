"""Finds a board by its name, and generates its Verilog."""

from importlib import import_module

from hccl_compiler._names import choose_name
from rtl.board._description import Board
from rtl.board._top import CORE_MODULE, TOP_MODULE, Design
from sim.tools.sources import verilog_files

_BOARDS = ("ecpix5",)
"""Each has a file in `rtl/board`, and a preset."""


def find_board(name: str) -> Board:
    return import_module(f"rtl.board._{choose_name('board', name, _BOARDS)}").BOARD


def verilog(design: Design) -> dict[str, str]:
    return verilog_files(design.core, CORE_MODULE, plain=True) | {f"{TOP_MODULE}.v": design.top}
