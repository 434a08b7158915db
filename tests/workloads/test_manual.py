"""The examples of the pages about the baseline, workloads and sweeps do what they say."""

import pytest

from sim.sweep import load_sweep
from sim.workloads import load_workload
from tests.system.test_manual import ROOT, blocks


@pytest.mark.parametrize("page", ["baseline.md", "workloads.md", "sweeps.md"])
def test_the_python_example_prints_times(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks(page, "python")[0], {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert "." in printed and "None" not in printed


def test_the_files_shown_load(tmp_path):
    (tmp_path / "w.csv").write_text(blocks("workloads.md", "csv")[1])
    (tmp_path / "s.toml").write_text(blocks("sweeps.md", "toml")[0])
    assert [step.repeat for step in load_workload(tmp_path / "w.csv").steps] == [1, 24, 24, 12]
    pipeline = (ROOT / "docs" / "examples" / "pipeline.csv").read_text()
    assert pipeline.endswith(blocks("workloads.md", "csv")[0])
    assert load_sweep(tmp_path / "s.toml") == load_sweep(
        ROOT / "docs" / "examples" / "nic-split.toml"
    )
