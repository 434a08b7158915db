import csv
import errno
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


def test_warnings_are_gathered_and_survive_a_resume(mtia):
    Path("s.toml").write_text('systems = "h100"\ncollectives = "all_reduce"\nsizes = [4, 5]')
    (warning,) = json.loads(mtia("sweep s.toml -j 1 --json").out)["warnings"]
    assert "extrapolat" in warning
    assert f"warning: {warning}" in mtia("sweep s.toml").out
    with Path("s-results/results.csv").open() as file:
        assert [row["warnings"] for row in csv.DictReader(file)] == [warning] * 2


def test_names_stay_text_in_the_table_and_on_the_terminal(mtia):
    names = ["=1+1", "@x", " -2", "a\r\x1b[2J"]
    Path("s.toml").write_text(
        f'collectives = "barrier"\nsizes = 0\nfields.name = {json.dumps(names)}'
    )
    done = mtia("sweep s.toml -j 1")
    assert r"a\r\x1b[2J" in done.out and not {"\x1b", "\r"} & set(done.out)
    with Path("s-results/results.csv").open(newline="") as file:
        saved = [row["system"] for row in csv.DictReader(file)]
    assert saved == ["'=1+1", "'@x", "' -2", r"a\r\x1b[2J"]


def test_a_table_that_cannot_be_saved_costs_neither_the_figures_nor_the_plot(mtia, monkeypatch):
    def fill_the_disk(file, **options):
        file.write("a fragment")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(csv, "writer", fill_the_disk)
    Path("s.toml").write_text('systems = "h100"\ncollectives = "all_reduce"\nsizes = "1M"')
    Path("out").mkdir()
    Path("out/results.csv").write_text("old")
    done = mtia("sweep s.toml -j 1 -o out")
    assert (done.status, Path("out/results.csv").read_text()) == (2, "old")
    assert "cannot write out/results.csv: No space left" in done.err
    assert "1,048,576" in done.out and Path("out/all_reduce-4.png").exists()


def test_a_path_that_cannot_be_written_is_refused_before_any_point_runs(mtia):
    Path("s.toml").write_text('systems = "h100"\ncollectives = "all_reduce"\nsizes = "1M"')
    Path("out/all_reduce-4.png").mkdir(parents=True)
    done = mtia("sweep s.toml -o out")
    assert (done.status, Path("out/points.jsonl").exists()) == (2, False)
    assert "cannot write out/all_reduce-4.png" in done.err
