"""Reads the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code_blocks(page):
    """The language and the text of each fenced block, in order."""
    return _CODE_BLOCK.findall((ROOT / page).read_text())


def prose(page):
    return _CODE_BLOCK.sub("", (ROOT / page).read_text())
