import json

import pytest

from sim.inputs.sizes import parse_size


def test_the_table_reads_like_nccl_tests(mtia):
    done = mtia("bench all_gather --ranks 3 -b 1K -e 16K -f 4 -d bfloat16")
    rows = [line.split() for line in done.out.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 6), "bfloat16", "none", "-1"] for size in (1008, 4080, 16368)
    ]
    for row in rows:
        for time, algbw, busbw, wrong in (row[5:9], row[9:]):
            assert float(algbw) == pytest.approx(int(row[0]) / float(time) / 1e3, abs=0.02)
            assert float(busbw) == pytest.approx(float(algbw) * 2 / 3, abs=0.02)
            assert wrong == "0"
    assert "# Out of bounds values : 0 OK" in done.out


def test_json_has_a_run_for_each_size(mtia):
    report = json.loads(
        mtia("bench reduce -b 8 -e 24 -i 8 -r 1 -o max --ranks 2 --placement in --json").out
    )
    assert [(run["bytes"], run["in_place"], run["wrong"]) for run in report["runs"]] == [
        (size, True, 0) for size in (8, 16, 24)
    ]


@pytest.mark.parametrize(
    "arguments", ["-b 2K -e 1K", "-b 0 -e 1K -f 2", "-f 0", "-e 1G -i 1", "-e 1T -f 2"]
)
def test_a_bad_sweep_is_refused_before_it_starts(mtia, arguments):
    done = mtia(f"bench all_reduce {arguments}")
    assert (done.status, done.out) == (2, "")


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("4M", 4 << 20), ("4MiB", 4 << 20), ("4mb", 4_000_000), ("1.574 GB", 1_574_000_000)],
)
def test_sizes_are_binary_unless_they_say_otherwise(text, size):
    assert parse_size(text) == size


def test_a_missing_collective_is_asked_for(mtia):
    done = mtia("bench --engine model")
    assert (done.status, done.out) == (2, "")
    assert "name a collective" in done.err
