"""The compute grid, as a load on the memory that it shares with collectives."""

import math
from dataclasses import dataclass

from hccl_compiler.errors import HcclError

__all__ = ["PES", "PE_WIDTH", "TF32_FLOPS_A_CYCLE", "Kernel", "gemm", "vector_add"]

PES = 12 * 6
PE_WIDTH = 64
"""Bytes a cycle that a processing element can read, and write."""
TF32_FLOPS_A_CYCLE = 2048
"""Of one processing element. Assumed: half the published 560 TFLOP/s of bf16 at 1.9 GHz."""

_WORD_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One step, which every processing element repeats: it moves a tile, and computes on it.

    There are two buffers, so the next tile moves during the computing. Traffic is in bytes.
    """

    name: str
    compute_cycles: float
    hbm_read: float = 0
    hbm_write: float = 0
    sram_read: float = 0
    sram_write: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "name" and not 0 <= value < math.inf:
                raise HcclError(f"a kernel's {name} must be zero or more, not {value}")
        if self.port_cycles < 1:
            raise HcclError(f"a kernel's step must read or write at least {PE_WIDTH} bytes")

    @property
    def port_cycles(self) -> float:
        """The least time in which a tile moves."""
        return max(self.hbm_read + self.sram_read, self.hbm_write + self.sram_write) / PE_WIDTH


def gemm(size: int = 4096, *, tile: int = 256, depth: int = 64, cached: bool = True) -> Kernel:
    """A TF32 product of square matrices in HBM. A step adds `depth` terms to a square tile.

    If `cached`, each operand crosses from HBM once, and is read again from SRAM. Otherwise every
    tile comes from HBM. A tile of the result is written once, spread over its steps.
    """
    for name, value in {"tile": tile, "depth": depth}.items():
        if not 1 <= value <= size:
            raise HcclError(f"a GEMM's {name} must be from 1 to its size, {size}, not {value}")
    operands = 2 * tile * depth * _WORD_BYTES
    fresh = operands * tile / size if cached else operands
    return Kernel(
        name=f"GEMM {size}^3" + ("" if cached else ", no reuse in SRAM"),
        compute_cycles=2 * tile * tile * depth / TF32_FLOPS_A_CYCLE,
        hbm_read=fresh,
        hbm_write=tile * tile * _WORD_BYTES * depth / size,
        sram_read=operands - fresh,
        sram_write=fresh if cached else 0,
    )


def vector_add(tile_bytes: int = 64 * 1024) -> Kernel:
    """C = A + B in HBM, which only memory limits."""
    return Kernel(
        name="vector add",
        compute_cycles=tile_bytes / _WORD_BYTES / TF32_FLOPS_A_CYCLE,
        hbm_read=2 * tile_bytes,
        hbm_write=tile_bytes,
    )
