"""Parses the JSON of PyTorch's profilers, which print it by hand and do not always get it right."""

import json
import re
from typing import Any

from hccl_compiler.errors import HcclError
from sim.workloads._traces.events import trimmed_event
from sim.workloads._traces.execution import trimmed_node

_SLIPS = {
    # Labels are not escaped. Only a quote that a key or a brace follows is the end of one.
    r'(?<="name": ")(?:[^"]++|"(?!,\s*"[^"]{1,60}":|\s*\}))*+': lambda name: _plain(name[0]),
    r'": (?=,)': '": null',  # an empty description of a group
    r'": (-?inf|-?nan|N/A)(?=[,\s}])': '": null',  # the bandwidth of a copy that took no time
    r'\\\\|\\(?!")': "/",  # a path of Windows
    r",(?=\s*[],}])": "",  # a comma too many between the nodes of an execution trace
    r"\}(?=\s*\{)": "},",  # or one too few
}
"""Each with its mend. Within a string, a mend changes no fact that we read."""


def parse_json(name: str, raw: bytes) -> dict[str, Any]:
    """The object in `raw`, without what no reader needs. It is empty if `raw` holds a list."""
    # With stacks, Kineto may copy bytes into a name that are text in no encoding.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    try:
        try:
            document = _parse(text)
        except json.JSONDecodeError:
            for slip, mend in _SLIPS.items():
                text = re.sub(slip, mend, text)
            document = _parse(text)
    except (ValueError, RecursionError) as error:
        hint = (
            ". An execution trace is whole only once its observer's unregister_callback() has run"
        )
        raise HcclError(
            f"{name} is not valid JSON, and may be cut short: {error}"
            + hint * ('"schema"' in text[:100])
        ) from None
    return document if isinstance(document, dict) else {}


def _plain(name: str) -> str:
    return name.replace('"', "'").replace("\\", "/")


def _parse(text: str) -> Any:
    return json.loads(text, object_hook=_trimmed, strict=False)  # names may hold line breaks


def _trimmed(item: dict[str, Any]) -> dict[str, Any] | None:
    return trimmed_event(item) if "ph" in item else trimmed_node(item) if "inputs" in item else item
