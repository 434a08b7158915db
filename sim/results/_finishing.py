"""What is left to do once an engine has given the outputs of a run's last launch."""

from dataclasses import replace
from statistics import fmean

from hccl_compiler._binding import dynamic_operations
from sim.inputs._data import RunData
from sim.inputs._slots import as_static, is_one_dynamic, out_of_slots
from sim.inputs.sizes import size_of
from sim.reference._counts import predict_splits
from sim.reference._values import Values
from sim.reference.scoreboard import count_wrong
from sim.results.result import Result


def with_last_checked(result: Result, data: RunData) -> Result:
    inputs = [list(members) for members in data(result.warmup + result.repeat - 1)]
    wrong = count_wrong(result.program, inputs, result.outputs or [])
    return replace(result, wrong=(result.wrong or 0) + wrong)


def with_splits(result: Result, data: RunData) -> Result:
    """Adds the splits that the device used. If the user gave them, it also packs the outputs."""
    program, outputs = result.program, result.outputs
    if not (dynamic := dynamic_operations(program)) or outputs is None:
        return result
    values = Values(program, outputs)
    result = replace(result, splits={i: values.splits_of(program.operations[i]) for i in dynamic})
    if data.splits is not None:
        return replace(result, outputs=[out_of_slots(program, outputs)], _tensors=outputs)
    [first, *_] = program.operations
    given = {tensor.address for tensor in program.tensors if tensor.is_input}
    if is_one_dynamic(program) and first.counts in given and result.repeat > 1:
        timed = range(result.warmup, result.warmup + result.repeat)
        splits = (predict_splits(program, data(launch)).splits[0] for launch in timed)
        sizes = (size_of(as_static(first.collective, each)) for each in splits)
        return replace(result, _mean_bytes=round(fmean(sizes)))
    return result
