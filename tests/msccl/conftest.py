import pytest

from hccl_compiler import import_msccl
from hccl_compiler.system import SLICE


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "algorithm.xml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_msccl(path, SLICE, **(options or {"count": 5}))

    return load
