"""Runs programs on boards, and checks and times them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import System
from sim.hardware._board import Board
from sim.hardware._chip import Counters
from sim.hardware._cluster import BoardCluster
from sim.hardware._driver import BoardDriver
from sim.inputs._data import Inputs, RunData
from sim.inputs._launches import Launches
from sim.reference._tasks import require_functions
from sim.reference.dtypes import Tensors
from sim.reference.engine import run_reference
from sim.reference.scoreboard import count_wrong
from sim.results._finishing import with_splits
from sim.results.result import Result

_TRUSTED_SPREAD = 0.1
"""Between the boards' own times for a launch, as a share of the longest."""


class BoardSession:
    """Boards that run one program after another. Use it in a `with` block, which stops the chips.

    `boards` has one for each rank, in order. If other hosts drive some of `ranks` ranks, it maps
    this host's ranks to their boards, and all hosts must give the same new `generation`.
    `cluster` and `driver` are there for finer control.
    """

    def __init__(
        self,
        system: System,
        boards: Sequence[Board] | Mapping[int, Board],
        *,
        ranks: int | None = None,
        seed: int = 1,
        generation: int | None = None,
    ) -> None:
        by_rank = dict(boards) if isinstance(boards, Mapping) else dict(enumerate(boards))
        ranks = len(by_rank) if ranks is None else ranks
        if not by_rank:
            raise HcclError("a session needs at least one board")
        if outside := set(by_rank) - set(range(ranks)):
            raise HcclError(f"the ranks are 0 to {ranks - 1}, so none is {max(outside)}")
        if len(set(by_rank.values())) < len(by_rank):
            raise HcclError("each rank needs a board of its own")
        if len(by_rank) < ranks:
            if generation is None:
                raise HcclError("hosts that share a run must all give it the same new generation")
            # A peer may be set up at any time after this host has launched.
            system = replace(system, network=replace(system.network, retry_forever=True))
        self.cluster = BoardCluster(system, ranks, by_rank)
        self.driver = BoardDriver(self.cluster, generation=generation)
        self._seed = seed

    @property
    def engine(self) -> str:
        """As results name it."""
        return self.cluster.engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cluster.run(self.driver.close())

    def run(
        self,
        program: Program,
        inputs: Inputs | None = None,
        *,
        repeat: int = 1,
        warmup: int = 0,
        skew_us: float = 0,
        splits: ArrayLike | None = None,
        seed: int | None = None,
    ) -> Result:
        """As `run_program`. Without a `seed`, each run takes the next after the session's.

        Raises `DeviceFault` if a chip reports a fault, and `BoardError` if a board is reset or
        does not answer. The next run sets all of them up again.
        """
        began, launches = time.monotonic(), Launches(repeat, warmup, skew_us)
        cluster, driver = self.cluster, self.driver
        launches.require_fit(program)
        require_functions(program)
        if program.launch_counter is None and not driver._has_all_ranks:
            raise HcclError("hosts can share only a program that has a launch counter")
        self._seed += 1
        seed = self._seed if seed is None else seed
        data, delays = RunData(program, inputs, seed, splits), launches.delays(program, seed)
        cluster.run(driver.load(program, skew_cycles=int(delays.max())))
        counters = [Counters(board, cluster.system) for board in cluster.boards.values()]

        own_cycles, wrong, outputs = list[list[int]](), 0, None
        for launch, its_delays in enumerate(delays):
            given = [list(members) for members in data(launch)]
            # The same inputs give the same outputs. Another host's board may be writing already.
            if launch and inputs is not None and driver._has_all_ranks:
                driver.poison(program)
            own_cycles.append(self._launch(given, its_delays))
            outputs = self._outputs(program, given)
            wrong += count_wrong(program, given, outputs)

        totals = Counter[str]()
        with cluster.unless_reset():
            for each in counters:
                totals.update(each.gained())
        result = Result(
            program=program,
            engine=self.engine,
            wall_s=time.monotonic() - began,
            outputs=outputs,
            wrong=wrong,
            counters=dict(sorted(totals.items())),
        )
        result = self._timed(with_splits(result, data), launches, delays, np.array(own_cycles))
        return result if driver._has_all_ranks else replace(result, outputs=None, _tensors=None)

    def _launch(self, inputs: Tensors, delays: NDArray[np.int64]) -> list[int]:
        """Gives the cycles that each of this host's boards took."""
        cluster, driver = self.cluster, self.driver
        driver.write_inputs(inputs)
        origin = cluster.cycle
        for delay in sorted({int(delays[rank]) for rank in driver._ranks}):
            cluster.run(cluster.idle(origin + delay - cluster.cycle))
            cluster.run(driver.start([rank for rank in driver._ranks if delays[rank] == delay]))
        cluster.run(driver.wait())
        driver.check_memory(inputs)
        return [cluster.run_cycles[rank] for rank in driver._ranks]

    def _outputs(self, program: Program, inputs: Tensors) -> Tensors:
        """For the ranks of other hosts, which check their own, it gives the right ones."""
        driver = self.driver
        if driver._has_all_ranks:
            return driver.read_outputs()
        outputs = [list(members) for members in run_reference(program, inputs)]
        with self.cluster.unless_reset():
            for rank in driver._ranks:
                for (port, member), array in driver._memory.outputs_of(rank).items():
                    outputs[port][member] = array
        return outputs

    def _timed(
        self, result: Result, launches: Launches, delays: NDArray[np.int64], own: NDArray[np.int64]
    ) -> Result:
        """`own` is by launch and board. What the host does between launches is left out."""
        driver = self.driver
        ends = delays[:, driver._ranks] + own
        result = result._of_launches(launches, np.cumsum(ends.max(axis=1))[:, np.newaxis])
        spread = float(np.ptp(ends[launches.warmup :], axis=1).mean())
        if not driver._has_all_ranks:
            warning = (
                f"Only {len(driver._ranks)} of the {result.ranks} ranks were checked and timed "
                "here. The time includes any wait for another host's launch."
            )
        elif spread > _TRUSTED_SPREAD * (result.cycles or 0):
            warning = (
                f"The boards' own times differ by {result._microseconds(spread):,.1f} us. A host "
                "cannot launch them in the same cycle, so the time may be off by that much."
            )
        else:
            return result
        return result.with_warnings([warning])
