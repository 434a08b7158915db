"""Picks the best design for each job of a sweep."""

from collections import defaultdict
from collections.abc import Sequence

from sim.sweep._point import AnyPoint, Row
from sim.sweep._table import varied


def best_rows(points: Sequence[AnyPoint], rows: Sequence[Row]) -> list[Row]:
    """Only points that do the same job compete, as a smaller job is sooner done on any design."""
    best: dict[object, Row] = {}
    for point, row in zip(points, rows, strict=True):
        if not row["error"]:
            job = tuple(row.get(name) for name in point.JOB)
            if job not in best or row[point.TIME] < best[job][point.TIME]:
                best[job] = row
    return list(best.values())


def idle_settings(points: Sequence[AnyPoint], rows: Sequence[Row]) -> list[str]:
    """Those that were swept and changed no time, so that their value in a best row is chance."""
    timed = [
        (point.as_row(), row[point.TIME])
        for point, row in zip(points, rows, strict=True)
        if not row["error"]
    ]

    def is_idle(name: str) -> bool:
        rivals = defaultdict[object, list[float]](list)
        for settings, time in timed:
            rivals[tuple(item for item in settings.items() if item[0] != name)].append(time)
        contests = [times for times in rivals.values() if len(times) > 1]
        return bool(contests) and all(min(times) == max(times) for times in contests)

    swept = varied(settings for settings, _ in timed)
    return [name for name in swept if name not in (*points[0].JOB, "system") and is_idle(name)]
