"""The `mtia` backend of torch.distributed. docs/pytorch.md is the manual."""

from typing import Any


def register() -> None:
    """`import torch` calls this through an entry point, so it must stay quick."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("mtia", _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: object) -> Any:
    from sim.torch_backend._group import create_group

    return create_group(options)
