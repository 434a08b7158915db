"""The compute grid's kernels, which `hccl_compiler.grid` defines."""

from hccl_compiler.grid import PE_WIDTH, PES, TF32_FLOPS_A_CYCLE, Kernel, gemm, vector_add

__all__ = ["PES", "PE_WIDTH", "TF32_FLOPS_A_CYCLE", "Kernel", "gemm", "vector_add"]
