"""Finds what a user meant by a name, and suggests the nearest one when it is unknown."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError

T = TypeVar("T")

_LONGEST_COMPARED = 60  # a longer name is a stray line of some file, not a slip of the finger


def plain(name: str) -> str:
    """A name without what does not matter in it: case, spaces, hyphens and underscores."""
    return re.sub(r"[-_\s]", "", name.lower())


def suggestion(text: str, names: Iterable[str]) -> str:
    """The words " (did you mean NAME?)" for the name nearest to `text`, or none if none is near."""
    close = difflib.get_close_matches(text[:_LONGEST_COMPARED].lower(), list(names), n=1)
    return did_you_mean(close)


def did_you_mean(names: Sequence[str]) -> str:
    return f" (did you mean {' or '.join(names)}?)" if names else ""


def choose(what: str, text: str, choices: Mapping[str, T], aliases: Mapping[str, T] = {}) -> T:
    """The choice that `text` names. Aliases are accepted too, but an error does not offer them."""
    wanted = plain(text)
    for name, choice in {**choices, **aliases}.items():
        if plain(name) == wanted:
            return choice
    raise HcclError(
        f"unknown {what} {quoted(text)}{suggestion(text, choices)}; "
        f"choose from {', '.join(choices)}"
    )


def choose_name(what: str, text: str, names: Iterable[str]) -> str:
    """The one of `names` that `text` means."""
    return choose(what, text, {name: name for name in names})
