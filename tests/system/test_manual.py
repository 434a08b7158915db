"""The examples of the pages about simulation do what they say."""

import re
from pathlib import Path

from hccl_compiler import load_system

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_system_file_example_loads(tmp_path):
    path = tmp_path / "wide.toml"
    path.write_text(blocks("systems.md", "toml")[0])
    system = load_system(path)
    assert (system.chip.engines, system.network.nics, system.memory.hbm.latency_ns) == (16, 12, 200)
