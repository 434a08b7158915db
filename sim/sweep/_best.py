"""Picks the best design for each job of a sweep."""

from collections.abc import Sequence

from sim.sweep._point import AnyPoint, Row


def best_rows(points: Sequence[AnyPoint], rows: Sequence[Row]) -> list[Row]:
    """Only points that do the same job compete, as a smaller job is sooner done on any design."""
    best: dict[object, Row] = {}
    for point, row in zip(points, rows, strict=True):
        if not row["error"]:
            job = tuple(row.get(name) for name in point.JOB)
            if job not in best or row[point.TIME] < best[job][point.TIME]:
                best[job] = row
    return list(best.values())
