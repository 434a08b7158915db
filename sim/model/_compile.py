"""Has the loop compiled by a child process, the first time that it is needed.

Python cannot handle a signal while LLVM works, which it does for many seconds on end. A process
that only waits for a child can stop at once. The child leaves the result in Numba's cache.
"""

import os
import subprocess
import sys

import numba
import numpy as np
from numba.core import event

from hccl_compiler._topology import Topology
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from sim.model._folding import unfolded
from sim.model._loop import run_events
from sim.model._network_setup import network_tables
from sim.model._pace import Pace
from sim.model._pointers import directory_of
from sim.model._setup import build_state
from sim.model._sizing import bind_for_timing
from sim.model._stream_setup import streams_of
from sim.model._tables import State
from sim.model.costs import measured_costs
from sim.tools.process import announce


class _NotCached(Exception):
    pass


class _StopCompiling(event.Listener):
    """Numba reports that it starts to compile only if it has found nothing in its cache."""

    def on_start(self, event: event.Event) -> None:
        if event.data["dispatcher"] is run_events:  # pyright: ignore[reportOptionalSubscript]
            raise _NotCached

    def on_end(self, event: event.Event) -> None:
        pass


def prepare_loop(m: State) -> None:
    """If the child fails, the loop's first call compiles it here, and so shows what went wrong."""
    if run_events.signatures:  # pyright: ignore[reportFunctionMemberAccess]
        return
    try:
        with event.install_listener("numba:compile", _StopCompiling()):
            _load_or_compile(m)
    except _NotCached:
        announce("compiling the model; the result is cached")
        subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


def _load_or_compile(m: State) -> None:
    directory = numba.typeof(directory_of(m))
    run_events.compile((numba.typeof(m), directory, numba.int64, numba.int64))  # pyright: ignore[reportFunctionMemberAccess]


if __name__ == "__main__":
    idle = ProgramBuilder(SLICE, 1).build()  # the tables have the same types for every program
    _load_or_compile(
        build_state(
            bind_for_timing(idle, None),
            streams_of(idle),
            network_tables(idle, unfolded(Topology(SLICE, 1)), Pace(1)),
            measured_costs(),
            delays=np.zeros((1, 1)),
            pace=Pace(1),
            trace=False,
            kernel=None,
            until=0,
        )
    )
