"""Runs the experiments that the user names."""

from collections.abc import Callable, Iterable

from hccl_compiler._files import WriteError, require_writable
from hccl_compiler._names import choose_name
from hccl_compiler.errors import HcclError
from sim.reproduce._experiments import EXPERIMENTS, PLOTTED
from sim.reproduce._report import Row, Settings
from sim.tools._deferred import deferring


def run_experiments(
    names: Iterable[str], settings: Settings, progress: Callable[[int, int], object]
) -> tuple[list[Row], list[WriteError]]:
    """Their rows, and the failure of each plot that could not be saved. Each runs once."""
    chosen = list(dict.fromkeys(choose_name("experiment", name, EXPERIMENTS) for name in names))
    if folder := settings.plots:
        if folder.exists() and not folder.is_dir():
            raise HcclError(f"--plots takes a folder, and {folder} is not one")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WriteError(folder, str(error.strerror), error.errno) from error
        for name in PLOTTED.intersection(chosen):
            require_writable(folder / f"{name}.png")

    rows, unsaved = list[Row](), list[WriteError]()
    progress(0, len(chosen))
    for done, name in enumerate(chosen, 1):
        with deferring(unsaved):  # an experiment draws its plot after its last row
            for row in EXPERIMENTS[name](settings):
                rows.append(row)
        progress(done, len(chosen))
    return rows, unsaved
