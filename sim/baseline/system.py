"""The parameters of the baseline."""

import csv
from dataclasses import dataclass, field, fields
from pathlib import Path

from hccl_compiler.errors import HcclError
from hccl_compiler.system import _MAX_RACK_SIZE

__all__ = ["FITTED_FILE", "H100", "Fitted", "GpuSystem", "load_fitted"]

FITTED_FILE = Path(__file__).with_name("fitted.csv")


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """What `sim.make.fit_baseline` derives from nccl-tests logs. Rates are payload, one way."""

    nvlink_gb_per_s: float
    """Between one GPU and the others of its node."""
    switch_gb_per_s: float
    """The same link, while the switch reduces."""
    nic_gb_per_s: float
    """One NIC, in a ring."""
    exchange_gb_per_s: float
    """One NIC, among many peers."""
    node_gb_per_s: float
    """The most that a ring draws from the NICs of eight GPUs together."""
    launch_us: float
    network_step_us: float
    """A step of a collective that spans nodes. The logs show no cost for a step in one node."""
    peer_us: float
    """Each peer in an exchange."""


def load_fitted() -> Fitted:
    rows = csv.DictReader(FITTED_FILE.read_text().splitlines())
    return Fitted(**{row["parameter"]: float(row["value"]) for row in rows})


@dataclass(frozen=True, kw_only=True)
class GpuSystem:
    """Nodes of GPUs on NVSwitch, with a NIC for each GPU. All but `fitted` is assumed."""

    name: str = "h100"
    rack_size: int = 8
    """GPUs in a node. Ranks fill nodes in order."""
    nvlink_line_gb_per_s: float = 450
    nic_line_gb_per_s: float = 50
    """The two line rates serve only as the ceiling of a plot."""
    compute_units: int = 132
    collective_units: int = 24
    """The compute units that a collective holds while it runs."""
    tf32_tflop_per_s: float = 495
    hbm_gb_per_s: float = 3350
    hbm_bytes: int = 80 << 30
    fitted: Fitted = field(default_factory=load_fitted)

    def __post_init__(self) -> None:
        for section in (self, self.fitted):
            for name in (each.name for each in fields(section)):
                value = getattr(section, name)
                if isinstance(value, int | float) and not 0 < value < float("inf"):
                    raise HcclError(f"{name} must be positive, not {value}")
        if self.rack_size > _MAX_RACK_SIZE:
            raise HcclError(f"rack_size is at most {_MAX_RACK_SIZE:,}, not {self.rack_size}")
        if self.collective_units >= self.compute_units:
            raise HcclError("collective_units must be fewer than compute_units")


H100 = GpuSystem()
