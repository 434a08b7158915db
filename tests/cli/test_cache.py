import json
import os
import time

import pytest
from filelock import FileLock

from sim.tools.cache import cached


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("MTIA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(kind, key, *, idle_days=0):
    folder = cached(kind, [key], lambda folder: (folder / "product").write_bytes(bytes(1_000_000)))
    os.utime(folder / ".complete", (time.time() - idle_days * 86_400,) * 2)
    return folder


def interrupted(kind):
    with pytest.raises(ZeroDivisionError):
        cached(kind, ["key"], lambda _: 1 / 0)


def test_it_shows_each_kind_and_removes_nothing(mtia, root):
    folders = [entry("nic", "a"), entry("nic", "b", idle_days=20), entry("shell", "a")]
    kinds = json.loads(mtia("cache --json").out)["kinds"]
    assert [(k["kind"], k["entries"], k["stale_entries"]) for k in kinds] == [
        ("nic", 2, 1),
        ("shell", 1, 0),
    ]
    assert "nic 2 2.0 1 1.0" in " ".join(mtia("cache").out.split())
    assert all(folder.exists() for folder in folders)


def test_clearing_keeps_what_is_in_use_and_what_is_not_ours(mtia, root):
    old, used_again = entry("nic", "a", idle_days=20), entry("nic", "b", idle_days=20)
    assert cached("nic", ["b"], pytest.fail) == used_again
    interrupted("abandoned")
    interrupted("building")
    theirs = [root / "ccache", root / f"photos-{'0' * 20}"]
    for folder in theirs:
        folder.mkdir()

    with FileLock(next(root.glob("building-*.lock"))):
        found = json.loads(mtia("cache --clear-stale --json").out)
    assert [kind["kind"] for kind in found["kinds"]] == ["building", "nic"]
    assert "building" in found["warnings"][0]
    assert not old.exists()
    assert used_again.exists()

    assert mtia("cache --clear-stale --days 0").status == 0
    assert sorted(root.glob("*/")) == sorted(theirs)
    assert (entry("nic", "a") / "product").exists()


def test_a_cache_that_does_not_exist_is_empty(mtia, root):
    done = mtia("cache --clear-stale")
    assert (done.status, root.exists()) == (0, False)
    assert "holds 0.0 MB" in done.out
