"""Installs programs from conda-forge into the cache."""

import asyncio
import os
import shutil
from pathlib import Path

from sim.tools.cache import cached
from sim.tools.process import ToolError, announce, run_logged


def conda_programs(name: str, *packages: str) -> Path:
    """The folder of programs of an environment that holds `packages`."""

    def install(folder: Path) -> None:
        announce(f"installing {name} from conda-forge into {folder}")
        if micromamba := shutil.which("micromamba"):
            options = ["--yes", "--override-channels", "--channel", "conda-forge"]
            command = [micromamba, "create", *options, "--prefix", folder / "env", *packages]
            run_logged(command, log=folder / "install.log")
        else:
            try:
                asyncio.run(_install_with_rattler(folder / "env", packages))
            except Exception as error:  # rattler's errors share no base class
                raise ToolError(f"cannot install {name} from conda-forge: {error}") from error

    return cached(name, packages, install) / "env" / "bin"


async def _install_with_rattler(prefix: Path, packages: tuple[str, ...]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], list(packages), virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=os.fspath(prefix), show_progress=False)
