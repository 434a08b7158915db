"""A kernel beside a collective on the baseline, which share compute units and memory."""

import math

from hccl_compiler.collective import REDUCING, Collective
from hccl_compiler.errors import HcclError
from sim.baseline.collectives import estimate
from sim.baseline.system import H100, GpuSystem

__all__ = ["kernel_slowdown"]


def kernel_slowdown(
    collective: Collective, system: GpuSystem = H100, *, flops: float, memory_bytes: float
) -> float:
    """How much longer a TF32 kernel takes while `collective` runs back to back: 0.2 is 20%.

    The kernel does `flops` operations and moves `memory_bytes` to or from HBM, and takes the
    longer of the two times. The collective is served first, and is not slowed itself.
    """
    if not (0 <= flops < math.inf and 0 <= memory_bytes < math.inf and (flops or memory_bytes)):
        raise HcclError("a kernel needs a positive amount of arithmetic or of memory traffic")
    # Each byte sent is read, and each byte received is written. A reduction reads one more.
    accesses = 3 if collective.kind in REDUCING else 2
    spare_gb_per_s = system.hbm_gb_per_s - accesses * (estimate(collective, system).busbw or 0)
    if spare_gb_per_s <= 0:
        raise HcclError(f"{collective.kind} alone needs more than hbm_gb_per_s")
    spare_units = 1 - system.collective_units / system.compute_units

    compute_ns = flops / (system.tf32_tflop_per_s * 1000)
    alone = max(compute_ns, memory_bytes / system.hbm_gb_per_s)
    beside = max(compute_ns / spare_units, memory_bytes / spare_gb_per_s)
    return beside / alone - 1
