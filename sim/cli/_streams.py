"""Keeps a command going when its standard output or standard error fails."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


class GuardedStream:
    """A text stream whose writes never raise, so that the command still saves its files.

    `failure` is the first error. From then on text goes to `spare`, unless the reader has merely
    left, as `head` does.
    """

    def __init__(self, stream: TextIO | None, spare: "GuardedStream | None" = None) -> None:
        self._stream, self._spare = stream, spare
        self.failure: OSError | None = None

    @property
    def reader_left(self) -> bool:
        return isinstance(self.failure, BrokenPipeError)

    def write(self, text: str) -> int:
        if self._stream is not None and self.failure is None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except UnicodeEncodeError as error:
                self.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
                return len(text)
            except OSError as error:
                self.failure = error
                _discard(self._stream)
        if self.failure and self._spare and not self.reader_left:
            self._spare.write(text)
        return len(text)

    def flush(self) -> None:
        """Each write has flushed already."""

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Guards both streams, and gives standard output."""
    before = sys.stdout, sys.stderr
    sys.stderr = errors = GuardedStream(sys.stderr)
    sys.stdout = output = GuardedStream(sys.stdout, spare=errors)
    try:
        yield output
    finally:
        sys.stdout, sys.stderr = before


def reader_left() -> bool:
    """Whether standard output is a pipe that nobody reads any more."""
    return getattr(sys.stdout, "reader_left", False)


def _discard(stream: TextIO) -> None:
    """Or Python would try again, as it exits, to write what the stream still holds."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
