"""A small model of CUDA's streams, which writes what torch.profiler would record of an NCCL job.

Every rank runs the same program at the same pace, so no collective waits for a member.
"""

import json
from collections import defaultdict

COMPUTE, NCCL = 7, 20
_LAUNCH_US, _LATENCY_US = 5, 3


class Gpu:
    def __init__(self, rank=0, world=2, *, sync_events=False, clock_us=0):
        self.rank, self.world, self.sync_events = rank, world, sync_events
        self.events, self.now, self._clock_us = [], 0, clock_us
        self._free_at, self._sequences = defaultdict(float), defaultdict(int)

    @property
    def end_us(self):
        return max(self.now, *self._free_at.values())

    def event(self, category, name, start, length, thread=1, **args):
        start += 1e6 + self._clock_us
        event = {"ph": "X", "cat": category, "name": name, "pid": 100 + self.rank, "tid": thread}
        self.events.append(event | {"ts": start, "dur": length, "args": args})

    def runtime(self, name, length=1):
        self.event("cuda_runtime", name, self.now, length, correlation=len(self.events) + 1)
        self.now += length
        return len(self.events)

    def kernel(self, time_us, name="gemm", stream=COMPUTE, **args):
        correlation = self.runtime("cudaLaunchKernel", _LAUNCH_US)
        start = max(self.now, self._free_at[stream]) + _LATENCY_US
        self.event(
            "kernel", name, start, time_us, stream, stream=stream, correlation=correlation, **args
        )
        self._free_at[stream] = start + time_us

    def record(self, stream):
        return stream, self.runtime("cudaEventRecord"), self._free_at[stream]

    def wait(self, record, stream=COMPUTE):
        other, recorded, ended_us = record
        correlation = self.runtime("cudaStreamWaitEvent")
        self._free_at[stream] = max(self._free_at[stream], ended_us)
        if self.sync_events:
            facts = {"wait_on_stream": other, "wait_on_cuda_event_record_corr_id": recorded}
            facts |= {"stream": stream, "correlation": correlation}
            self.event("cuda_sync", "Stream Wait Event", self.now, 0, stream, **facts)

    def synchronize(self):
        self.runtime("cudaStreamSynchronize", max(self._free_at[COMPUTE] - self.now, 0) + 2)

    def facts(self, name, count, out=None, *, group=None, peer=None, splits=("[]", "[]")):
        """Named as in PyTorch's torch/csrc/profiler/util.h."""
        group = list(group or range(self.world))
        self._sequences[str(group), peer] += 1
        return {
            "Collective name": name,
            "dtype": "BFloat16",
            "In msg nelems": count,
            "Out msg nelems": count if out is None else out,
            "In split size": splits[0],
            "Out split size": splits[1],
            "Group size": len(group),
            "Process Group Name": str(group),
            "Process Group Description": "",
            "Process Group Ranks": str(group),
            "Rank": group.index(self.rank if peer is None else peer),
            "Seq": self._sequences[str(group), peer],
        }

    def collective(self, time_us, *args, stream=NCCL, **options):
        """Gives the record for which its result waits."""
        start, facts = self.now, self.facts(*args, **options)
        self.wait(self.record(COMPUTE), stream)
        self.kernel(time_us, "ncclDevKernel_Generic(ncclDevComm*)", stream, **facts)
        done = self.record(stream)
        self.event("cpu_op", "record_param_comms", start, self.now - start, **facts)
        self.now += 150
        return done

    def batch(self, time_us, *messages):
        """As batch_isend_irecv does. A message is a name, a count and a peer."""
        for name, count, peer in messages:
            facts = self.facts(name, count, peer=peer)
            self.event("cpu_op", "record_param_comms", self.now, 4, **facts)
            self.now += 5
        self.wait(self.record(COMPUTE), NCCL)
        self.kernel(time_us, "ncclDevKernel_SendRecv(ncclDevComm*)", NCCL)
        return self.record(NCCL)

    def step(self, number, start):
        self.event("user_annotation", f"ProfilerStep#{number}", start, self.now - start)

    def text(self):
        job = {"backend": "nccl", "rank": self.rank, "world_size": self.world}
        return json.dumps({"distributedInfo": job, "traceEvents": self.events})


def record(folder, program, world=2, ranks=None, **options):
    """Runs `program` on each rank, saves the traces, and gives the last rank's `Gpu`."""
    folder.mkdir(exist_ok=True)
    for rank in ranks or range(world):
        program(gpu := Gpu(rank, world, **options))
        (folder / f"host_{99 - rank}.pt.trace.json").write_text(gpu.text())
    return gpu
