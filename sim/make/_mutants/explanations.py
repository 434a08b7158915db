"""What has been written about the mutants that no test catches."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from sim.make._block_runs import REPOSITORY
from sim.tools.process import ToolError

FILE = REPOSITORY / "tests" / "mutants" / "explanations.toml"
_CLAIMS = {"equivalent": True, "survives": False}


@dataclass(frozen=True)
class Explanation:
    mutant: str
    """For those who read the file. The key alone says which mutant is meant."""
    is_equivalent: bool
    reason: str


def read_explanations(file: Path, seed: int, block: str) -> dict[str, Explanation]:
    """By the mutant's key."""
    try:
        entries = tomllib.loads(file.read_text()).get(str(seed), {}).get(block, {})
    except tomllib.TOMLDecodeError as error:
        raise ToolError(f"{file}: {error}") from error
    explanations: dict[str, Explanation] = {}
    for key, entry in entries.items():
        match entry:
            case {"mutant": str(mutant), **rest} if len(rest) == 1:
                ((claim, reason),) = rest.items()
                if claim in _CLAIMS and isinstance(reason, str) and reason.strip():
                    explanations[key] = Explanation(
                        mutant, _CLAIMS[claim], " ".join(reason.split())
                    )
                    continue
        raise ToolError(
            f"{file}: [{seed}.{block}.{key}] must have `mutant`, and a reason in either "
            "`equivalent` or `survives`"
        )
    return explanations
