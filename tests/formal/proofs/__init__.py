"""Every proof, by name. Each is a function that gives a `Proof`, ready to run."""

from functools import partial

from tests.formal.proofs import (
    aligner,
    axi_reader,
    axi_writer,
    buffers,
    control,
    engine,
    mergers,
    payload,
    wideners,
)

QUICK = {
    "stage": buffers.stage,
    "skid buffer": buffers.skid_buffer,
    **{f"fifo of {depth}": partial(buffers.fifo, depth) for depth in (1, 2, 4, 9)},
    "arbiter": buffers.arbiter,
    "aligner": aligner.aligner,
    "completion queue": engine.completion_queue,
    "setter": engine.setter,
    "run reader": control.run_reader,
    "region check": payload.region_check,
    "sender": payload.sender,
}
SLOW = {
    "axi reader": axi_reader.axi_reader,
    "axi writer": partial(axi_writer.axi_writer, realign=True),
    "axi writer without aligner": partial(axi_writer.axi_writer, realign=False),
    "read widener": wideners.read_widener,
    "write widener": wideners.write_widener,
    "read merger": mergers.read_merger,
    "write merger": mergers.write_merger,
    "engine reader": engine.reader,
    "dispatcher": engine.dispatcher,
    "launch counter": control.launch_counter,
    "shared read port": mergers.shared_read_port,
    "streams": control.streams,
    "nmc": payload.nmc,
}
PROOFS = QUICK | SLOW
