"""Reads the options that say how a workload's compute is to vary."""

import re
from collections.abc import Iterable

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from sim.workloads._mesh import Mesh

_SLOW = re.compile(r"(.+):\s*([0-9]*\.?[0-9]+(?:e[+-]?[0-9]+)?)x?", re.IGNORECASE)
_AFTER_A_FACTOR = re.compile(r"(:[^,]*),")


def parse_slow(texts: Iterable[str]) -> dict[int, float]:
    """Each text is RANK:FACTOR, or several parted by commas. Ranks may be listed, as in 0-7:1.2."""
    slow: dict[int, float] = {}
    for text in texts:
        for part in _AFTER_A_FACTOR.sub("\\1\n", text).split("\n"):
            match = _SLOW.fullmatch(part.strip())
            if not match or not re.fullmatch(r"[0-9][-+,:0-9]*", match[1]):
                raise HcclError(f"--slow takes RANK:FACTOR, such as 3:1.2, not {quoted(text)}")
            for rank in Mesh().select(match[1]):
                if slow.setdefault(rank, float(match[2])) != float(match[2]):
                    raise HcclError(f"--slow gives rank {rank} two factors")
    return slow
