"""Makes a user's text safe to show on a terminal or in a picture."""

import re

_LONGEST_QUOTED = 60
_UNPRINTABLE = re.compile(
    "["
    "\x00-\x1f\x7f-\x9f"  # control characters, such as CR and ESC
    "\u2028\u2029"  # line and paragraph separators
    "\u202a-\u202e\u2066-\u2069"  # marks that reverse the text after them
    "\ud800-\udfff\ufffe\uffff"  # not characters, so neither UTF-8 nor XML can hold them all
    "]"
)


def printable(text: object, *, keep_newlines: bool = False) -> str:
    r"""`str(text)`, with each control character spelled as its escape, such as `\r` or `\x1b`.

    A name is one line, so its newlines are escaped too. Keep them for a whole message.
    """
    lines = str(text).split("\n") if keep_newlines else [str(text)]
    return "\n".join(_UNPRINTABLE.sub(_escape, line) for line in lines)


def quoted(value: object) -> str:
    """`repr(value)` for a message, cut short if it is long."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to spell a number of thousands of digits
        return "a number that large"
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode("ascii")
