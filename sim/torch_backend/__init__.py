"""The `mtia` backend of torch.distributed. docs/pytorch.md is the manual."""

# Its source is in entry/, and it is installed at the top level.
from open_mtia_torch import register  # pyright: ignore[reportMissingImports]

__all__ = ["register"]
