"""Cuts a table whose columns are lined up with spaces, as `DataFrame.to_string` prints it.

           name  collective  repeat
    0   layer 1  all_reduce
    1      loss  all_reduce       2

Splitting such a line at its spaces would go wrong at the index, at a name of two words and at an
empty cell. So the cuts are made at the gutters, where every line has a space.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence

_Span = tuple[int, int]


def aligned_cells(
    header: str, lines: Sequence[str], free_text: Sequence[bool]
) -> list[list[str]] | None:
    """The cells of each line, or None if the lines are not lined up under `header`.

    `free_text` says of each column whether its cells may have several words.
    """
    titles = _words(header)
    if len(titles) != len(free_text) or any(
        '"' in line or "\t" in line for line in (header, *lines)
    ):
        return None
    spans = _under_titles(_merged([header, *lines]), titles)
    if spans is None:
        return None
    rows = [[line[start:end].strip() for start, end in spans] for line in lines]
    for row in rows:
        words = [len(cell.split()) for cell in row]
        # A short line such as "barrier 4" may fit under one long title by chance.
        crowded = any(n > 1 and not free for n, free in zip(words, free_text, strict=True))
        alone = sum(map(bool, words)) == 1 and max(words) > 1
        if alone or any("  " in cell for cell in row) or (crowded and sum(words) <= len(titles)):
            return None
    index = [line[: spans[0][0]].strip() for line in lines]
    return rows if all(not cell or cell.isdigit() for cell in index[:-1]) else None


def _words(line: str) -> list[_Span]:
    return [match.span() for match in re.finditer(r"\S+", line)]


def _merged(lines: Sequence[str]) -> list[_Span]:
    """The stretches between the gutters."""
    stretches: list[_Span] = []
    for start, end in sorted({span for line in lines for span in _words(line)}):
        if stretches and start <= stretches[-1][1]:
            stretches[-1] = (stretches[-1][0], max(end, stretches[-1][1]))
        else:
            stretches.append((start, end))
    return stretches


def _under_titles(stretches: list[_Span], titles: list[_Span]) -> list[_Span] | None:
    """A stretch for each title. One with no title is an index, or more words of its neighbour."""
    groups: list[list[_Span]] = []  # of stretches that only single spaces part
    for stretch in stretches:
        if groups and stretch[0] - groups[-1][-1][1] == 1:
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    spans: list[_Span] = []
    for place, group in enumerate(groups):
        titled = [each for each in group if _holds_title(each, titles)]
        if len(titled) == 1:
            spans.append((group[0][0], group[-1][1]))
        elif titled and group[-1] == titled[-1]:  # right-aligned, with single spaces as gutters
            starts = [group[0][0], *(end for _, end in titled[:-1])]
            spans += zip(starts, (end for _, end in titled), strict=True)
        elif titled or place:
            return None
    return spans if len(spans) == len(titles) else None


def _holds_title(stretch: _Span, titles: list[_Span]) -> bool:
    after = bisect_left(titles, (stretch[0], 0))
    return after < len(titles) and titles[after][0] < stretch[1]
