"""Unpacks Debian's packages into a folder. It needs no root, and installs nothing."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sim.tools.process import ToolError, run_logged

LIBRARY_FOLDERS = ("lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu")
LOADER = "ld-linux-x86-64.so.2"


def debian_release(reason: str) -> str:
    """The release's code name. Anywhere but on Debian it raises an error that gives `reason`."""
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        system = {}
    if (system.get("ID"), platform.machine()) != ("debian", "x86_64"):
        raise ToolError(
            f"{reason}, so it needs Debian 12 on x86-64, not "
            f"{system.get('PRETTY_NAME', platform.system())} on {platform.machine()}; "
            "an unprivileged debian:12 container will do"
        )
    return system.get("VERSION_CODENAME", "")


class Apt:
    """State of its own lets apt run without root, and makes it think that nothing is installed."""

    def __init__(self, folder: Path) -> None:
        self.state = state = folder / "apt"
        self._log = folder / "fetch.log"
        for name in ("lists", "archives"):
            (state / name / "partial").mkdir(parents=True)
        (state / "status").touch()
        (state / "no-hooks.conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        settings = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Debug::NoLocking": 1,
            "Acquire::Retries": 3,
            "Acquire::Languages": "none",
        }
        self._options = [f"--config-file={state / 'no-hooks.conf'}"]
        self._options += [f"--option={name}={value}" for name, value in settings.items()]

    def get(self, *arguments: str) -> None:
        run_logged(["apt-get", *self._options, "--yes", *arguments], log=self._log)

    def depends(self, package: str) -> str:
        return subprocess.check_output(["apt-cache", *self._options, "depends", package], text=True)

    def extract(self, archive: Path, root: Path) -> None:
        run_logged(["dpkg-deb", "--extract", archive, root], log=self._log)

    def unpack(self, packages: list[str], root: Path) -> None:
        """With all that they depend on, down to the C library."""
        self.get("install", "--download-only", "--no-install-recommends", *packages)
        for archive in (self.state / "archives").glob("*.deb"):
            self.extract(archive, root)


@contextmanager
def private_apt(folder: Path) -> Iterator[Apt]:
    """Keeps its log in `folder`, and its state too while it is in use."""
    apt = Apt(folder)
    apt.get("update")
    yield apt
    shutil.rmtree(apt.state)


def with_own_libraries(root: Path, *arguments: str | Path) -> list[str | Path]:
    """The command that runs a program with the libraries that were unpacked into `root`."""
    folders = [root / name for name in LIBRARY_FOLDERS]
    loader = next(folder / LOADER for folder in folders if (folder / LOADER).exists())
    return [loader, "--library-path", os.pathsep.join(map(str, folders)), *arguments]
