"""A chip whose registers and memory are in the host's address space, as with PCIe or on an SoC."""

import mmap
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike

from hccl_compiler._printable import printable
from hccl_compiler.errors import HcclError
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.registers import ADDRESS_BITS, CONTROL_BASE, WORD_BYTES, RegisterWrite
from sim.hardware._board import Board


class MappedBoard(Board):
    """`registers` and `memory` are files to map, such as a PCIe device's resources or /dev/mem.

    The chip's first register lies at `register_offset` in the first file. Its memory address 0
    lies at `memory_offset` in the second, of which only what a program uses need exist.
    """

    def __init__(
        self,
        registers: str | PathLike[str],
        memory: str | PathLike[str],
        *,
        register_offset: int = 0,
        memory_offset: int = 0,
    ) -> None:
        place = f"@{register_offset:#x}" if register_offset else ""
        super().__init__(printable(os.fspath(registers)) + place)
        with ExitStack() as stack:
            register_file = _File(stack, registers, register_offset)
            self._registers = stack.enter_context(register_file.words(0, 1 << ADDRESS_BITS))
            self._memory = _File(stack, memory, memory_offset)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def read_words(self, addresses: Sequence[int]) -> list[int]:
        return [self._registers[address // WORD_BYTES] for address in addresses]

    def post(self, writes: Sequence[RegisterWrite]) -> None:
        for address, word in writes:
            self._registers[address // WORD_BYTES] = word

    def flush(self) -> None:
        """A read cannot overtake the writes that a bus has posted."""
        self.read(CONTROL_BASE, ControlRegisters.STATE)

    def store_aligned(self, address: int, data: bytes) -> None:
        with self._memory.words(address, len(data)) as words:
            for index, word in enumerate(memoryview(data).cast("I")):
                words[index] = word
            _ = words[-1]  # as in `flush`

    def load_aligned(self, address: int, length: int) -> bytes:
        with self._memory.words(address, length) as words:
            return array("I", iter(words)).tobytes()


class _File:
    def __init__(self, stack: ExitStack, path: str | PathLike[str], offset: int) -> None:
        self._name, self._offset = printable(os.fspath(path)), offset
        if not 0 <= offset < 1 << 63 or offset % WORD_BYTES:
            raise HcclError(
                f"the offset in {self._name} must be a multiple of {WORD_BYTES} from 0 to below "
                f"2^63, not {offset:#x}"
            )
        try:  # O_SYNC makes a mapping of /dev/mem uncached
            self._descriptor = os.open(path, os.O_RDWR | os.O_SYNC)
        except OSError as error:
            raise HcclError(f"cannot open {self._name}: {error.strerror}") from None
        stack.callback(os.close, self._descriptor)

    @contextmanager
    def words(self, address: int, length: int) -> Iterator[memoryview]:
        """A view in which each item is one access of 32 bits.

        Take them one by one: a bulk copy makes unaligned accesses, which fault on an Arm SoC.
        """
        start = self._offset + address
        skipped = start % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(self._descriptor, skipped + length, offset=start - skipped)
        except (OSError, ValueError, OverflowError) as error:
            raise HcclError(
                f"cannot map {length:,} bytes at {start:#x} of {self._name}: {error}"
            ) from None
        with pages, memoryview(pages) as whole, whole[skipped:].cast("I") as words:
            yield words
