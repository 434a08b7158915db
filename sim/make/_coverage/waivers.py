"""Branches that no test can reach, each with its reason."""

import linecache
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sim.make._coverage.points import Measure, Point
from sim.tools.process import ToolError


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """It quotes its line of Amaranth, so it follows a line that moves, and dies if that changes."""

    units: list[str]
    """Paths within the block, as the report prints them. They may have `*`."""
    code: str
    arm: str = "then"
    holes: int
    """How many branches it excuses. A line may make others too, which must go on being hit."""
    reason: str

    def covers(self, point: Point) -> bool:
        return (
            point.measure is not Measure.COVER
            and any(fnmatchcase(point.module, unit) for unit in self.units)
            and (self.code, self.arm) == (code_of(point), point.arm)
        )


def code_of(point: Point) -> str:
    """The line of Amaranth, or the signal's name if the point has none."""
    path, _, line = point.source.partition(":")
    return linecache.getline(path, int(line)).strip() if line else point.signal


def read_waivers(folder: str) -> list[Waiver]:
    path = Path(folder, "waivers.toml")
    try:
        entries = tomllib.loads(path.read_text())["waiver"] if path.exists() else []
        return [Waiver(**entry) for entry in entries]
    except (tomllib.TOMLDecodeError, KeyError, TypeError) as error:
        raise ToolError(
            f"{path} must have a [[waiver]] with units, code, holes and reason: {error}"
        ) from None
