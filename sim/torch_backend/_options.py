"""What a group's method is given besides its tensors."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist


@dataclass
class Options:
    op: Any = field(default_factory=lambda: dist.ReduceOp(dist.ReduceOp.SUM))
    root: int = 0
    timeout: timedelta = timedelta(0)
    """Unless it is above zero, the group's holds."""
    blocks: bool = False


def read_options(*given: Any, **named: Any) -> Options:
    """Torch's functions give one object. A script may give a root, an operator and a timeout."""
    options = Options()
    for each in (*given, *named.values()):
        if isinstance(each, dist.ReduceOp.RedOpType):
            options.op = dist.ReduceOp(each)
        elif isinstance(each, dist.ReduceOp):
            options.op = each
        elif isinstance(each, int):
            options.root = each
        elif isinstance(each, timedelta):
            options.timeout = each
        elif each is not None:
            options = Options(
                op=getattr(each, "reduceOp", options.op),
                root=getattr(each, "rootRank", options.root),
                timeout=each.timeout,
                blocks=not getattr(each, "asyncOp", True),
            )
    return options
