"""The installed PyTorch writes traces that can be replayed."""

import torch
from torch.profiler import ExecutionTraceObserver

from hccl_compiler.collective import Collective, Kind
from rtl.spec.wqe import DType
from sim.workloads import load_workload


def test_what_the_observer_writes_today_is_read(tmp_path):
    """With no GPU, this stands in for NCCL, with the inputs of torch's ParamCommsUtils.hpp."""
    inputs = [torch.ones(5, 4, dtype=torch.bfloat16)], (7, False), ("0", "default_pg"), 0
    inputs += "allreduce", (), (), 0, 1, 2, False
    observer = ExecutionTraceObserver().register_callback(str(tmp_path / "t.json"))
    try:
        observer.start()
        record = torch.autograd._record_function_with_args_enter("record_param_comms", *inputs)
        torch.autograd._record_function_with_args_exit(record)
        observer.stop()
    finally:
        observer.unregister_callback()

    (step,) = load_workload(tmp_path / "t.json", ranks=2).steps
    assert step.collective == Collective(
        kind=Kind.ALL_REDUCE, group=(0, 1), count=20, dtype=DType.BF16
    )
