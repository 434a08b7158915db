"""Reads the option `--algorithm`, which names a built-in algorithm or one in a user's file."""

import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from hccl_compiler import Algorithm
from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from sim.inputs._functions import run_file
from sim.inputs.names import parse_algorithm


def algorithm_file(text: str | None) -> Path | None:
    """The file of FILE.py:NAME, or None if `text` names no file."""
    if text is None or (":" not in text and not text.endswith(".py")):
        return None
    return Path(text.rpartition(":")[0] or text)


def load_algorithm(text: str) -> str | Algorithm:
    """A built-in algorithm's name, or the function or `Algorithm` that FILE.py:NAME names."""
    if (path := algorithm_file(text)) is None:
        return parse_algorithm(text)
    if ":" not in text or not (name := text.rpartition(":")[2]):
        raise HcclError(f"name the algorithm in the file too, as in {path}:my_ring")
    usable: dict[str, Any] = {
        each: value
        for each, value in run_file(path).items()
        if isinstance(value, Algorithm) or callable(value)
    }
    if (found := usable.get(name)) is None:
        raise HcclError(
            f"{path} has no function or Algorithm named {quoted(name)}{suggestion(name, usable)}"
        )
    algorithm = found if isinstance(found, Algorithm) else Algorithm(name, found)
    chunks = algorithm.chunks and _reporting(_counting(algorithm.chunks), path, name)
    return replace(algorithm, route=_reporting(algorithm.route, path, name), chunks=chunks)


def _counting(chunks: Callable[..., Any]) -> Callable[..., int]:
    return lambda *arguments: int(chunks(*arguments))


def _reporting(function: Callable[..., Any], path: Path, name: str) -> Callable[..., Any]:
    """`function`, whose mistakes are reported as bad input, with their line."""

    def call(*arguments: Any) -> Any:
        try:
            with redirect_stdout(sys.stderr):
                return function(*arguments)
        except HcclError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(path)]
            place = f"{path}, line {lines[-1]}" if lines else str(path)
            raise HcclError(f"{place}: {name} raised {type(error).__name__}: {error}") from error

    return call
