"""Turns the attributes that name a line's source into a comment at the end of that line."""

import re

REFERENCE = re.compile(r"  // (rtl/\S+:\d+)$", re.MULTILINE)
"""That comment."""

_SOURCE = re.compile(r'(?:\(\* src|/\* arm) = "([^"|]*)[^"]*" \*[)/] ?')
_ARMS = re.compile(r' *\(\* arms = "(.*)" \*\)')
_OTHER_ATTRIBUTE = re.compile(r" *\(\* .* \*\)")


def attributes_to_comments(verilog: str) -> str:
    lines: list[str] = []
    above = ""  # the source in an attribute on a line of its own
    listed: list[str] = []  # the sources of the next statement's arms
    to_come: dict[int, list[str]] = {}  # those of the rest of each open `if`, by its indent
    for line in verilog.splitlines():
        if arms := _ARMS.fullmatch(line):
            listed = arms[1].split(",")
            continue
        if _OTHER_ATTRIBUTE.fullmatch(line) and not _SOURCE.search(line):
            lines.append(line)
            continue
        source = next(iter(_SOURCE.findall(line)), None)
        line = _SOURCE.sub("", line)
        if source is not None and not line.strip():
            above = source
            continue

        statement = line.lstrip()
        indent = len(line) - len(statement)
        if statement.startswith("if ("):
            to_come[indent] = listed
        if statement.startswith(("if (", "end else ")) and to_come.get(indent):
            source = to_come[indent].pop(0)
        source, above, listed = source or above, "", []
        lines.append(f"{line}  // {source}" if source else line)
    return "\n".join([*lines, ""])
