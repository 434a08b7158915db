"""Shows each call to torch.profiler and to ExecutionTraceObserver.

Python cannot fill in `record_param_comms`, and a profile keeps arguments only if it is asked to.
So what a replay needs is in the name of an event, which every profile keeps.
"""

# Torch has no public way to give an event tensors, or to ask whether this thread is profiled.
# pyright: reportPrivateImportUsage=false

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hccl_compiler.collective import REDUCING
from sim.inputs.names import ROOTED
from sim.torch_backend._requests import Request

_UNSEEN = (
    "Some calls were made on another thread than the profiler's, as in a future's callback. The "
    "profile has them only if its experimental_config sets profile_all_threads."
)


class Profile:
    def __init__(self) -> None:
        self.warnings: set[str] = set()
        self._ids = itertools.count(1)

    def record(self, request: Request, place: Mapping[str, object]) -> int:
        """Gives the call an id, by which the events of its waits name it."""
        call, number = request.call, next(self._ids)
        facts = {"id": number, "collective": call.kind, **place, "dtype": call.dtype}
        facts |= {"count": call.count, "in": _total(request.inputs), "out": _total(request.outputs)}
        if call.kind in REDUCING:
            facts["op"] = call.op
        if call.kind in ROOTED:
            facts["root"] = call.root
        if call.sends:
            facts["in_splits"] = call.sends
        if call.receives:
            facts["out_splits"] = call.receives
        if call.sparse:
            facts |= {"in": call.count, "out": call.count, "sparse": 1}
        if torch.autograd.profiler._is_profiler_enabled and not torch.autograd._profiler_enabled():
            self.warnings.add(_UNSEEN)
        if not call.refusal:
            with event("call", facts):
                pass
        return number


@contextmanager
def event(name: str, facts: Mapping[str, object], tensors: Sequence[Tensor] = ()) -> Iterator[None]:
    words = [f"mtia:{name}", *(f"{key}={_word(value)}" for key, value in facts.items())]
    handle = torch.autograd._record_function_with_args_enter(" ".join(words), *tensors)
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(handle)


def _word(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _total(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
