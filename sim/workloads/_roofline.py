"""The quickest that a system can do some arithmetic and move some bytes."""

from hccl_compiler.grid import PES, TF32_FLOPS_A_CYCLE
from hccl_compiler.system import System
from rtl.spec.wqe import ELEMENT_BYTES, DType
from sim.timing import AnySystem

_TF32_BYTES = 4


def flops_per_us(system: AnySystem, dtype: DType) -> float:
    """The peak. It doubles each time that the type's width halves, and fp32 runs as TF32."""
    if isinstance(system, System):
        tf32 = PES * TF32_FLOPS_A_CYCLE * system.chip.clock_hz / 1e6
    else:
        tf32 = system.tf32_tflop_per_s * 1e6
    return tf32 * _TF32_BYTES / ELEMENT_BYTES[dtype]


def hbm_bytes_per_us(system: AnySystem) -> float:
    return 1e3 * (system.memory.hbm.gb_per_s if isinstance(system, System) else system.hbm_gb_per_s)
