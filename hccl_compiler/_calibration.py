"""What the hardware's steps cost, as `make calibrate` measures them on the RTL.

The model and the compiler's estimates share these. sim/model/costs.py describes each.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")


@functools.cache
def calibrated_cycles() -> Mapping[str, float]:
    return json.loads(CALIBRATION_FILE.read_text())
