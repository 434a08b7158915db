import pytest

from sim.workloads import load_workload


@pytest.fixture
def load(tmp_path):
    """Reads a table that is given as text or bytes."""

    def load(text, **options):
        (tmp_path / "w.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_workload(tmp_path / "w.csv", **options)

    return load
