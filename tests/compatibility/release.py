"""Where the files of the release are."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "fb85160"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
