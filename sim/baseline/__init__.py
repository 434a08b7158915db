"""The `h100` baseline: closed-form times for NCCL's collectives. docs/baseline.md is its manual."""
