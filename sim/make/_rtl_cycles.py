"""Times programs on the RTL, and keeps the answers, as work on the model asks for them often."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from itertools import groupby
from pathlib import Path

import sim
from hccl_compiler.program import Program
from sim.native.library import _rtl_sources
from sim.native.session import RtlSession
from sim.tools.cache import cached, digest
from sim.tools.files import replacing

_HARNESS_SOURCES = ("native/*.py", "native/src/*", "fabric/*.py", "host/*.py")


def cached_file() -> Path:
    """A file for `rtl_cycles`. It is a new one once the chip, its harness or its driver changes."""
    root = Path(sim.__file__).parent
    harness = [path for pattern in _HARNESS_SOURCES for path in sorted(root.glob(pattern))]
    sources = [path.read_bytes() for path in (*_rtl_sources(), *harness)]
    return cached("rtl-cycles", sources, lambda _folder: None) / "cycles.json"


def rtl_cycles(programs: Sequence[Program], kept: Path | None = None) -> Iterator[int]:
    """Runs each program, unless the file `kept` has its result from an earlier call."""
    known: dict[str, int] = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for (system, ranks), group in groupby(programs, lambda each: (each.system, each.ranks)):
        with ExitStack() as stack:
            session = None
            for program in group:
                if (key := _key(program)) not in known:
                    session = session or stack.enter_context(RtlSession(system, ranks))
                    known[key] = session.run(program, check=False).cycles or 0
                    if kept:
                        with replacing(kept) as draft:
                            draft.write_text(json.dumps(known))
                yield known[key]


def _key(program: Program) -> str:
    tables = (program.wqes, program.subgraphs, program.connections)
    tables += (program.packets, program.dependencies)
    rest = (astuple(program.system), program.ranks, program.tasks)
    return digest([repr(rest), *(table.tobytes() for table in tables)])
