"""Launches a loaded program again and again, each rank in its own time."""

import numpy as np
from numpy.typing import NDArray

from sim.host.driver import Driver
from sim.native._hosts import Host, run_hosts
from sim.native.cluster import NativeCluster
from sim.reference._ledger import Ledger


def relaunch(
    cluster: NativeCluster, driver: Driver, delays: NDArray[np.int64], ledger: Ledger
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """By launch and rank, the cycles of the starts and of the interrupts, counted from the call.

    `ledger` gives the inputs and takes the outputs.
    """
    origin = cluster.cycle
    starts, interrupts = np.zeros_like(delays), np.zeros_like(delays)

    async def serve(host: Host) -> bool:
        rank, ended = host.rank, origin
        for launch in range(len(delays)):
            inputs = ledger.inputs_of(launch)
            await host.until(ended + int(delays[launch, rank]))
            cluster.take_probe_events(rank)  # a trace keeps only the last launch
            starts[launch, rank] = host.cycle - origin
            await driver._start_rank(rank, inputs)

            ended = await host.interrupt()
            interrupts[launch, rank] = ended - origin
            outputs = driver._memory.outputs_of(rank)
            if not await driver._end_rank(rank, inputs):
                return False
            ledger.add(launch, outputs)
        return True

    if not run_hosts(cluster, serve, driver.patience_cycles):
        cluster.run(driver._give_up())
    return starts, interrupts
