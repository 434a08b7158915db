"""Reads Verilator's counts, and says what each one is in the Amaranth source."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from rtl.common._checks import SUBMODULE
from rtl.export._references import REFERENCE


class Measure(Enum):
    LINE = "lines"
    BRANCH = "branches"
    COVER = "cover points"


@dataclass(frozen=True)
class Point:
    """It has no line number of the Verilog, so it is the same in builds of other parameters."""

    measure: Measure
    module: str
    signal: str
    """The one that the statement drives, or the text of a cover point."""
    source: str
    """As `rtl/nic/pool.py:12`, if it has one."""
    arm: str
    """`then` if the test at `source` holds, `else` if it does not, or `reset`."""
    ordinal: int
    """Which of its kind, where a loop has made several."""


_RECORD = re.compile(r"^C '\x01(.*)' (\d+)$", re.MULTILINE)
_NAME = r"(?:\\\S+|\w+)"
_ASSIGNMENT = re.compile(rf" +(?:assign )?(?:\{{ )?({_NAME})[^=(]*? <?= ")
_RAM_READ = re.compile(rf" +_\d+_ <= ({_NAME}) ?\[")
_DECLARATION = re.compile(rf"^  (?:reg|wire) (?:\[\S+\] )?({_NAME})")
_COVER = re.compile(r'// "(.*?)(?: \((rtl/\S+)\))?"$')
_ELSE_ARMS = ("else", "cond_else")
# Yosys starts each combinational block with an empty `if`, which makes it run at time zero.
_STARTER = "$auto$verilog_backend"


def read_points(counts: str, files: Mapping[str, str]) -> Iterator[tuple[Point, int]]:
    """Each line of the Verilog that assigns, each arm of a branch, and each cover point."""
    totals = Counter[tuple[str, int, int, str, str, str]]()
    for fields, count in _RECORD.findall(counts):
        at = dict(field.split("\x02", 1) for field in fields.split("\x01"))
        if at["f"].endswith(".v"):
            kind = "user" if at["page"].startswith("v_user") else at["o"]
            module = at["page"].partition("/")[2]
            totals[at["f"], int(at["l"]), int(at["n"]), kind, module, at.get("S", "")] += int(count)

    texts = {name: _Text(text) for name, text in files.items()}
    ordinals = Counter[tuple[object, ...]]()
    for (file, line, _, kind, module, span), count in sorted(totals.items()):
        for measure, signal, source, arm in texts[file].describe(line, kind, module, span):
            ordinals[key := (measure, module, signal, source, arm)] += 1
            yield Point(*key, ordinals[key]), count


class _Text:
    def __init__(self, text: str) -> None:
        self._lines = ["", *text.splitlines()]

    def describe(
        self, line: int, kind: str, module: str, span: str
    ) -> Iterator[tuple[Measure, str, str, str]]:
        text = self._lines[line]
        if kind == "user" and (cover := _COVER.search(text)):
            yield Measure.COVER, cover[1], cover[2] or "", "then"
            return
        if module.endswith(f"__{SUBMODULE}") or _STARTER in text or "__name = " in text:
            return
        # What a combinational block does outside its branches is a continuous assignment.
        if text.lstrip().startswith(("initial", "function", "always @*")):
            return

        signal = self._driven_at(line)
        arm = "else" if kind in _ELSE_ARMS else "then"
        if re.match(r" +if \(rst\)", text) and not REFERENCE.search(text):
            arm = "reset" if arm == "then" else "no reset"
        place = _plain(signal), self._source(line, signal), arm
        if kind != "block":
            yield Measure.BRANCH, *place
        if not kind.startswith("cond"):
            for number in _numbers(span):
                if _ASSIGNMENT.match(self._lines[number]):
                    yield Measure.LINE, *place

    def _driven_at(self, line: int) -> str:
        """A block of statements drives one signal, so any of its assignments names it."""
        while self._lines[line].startswith("   "):
            line -= 1
        while not (
            found := _RAM_READ.match(self._lines[line]) or _ASSIGNMENT.match(self._lines[line])
        ):
            line += 1
        return found[1]

    def _source(self, line: int, signal: str) -> str:
        """That of the line, or else that of the signal's declaration."""
        if own := REFERENCE.search(self._lines[line]):
            return own[1]
        while not (text := self._lines[line]).startswith("module"):
            if signal in text and (name := _DECLARATION.match(text)) and name[1] == signal:
                return "".join(REFERENCE.findall(text))
            line -= 1
        return ""


def _plain(signal: str) -> str:
    """Amaranth numbers temporaries, and names that clash, differently in each build."""
    return re.sub(r"\$\d+|^\\", "", signal)


def _numbers(span: str) -> Iterator[int]:
    """From Verilator's `3,7-9`."""
    for part in filter(None, span.split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)
