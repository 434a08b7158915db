"""The .hccl file. docs/program-files.md specifies it."""

import dataclasses
import hashlib
import json
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from hccl_compiler import verifier
from hccl_compiler._chip_streams import (
    as_released,
    has_fpga_chip,
    with_site_of,
    with_streams,
    with_streams_of,
)
from hccl_compiler._files import write_whole
from hccl_compiler._printable import printable
from hccl_compiler.errors import HcclError
from hccl_compiler.program import (
    CONNECTION_DTYPE,
    DEPENDENCY_DTYPE,
    MAX_WQES,
    PACKET_DTYPE,
    SUBGRAPH_DTYPE,
    Buffer,
    Operation,
    Program,
    Region,
    Task,
    TaskFunction,
    Tensor,
)
from hccl_compiler.system import FPGA, MAX_RANKS, PRESETS, SLICE, System
from rtl.spec.wqe import WQE_DTYPE

VERSION = 2
_TABLES_OF_VERSION = {1: 3, 2: 5}
"""Version 1 lacks the last tables and some keys of the header, whose defaults mean what it did."""

_MAGIC = b"\x89HCCL\r\n\x1a"  # as in PNG, a transfer in text mode changes it
_PREAMBLE = struct.Struct("<8sII")  # magic, version and header bytes
_ROWS = np.dtype("<u8")  # follows the preamble, for each table
_TABLES = {
    "subgraphs": SUBGRAPH_DTYPE,
    "connections": CONNECTION_DTYPE,
    "wqes": WQE_DTYPE,
    "packets": PACKET_DTYPE,
    "dependencies": DEPENDENCY_DTYPE,
}
_MAX_HEADER_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


@with_config(ConfigDict(extra="forbid", val_json_bytes="hex"))
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Header:
    system: System
    ranks: int
    operations: tuple[Operation, ...]
    buffers: tuple[Buffer, ...]
    regions: tuple[Region, ...]
    code_address: int
    launch_counter: int | None = None
    streams: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = ()
    tensors: tuple[Tensor, ...] = ()


def save_program(program: Program, path: str | PathLike[str]) -> None:
    """Writes the file whole or not at all. The same program always gives the same bytes."""
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(_Header)}
    header = json.dumps(fields, default=_plain, separators=(",", ":")).encode()
    tables = [np.ascontiguousarray(getattr(program, name)) for name in _TABLES]
    rows = [len(table) for table in tables]
    _check_sizes(len(header), rows)
    parts = [_PREAMBLE.pack(_MAGIC, VERSION, len(header)), np.array(rows, _ROWS).tobytes(), header]
    parts += [table.view(np.uint8).data for table in tables]
    write_whole(path, [*parts, _digest(parts)])


def load_program(
    path: str | PathLike[str],
    *,
    system: System | None = None,
    verify: bool = True,
    functions: Mapping[str, TaskFunction] | None = None,
) -> Program:
    """Raises `HcclError` if the file is damaged or newer, was not built for `system` (if one is
    given), or fails the verifier. `functions` are those that its tasks name. The program takes
    from `system` the settings of a real network, such as its addresses."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise HcclError("it is not a regular file")
        with Path(path).open("rb") as file:
            program, version = _read(file)
        if system is not None:
            program = with_site_of(with_streams_of(program, system), system)
            wanted = as_released(system, program) if version == 1 else system
            _require_same_system(program.system, wanted)
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from None
    except HcclError as error:
        raise HcclError(f"cannot load {path}: {error}") from None
    if verify:
        verifier.verify(program)
    return dataclasses.replace(program, functions=dict(functions or {}))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    if dataclasses.is_dataclass(value):
        # A field that equality ignores has no bearing on a program.
        stored = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: getattr(value, name) for name in stored}
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _digest(parts: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _check_sizes(header_bytes: int, rows: list[int]) -> None:
    if header_bytes > _MAX_HEADER_BYTES:
        raise HcclError(f"a header of {header_bytes:,} bytes is over {_MAX_HEADER_BYTES:,}")
    for name, count in zip(_TABLES, rows, strict=False):
        if count > MAX_WQES:
            raise HcclError(f"{count:,} {name} are over the limit of {MAX_WQES:,}")


def _read(file: BinaryIO) -> tuple[Program, int]:
    """Gives the version of the file too."""
    preamble = file.read(_PREAMBLE.size)
    if not preamble or not _MAGIC.startswith(preamble[: len(_MAGIC)]):
        raise HcclError("it is not a .hccl program" if preamble else "the file is empty")
    _, version, header_bytes = _PREAMBLE.unpack(_at_least(preamble, _PREAMBLE.size))
    if version not in _TABLES_OF_VERSION:
        advice = "it is newer, so upgrade open-mtia" if version > VERSION else "it is corrupt"
        raise HcclError(f"its format is version {version}, not {VERSION}: {advice}")
    rows_bytes = _TABLES_OF_VERSION[version] * _ROWS.itemsize
    preamble = _at_least(preamble + file.read(rows_bytes), _PREAMBLE.size + rows_bytes)
    rows: list[int] = np.frombuffer(preamble, _ROWS, offset=_PREAMBLE.size).tolist()
    _check_sizes(header_bytes, rows)
    sizes = [count * dtype.itemsize for count, dtype in zip(rows, _TABLES.values(), strict=False)]
    expected = len(preamble) + header_bytes + sum(sizes) + _DIGEST_BYTES
    actual = os.fstat(file.fileno()).st_size
    if actual != expected:
        fault = "cut short or corrupt" if actual < expected else "corrupt"
        raise HcclError(f"the file is {fault}: it has {actual:,} bytes, not {expected:,}")

    header = file.read(header_bytes)
    raw = [np.fromfile(file, np.uint8, size) for size in sizes]
    if file.read() != _digest([preamble, header, *raw]):
        raise HcclError("the file is corrupt: its checksum is wrong")
    fields = vars(_parse(header))
    fields |= {name: data.view(_TABLES[name]) for name, data in zip(_TABLES, raw, strict=False)}
    program = Program(**fields)
    _check_structure(program)
    if version == 1:  # it needs one stream, and runs on the chip that its preset has today
        system = program.system
        preset = FPGA if has_fpga_chip(system) else PRESETS.get(system.name, SLICE)
        program = with_streams(program, preset.chip.streams)
    return program, version


def _at_least(start: bytes, size: int) -> bytes:
    if len(start) < size:
        raise HcclError(f"the file is cut short, at {len(start)} bytes")
    return start


def _parse(header: bytes) -> _Header:
    try:
        return TypeAdapter(_Header).validate_json(header, strict=True)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = printable(".".join(map(str, first["loc"])))
        raise HcclError(
            f"its header is invalid{where and f' at {where}'}: {first['msg']}"
        ) from None


def _check_structure(program: Program) -> None:
    """Enough that a program can be listed. The verifier checks the rest."""
    if not 1 <= program.ranks <= MAX_RANKS:
        raise HcclError(f"a program has 1 to {MAX_RANKS} ranks, not {program.ranks}")
    if not 0 <= (program.launch_counter or 0) < 1 << 63:
        raise HcclError(f"its launch counter is at {program.launch_counter}, which is no address")
    subgraphs, connections = program.subgraphs, program.connections
    ends: NDArray[np.uint64] = np.cumsum(subgraphs["count"], dtype=np.uint64)
    total = ends[-1:].sum()
    if total != len(program.wqes) or (subgraphs["first"] + subgraphs["count"] != ends).any():
        raise HcclError("its subgraphs do not tile its WQEs")
    if (np.diff(subgraphs["rank"].astype(np.int64)) < 0).any():
        raise HcclError("its subgraphs are not in order of rank")
    for ranks in (subgraphs["rank"], connections["rank"], connections["peer"]):
        if ranks.max(initial=0) >= program.ranks:
            raise HcclError(f"it names rank {ranks.max()}, but has only {program.ranks} ranks")
    for operation in program.operations:
        collective = operation.collective
        collective.validate()
        if max(collective.group) >= program.ranks:
            raise HcclError(f"it names rank {max(collective.group)}, but has {program.ranks} ranks")
        if not len(operation.inputs) == len(operation.outputs) == collective.members:
            raise HcclError(f"its {collective.kind} lacks an input and an output for each member")


def _require_same_system(built_for: System, wanted: System) -> None:
    for (key, old), (_, new) in zip(_settings(built_for), _settings(wanted), strict=True):
        if key != "name" and old != new:
            raise HcclError(
                f"it was built for {printable(built_for.name)}, where {key} is {old}, "
                f"but in {printable(wanted.name)} it is {new}; compile it again"
            )


def _settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in _plain(section).items():
        if dataclasses.is_dataclass(value):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
