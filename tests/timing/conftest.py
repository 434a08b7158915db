from pathlib import Path

import pytest

from sim.make._timing.liberty import load_library

_ASAP7 = Path(__file__).parents[3] / "shared" / "data" / "asap7"  # absent in a plain clone


@pytest.fixture(scope="session")
def asap7():
    if not _ASAP7.is_dir():
        pytest.skip(f"ASAP7's Liberty files are not in {_ASAP7}")
    return _ASAP7


@pytest.fixture(scope="session")
def library(asap7):
    return load_library(asap7)
