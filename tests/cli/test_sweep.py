import json
from pathlib import Path


def test_a_failed_point_is_named_and_the_others_are_kept(mtia):
    Path("s.toml").write_text('systems = "h100"\ncollectives = "all_reduce"\nsizes = ["1M", "1T"]')
    done = mtia("sweep s.toml -j 1")
    assert done.status == 1
    assert "2 points: 1 measured, 0 from an earlier run, 1 failed" in done.out
    assert "all_reduce of 1,099,511,627,776 B on 4 x h100 failed" in done.err

    Path("s.toml").write_text('systems = "h100"\ncollectives = "all_reduce"\nsizes = "1M"')
    done = mtia("sweep s.toml --json")
    report = json.loads(done.out)
    assert (done.status, report["resumed"], report["table"]) == (0, 1, "s-results/results.csv")


def test_failed_points_are_told_apart_by_their_fields(mtia):
    grid = 'systems = "h100"\ncollectives = "all_reduce"\nsizes = "1T"\n'
    Path("s.toml").write_text(grid + "fields.network.rack_size = [1, 2, 3, 4, 5, 6, 7]")
    lines = mtia("sweep s.toml -j 1").err.splitlines()
    assert "4 x h100, network.rack_size = 2 failed" in lines[1]
    assert lines[5:] == ["mtia: 2 more failed; see s-results/results.csv"]
