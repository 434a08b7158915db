"""The simulator's exceptions. Bad input raises `hccl_compiler.errors.HcclError` instead."""


class SimulationError(RuntimeError):
    """A run could not finish. The message names the cause, and is fit to show to a user."""
