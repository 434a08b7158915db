"""Reads what nccl-tests prints."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.text import read_text

_MAX_FILE_BYTES = 16 << 20
_TESTS = {
    "all_reduce": Kind.ALL_REDUCE,
    "all_gather": Kind.ALL_GATHER,
    "reduce_scatter": Kind.REDUCE_SCATTER,
    "alltoall": Kind.ALL_TO_ALL,
    "sendrecv": Kind.SEND_RECV,
}
_START = re.compile(r"# Collective test starting: (\w+)_perf")
_RANK = re.compile(r"#\s+Rank\s+\d+ .* on\s+(\S+) device")
_ROW = re.compile(r"\s*(\d+)\s+\d+\s+\w+\s+\w+\s+-?\d+\s+(\d+\.?\d*(?:e\+\d+)?)\s")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One row of a log, out of place."""

    log: str
    kind: Kind
    ranks: int
    node_gpus: int
    size: int
    time_us: float

    @property
    def collective(self) -> Collective:
        return Collective.of_size(self.kind, self.ranks, self.size)


def read_logs(folder: Path) -> list[Measurement]:
    """The rows of every .log and .txt file in `folder`."""
    if not folder.is_dir():
        raise HcclError(f"{folder} is not a folder; name the one that holds the logs")
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".log", ".txt"))
    if not (rows := [row for path in paths for row in _read_log(path)]):
        raise HcclError(f"{folder} holds no logs of nccl-tests")
    return rows


def _read_log(path: Path) -> list[Measurement]:
    rows: list[Measurement] = []
    test, hosts = "", Counter[str]()
    for number, line in enumerate(read_text(path, max_bytes=_MAX_FILE_BYTES).split("\n"), 1):
        if start := _START.match(line):
            test, hosts = start[1], Counter[str]()
        elif rank := _RANK.match(line):
            hosts[rank[1]] += 1
        elif hosts and (row := _ROW.match(line)) and int(row[1]):
            if not test:
                raise HcclError(
                    f"{path}, line {number}: the log does not name its collective; begin it with "
                    "a line such as '# Collective test starting: all_reduce_perf'"
                )
            if not float(row[2]):
                raise HcclError(f"{path}, line {number}: a time must be more than zero")
            if test not in _TESTS:
                continue
            rows.append(
                Measurement(
                    log=path.name,
                    kind=_TESTS[test],
                    ranks=hosts.total(),
                    node_gpus=max(hosts.values()),
                    size=int(row[1]),
                    time_us=float(row[2]),
                )
            )
    return rows
