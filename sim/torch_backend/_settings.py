"""The environment variables that set up a job."""

import os
from dataclasses import astuple, dataclass
from pathlib import Path

from hccl_compiler._files import require_writable
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from hccl_compiler.system_file import load_system
from sim.inputs.names import choose
from sim.run import ENGINES


@dataclass(frozen=True)
class Settings:
    engine: str
    system: System
    report: Path | None
    workload: Path | None

    def shared(self) -> dict[str, str]:
        """What must be the same on every rank."""
        return {
            "MTIA_ENGINE": self.engine,
            "MTIA_SYSTEM": repr(astuple(self.system)),  # its own `repr` leaves some fields out
            "MTIA_WORKLOAD": str(self.workload is not None),
        }


def read_settings(*, saves: bool) -> Settings:
    """The rank that `saves` checks its paths now, and not after the training."""
    engine = os.environ.get("MTIA_ENGINE") or "rtl"
    engine = choose("MTIA_ENGINE", engine, {name: name for name in ENGINES})
    system = os.environ.get("MTIA_SYSTEM") or "slice"
    paths = {name: _path(name) for name in ("MTIA_REPORT", "MTIA_WORKLOAD")}
    settings = Settings(engine, load_system(system), *paths.values())
    if settings.workload and settings.workload.suffix.lower() != ".csv":
        raise HcclError(f"MTIA_WORKLOAD must name a .csv file, not {settings.workload}")
    owners = {Path(system).resolve(): "MTIA_SYSTEM"} if Path(system).is_file() else {}
    for name, path in paths.items():
        if path and saves:
            require_writable(path)
            if (owner := owners.setdefault(path.resolve(), name)) != name:
                raise HcclError(f"{name} would overwrite {path}, which is {owner}")
    return settings


def _path(name: str) -> Path | None:
    text = os.environ.get(name)
    return Path(text).absolute() if text else None
