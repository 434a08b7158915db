"""Works out when each WQE issued and completed, from the engines' trace ports."""

import numpy as np

from hccl_compiler._packets import packets_of, places_in_streams
from hccl_compiler.program import Program
from rtl.engine.dispatcher import Issued
from rtl.engine.sequencer import Completed
from rtl.spec.layout import unpack
from rtl.spec.packet import STREAM_SHIFT
from sim.native.cluster import NativeCluster
from sim.native.pins import PROBES
from sim.results.trace import Timeline


def take_timeline(cluster: NativeCluster, program: Program, launched: int) -> Timeline:
    """Of the run that began in cycle `launched`, and has ended well."""
    issued, completed = np.zeros((2, len(program.wqes)), np.int64)
    packets = packets_of(program.packets, program.subgraphs)
    numbers = packets["stream"].astype(np.int64) << STREAM_SHIFT | places_in_streams(packets)
    for rank in range(program.ranks):
        own = program.subgraphs[program.subgraphs["rank"] == rank]
        is_own = packets["rank"] == rank
        starts = np.searchsorted(own["packet"], packets["packet"][is_own])
        packet_starts = dict(zip(numbers[is_own].tolist(), starts.tolist(), strict=True))
        in_flight: dict[tuple[int, int], int] = {}
        for cycle, probe, payload in cluster.take_probe_events(rank).tolist():
            if cycle < launched:
                continue
            engine, port = divmod(probe, len(PROBES))
            bits = int.from_bytes(payload, "little")
            if PROBES[port] == "issued":
                event = unpack(Issued, bits)
                place = event["subgraph"] % (1 << STREAM_SHIFT)
                subgraph = own[packet_starts[event["packet"]] + place]
                index = in_flight[engine, event["entry"]] = int(subgraph["first"]) + event["index"]
                issued[index] = cycle - launched
            else:
                completed[in_flight.pop((engine, unpack(Completed, bits)["entry"]))] = (
                    cycle - launched
                )
    return issued, completed
