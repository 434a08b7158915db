"""The table in docs/limits.md says what the code does."""

import pkgutil
import re
from pathlib import Path

import pytest

from hccl_compiler.errors import HcclError
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
ROWS = [line.split("|")[3:5] for line in PAGE.splitlines() if line.startswith("|")][2:]
LIMITS = {name.strip(" `"): limit.strip() for limit, name in ROWS}
FIELDS = [name for name in LIMITS if name.startswith(("chip.", "network."))]


def value_of(text):
    """Of "4,096", "0.001", "2^48", "2^64 - 1" or "16 MiB"."""
    number, power, less, unit = re.fullmatch(
        r"([\d,.]+)(?:\^(\d+))?(?: - (\d+))?(?: ([KMGT])iB)?", text
    ).groups()
    base = float(number) if "." in number else int(number.replace(",", ""))
    return base ** int(power or 1) * 1024 ** " KMGT".index(unit or " ") - int(less or 0)


def values_of(text):
    return tuple(map(value_of, text.split(" to ")))


@pytest.mark.parametrize("name", [name for name in LIMITS if name not in FIELDS])
def test_a_limit_is_its_constant(name):
    constant = pkgutil.resolve_name(name)
    assert values_of(LIMITS[name]) == (constant if isinstance(constant, tuple) else (constant,))


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_is_refused_with_its_range(name):
    with pytest.raises(HcclError) as refusal:
        override_system(SLICE, {name: 1 << 62})
    enforced = values_of(re.search(r"from (\S+ to \S+), not", str(refusal.value))[1])
    stated = values_of(LIMITS[name])
    assert enforced[-len(stated) :] == stated
