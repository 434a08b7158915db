from concurrent.futures import ThreadPoolExecutor

import pytest

from sim.tools.cache import cached


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MTIA_CACHE", str(tmp_path))


def test_overlapping_users_share_one_build():
    builds = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cached("x", ["key"], builds.append), range(8)))
    assert folders == set(builds)
    assert len(builds) == 1
    assert cached("x", ["k", "ey"], builds.append) not in folders


def test_an_interrupted_build_starts_again_from_nothing():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("x", ["key"], interrupted)
    folder = cached("x", ["key"], lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.glob("[a-z]*")] == ["whole"]
