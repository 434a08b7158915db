"""HCCL: compiles collectives into work packets."""
