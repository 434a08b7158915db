"""Host driver, simulators and command line."""

from sim._moved import forward_released_paths as _forward_released_paths

_forward_released_paths()
