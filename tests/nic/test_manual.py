"""docs/nic.md keeps up with the NIC."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "nic.md").read_text()


def test_the_tests_that_it_names_exist():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    names = re.findall(r"`(\w+)` \|$", MANUAL.split("## Tests")[1].split("## ")[0], re.MULTILINE)
    assert names
    assert [name for name in names if f"def {name}(" not in sources] == []


def test_its_example_runs(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "nic_alone.py").write_text(example)
    env = {name: value for name, value in os.environ.items() if name != "COCOTB_TEST_FILTER"}
    result = subprocess.run(
        [sys.executable, "nic_alone.py"],
        cwd=tmp_path,
        env=env | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert "TESTS=1 PASS=1" in result.stdout, result.stdout + result.stderr
