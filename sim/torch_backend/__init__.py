"""The `mtia` backend of torch.distributed. docs/pytorch.md is the manual."""

from open_mtia_torch import register

__all__ = ["register"]
