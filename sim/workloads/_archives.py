"""Finds the traces in a file, folder or archive. Nothing is unpacked to disk."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any

from hccl_compiler.errors import HcclError

MAX_TRACE_BYTES = 512 << 20
"""For one trace, unpacked."""
MAX_TOTAL_BYTES = 8 << 30
"""For all that is read from one source, unpacked."""
MAX_FILES = 100_000
"""In one folder or archive, whether they are traces or not."""
MAX_SWELLING = 500
"""How many times its own size a file may unpack to. Traces shrink far less than this."""
FREE_BYTES = 64 << 20
"""A file may unpack to this much, however small it is."""

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_TRACE_SUFFIXES = tuple(
    f".{form}{packing}" for form in ("json", "et") for packing in ("", ".gz", ".bz2", ".xz")
)
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zip")
_PART_OF_ARCHIVE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, _ARCHIVE_SUFFIXES))})):(.+)")
_PIECE_BYTES = 1 << 20
_DAMAGE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
    *(RuntimeError, UnicodeDecodeError),  # zipfile's, for a password, a method or a name
)

Document = tuple[str, bytes]
"""A name fit for messages, and the contents."""


def holds_traces(path: Path) -> bool:
    """By its name or its first bytes. Anything else is taken for a table."""
    if not _exists(path):
        found = _PART_OF_ARCHIVE.match(str(path))
        return _exists(Path(found[1])) if found else bool(_with_prefix(path))
    if path.is_dir() or path.name.lower().endswith(_TRACE_SUFFIXES + _ARCHIVE_SUFFIXES):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    return head.lstrip().startswith((b"{", _ZIP_MAGIC, *_OPENERS)) or _is_tar(head)


def documents(paths: Sequence[Path]) -> Iterator[Document]:
    """A path may also be `ARCHIVE:PART`, or the `PREFIX` of Chakra's files `PREFIX.RANK.et`."""
    budget = _Budget(paths[0])
    for path in dict.fromkeys(paths):
        files, part = _files_at(path, budget)
        for file in files:
            with file.open("rb") as stream:
                budget.begin(file)
                try:
                    for name, raw in _in_file(str(file), stream, budget):
                        if part in name.removeprefix(str(file)):
                            yield name, raw
                except _DAMAGE as error:
                    raise HcclError(f"{file} is damaged or cut short: {error}") from None


def _files_at(path: Path, budget: "_Budget") -> tuple[list[Path], str]:
    """The files, and the text that the names of their members must have."""
    if not _exists(path):
        if found := _PART_OF_ARCHIVE.match(str(path)):
            return [Path(found[1])], found[2]
        groups = Path(f"{path}.json")
        return _with_prefix(path) + [groups] * _exists(groups), ""
    files = list(islice(path.rglob("*"), MAX_FILES + 1)) if path.is_dir() else [path]
    budget.count_files(len(files))
    traces = (
        f for f in files if f is path or (_is_trace(str(f.relative_to(path))) and f.is_file())
    )
    return sorted(traces), ""


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises for a name that is too long


def _with_prefix(path: Path) -> list[Path]:
    return sorted(map(Path, glob.glob(f"{glob.escape(str(path))}.[0-9]*.et")))  # noqa: PTH207


class _Budget:
    """What may still be unpacked, from the source and from the file that is being read."""

    def __init__(self, source: Path) -> None:
        self._source, self._left, self._files = source, MAX_TOTAL_BYTES, 0
        self._file, self._left_in_file = source, FREE_BYTES

    def begin(self, file: Path) -> None:
        self._file, self._left_in_file = file, max(FREE_BYTES, MAX_SWELLING * file.stat().st_size)

    def count_files(self, count: int) -> None:
        self._files += count
        if self._files > MAX_FILES:
            raise HcclError(f"{self._source} holds more than the limit of {MAX_FILES:,} files")

    def spend(self, count: int) -> None:
        self._left -= count
        self._left_in_file -= count
        if self._left < 0:
            raise HcclError(
                f"{self._source} unpacks to more than the limit of {MAX_TOTAL_BYTES:,} bytes"
            )
        if self._left_in_file < 0:
            raise HcclError(
                f"{self._file} unpacks to more than the limit of {MAX_SWELLING} times its size; "
                "if it does hold traces, unpack it first"
            )

    def require_small(self, name: str, size: int) -> None:
        if size > MAX_TRACE_BYTES:
            raise HcclError(f"{name} is larger than the limit of {MAX_TRACE_BYTES:,} bytes a trace")

    def read(self, name: str, stream: IO[bytes]) -> bytes:
        text = stream.read(min(MAX_TRACE_BYTES, self._left_in_file) + 1)
        self.require_small(name, len(text))
        self.spend(len(text))
        return text


class _BoundedHeader(tarfile.TarInfo):
    """tarfile reads the whole of a long name or a pax header into memory, however large."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (not self.isreg() and self.size > _PIECE_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # pyright: ignore[reportAttributeAccessIssue]


def _is_trace(name: str) -> bool:
    """Not a hidden one, such as macOS adds to archives, or Jupyter keeps a copy in."""
    is_hidden = any(part.startswith(".") and part != ".." for part in PurePath(name).parts)
    return name.lower().endswith(_TRACE_SUFFIXES) and not is_hidden


def _is_tar(head: bytes) -> bool:
    return head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET)


def _head(stream: IO[bytes]) -> bytes:
    head = stream.read(tarfile.BLOCKSIZE)
    stream.seek(0)
    return head


def _decompressed(stream: IO[bytes]) -> IO[bytes]:
    head = _head(stream)
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
    return opener(stream) if opener else stream


def _in_file(name: str, stream: IO[bytes], budget: _Budget) -> Iterator[Document]:
    if _head(stream).startswith(_ZIP_MAGIC):
        with zipfile.ZipFile(stream) as archive:
            budget.count_files(len(archive.infolist()))
            for member in archive.infolist():
                if _is_trace(member.filename):
                    budget.require_small(f"{name}:{member.filename}", member.file_size)
                    yield _member(f"{name}:{member.filename}", archive.open(member), budget)
    elif _is_tar(_head(stream := _decompressed(stream))):
        yield from _in_tar(name, stream, budget)
    else:
        yield name, budget.read(name, stream)


def _in_tar(name: str, stream: IO[bytes], budget: _Budget) -> Iterator[Document]:
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_BoundedHeader) as archive:
        for member in archive:
            budget.count_files(1)
            budget.spend(member.offset_data - member.offset)
            if member.isreg() and _is_trace(member.name) and (file := archive.extractfile(member)):
                budget.require_small(f"{name}:{member.name}", member.size)
                yield _member(f"{name}:{member.name}", file, budget)
            else:
                budget.spend(member.size)
        # tarfile takes a bad header for the end, and stops short of the compressor's checksum.
        stream.seek(archive.offset)
        padding = 0
        while piece := stream.read(_PIECE_BYTES):
            budget.spend(len(piece))
            padding += len(piece)
            if piece.strip(b"\0"):
                raise tarfile.ReadError("a header is unreadable")
        if padding < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("the end is missing")


def _member(name: str, stream: IO[bytes], budget: _Budget) -> Document:
    packed = io.BytesIO(budget.read(name, stream))
    unpacked = _decompressed(packed)
    return name, packed.getvalue() if unpacked is packed else budget.read(name, unpacked)
