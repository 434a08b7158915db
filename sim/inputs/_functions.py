"""Finds the functions of a program's tasks in a Python file, as a program's file has only names."""

import runpy
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program, TaskFunction

TABLE = "FUNCTIONS"
"""The name of a dictionary in the file, for names that a `def` cannot have."""


def with_functions(program: Program, path: Path) -> Program:
    """Runs the file, and raises `HcclError` unless it has every function that the tasks name."""
    wanted = {task.function: task.name for task in program.tasks if task.function is not None}
    if not wanted:
        raise HcclError("--functions has no meaning, as no task of the program names a function")
    found = load_functions(path)
    for name, task in wanted.items():
        if name not in found:
            hint = suggestion(name, found) if name.isidentifier() else f"; put it in {TABLE}"
            raise HcclError(
                f"task {quoted(task)} needs the function {quoted(name)}, which {path} lacks{hint}"
            )
    return replace(program, functions={name: found[name] for name in wanted})


def load_functions(path: Path) -> dict[str, TaskFunction]:
    """By name, all that the file has that can be called."""
    names = run_file(path)
    if not isinstance(table := names.get(TABLE, {}), Mapping):
        raise HcclError(f"{TABLE} in {path} must be a dictionary of functions by name")
    every = {**names, **cast(Mapping[Any, Any], table)}
    return {str(name): value for name, value in every.items() if callable(value)}


def run_file(path: Path) -> dict[str, Any]:
    """The names that a user's Python file defines. It can import the modules beside it."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # a name that no file can have
        raise HcclError(f"cannot read {quoted(str(path))}: {error}") from None
    search_path = sys.path[:]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not spoil our JSON
            return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise HcclError(f"running {path} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path[:] = search_path
