"""Boards whose chips are the RTL of the native harness, and whose other parts are Python.

They need no build of their own. The link and the DRAM are written here from their specifications,
with none of the driver's code. tests/board runs the driver against the real gateware.
"""

import struct
from binascii import crc_hqx

from hccl_compiler.system import ECPIX5, FPGA
from hccl_compiler.system_file import override_system
from rtl.spec.registers import CONTROL_BASE, nic_base, relocate
from sim.hardware import LinkedBoard
from sim.host import control, nic
from sim.host.bus import Block
from sim.native.cluster import NativeCluster

SYSTEM = override_system(ECPIX5, {"chip.clock_hz": FPGA.chip.clock_hz})
MODES = (0x0320, 0x0006, 0x0200, 0x0000)

_CHIP, _BOARD, _DRAM = 0x8000_0000, 0x8010_0000, 0x8010_1000
_READ, _WRITE, _FILL = range(3)
_LONGEST_SLEEP_CYCLES = 3000  # of a longer sleep, the chips see only this much


class Dram:
    """A DDR3 chip behind LiteDRAM's registers. `eyes` has each lane's good (bit slip, delay)s."""

    def __init__(self):
        self.eyes = [{(1, 2), (1, 3), (1, 4), (3, 7)}, {(0, 0), (2, 4), (2, 5), (2, 6), (2, 7)}]
        self.strobeless = set()
        """Settings at which the data is right, but no burst is seen."""
        self.commands = []
        self.settings = [[3, 5], [1, 1]]
        self._words, self._burst, self._is_open = {0: 1}, bytes(16), True

    def read(self, offset):
        return self._words.get(offset, 0)

    def write(self, offset, word):
        self._words[offset] = word
        if offset in (0x08, 0x28):
            self._command(phase=offset // 0x20)
        elif offset == 0x58:
            self._words[0x5C] = 0
        for lane, setting in enumerate(self.settings):
            if self.read(0x44) >> lane & 1 and 0x48 <= offset <= 0x54:
                which, modulus = (1, 8) if offset < 0x50 else (0, 4)
                setting[which] = (setting[which] + 1) % modulus if offset & 4 else 0

    def _command(self, phase):
        assert self.read(0) == 0b1110, "software must have the DRAM, out of reset and clocked"
        pins, address, bank = (self.read(0x20 * phase + at) for at in (0x04, 0x0C, 0x10))
        name = {0x0F: "MRS", 0x0B: "PRE", 0x09: "ACT", 0x03: "ZQ", 0x17: "WR", 0x25: "RD"}[pins]
        self.commands.append((name, bank, address))
        assert name == "PRE" or self._is_open == (name in ("WR", "RD"))
        self._is_open = name in ("ACT", "WR", "RD")
        if name == "WR" and phase == 1:
            self._burst = struct.pack("<4I", *map(self.read, (0x14, 0x18, 0x34, 0x38)))
        elif name == "RD" and phase == 0 and not self.read(0x44):
            burst = bytearray(self._burst)
            for lane, setting in enumerate(map(tuple, self.settings)):
                if setting not in self.eyes[lane] | self.strobeless:
                    burst[14 + lane] ^= 1
                self._words[0x5C] |= (setting not in self.strobeless) << lane
            self._words |= zip((0x1C, 0x20, 0x3C, 0x40), struct.unpack("<4I", burst), strict=True)


class Port:
    """Looks like pyserial's. `spoils(direction, packet)` says whether to flip a bit of a packet."""

    def __init__(self, bench, rank):
        self.timeout, self.dram, self.is_closed = None, Dram(), False
        self.spoils = lambda direction, packet: False
        self.dead_address_bits = 0
        self.registers = {0x00: 0x42524431, 0x08: 1 << 29, 0x18: 0b1101, 0x40: 0b10}
        self.registers |= zip(range(0x30, 0x40, 4), MODES, strict=True)
        self.requests, self.replies, self.bytes_written = [], b"", 0
        self._bench, self._rank = bench, rank

    @property
    def in_waiting(self):
        return len(self.replies)

    def write(self, data):
        self.bytes_written += len(data)
        for framed in filter(None, data.split(b"\xc0")):
            packet = framed.replace(b"\xdb\xdc", b"\xc0").replace(b"\xdb\xdd", b"\xdb")
            assert crc_hqx(packet[:-2], 0xFFFF).to_bytes(2, "big") == packet[-2:]
            if not self.spoils("request", packet):
                self.requests.append(packet[:-2])
        assert sum(map(len, self.requests)) <= 4000

    def read(self, size):
        self._bench.serve()
        if not self.replies:
            self._bench.sleep(self.timeout)
        data, self.replies = self.replies[:size], self.replies[size:]
        return data

    def close(self):
        self.is_closed = True

    def reset(self):
        """What a reset leaves, as far as registers can bring that about."""
        self.registers[0x14] = 0
        self._bench.cluster.run(self._reset_chip())

    async def serve(self):
        while self.requests:
            request = self.requests.pop(0)
            tag, operation, count, address = struct.unpack_from("<BBHI", request)
            data = request[8:] * (count if operation == _FILL else 1)
            assert address % 4 == 0
            assert len(data) == (0 if operation == _READ else 4 * count)
            if address < _CHIP:
                answer = self._access_memory(address, 4 * count, data)
            else:
                answer = await self._access_registers(address, count, data)
            reply = bytes([tag]) + (b"\1" if answer is None else answer + b"\0")
            crc = crc_hqx(reply, 0xFFFF) ^ self.spoils("reply", request)
            reply += crc.to_bytes(2, "big")
            framed = reply.replace(b"\xdb", b"\xdb\xdd").replace(b"\xc0", b"\xdb\xdc")
            self.replies += b"\xc0" + framed + b"\xc0"

    def _access_memory(self, address, length, data):
        if address + length > self.registers[0x08]:
            return None
        address &= ~self.dead_address_bits
        if data:
            self._bench.cluster.store(self._rank, address, data)
            return b""
        return self._bench.cluster.load(self._rank, address, length).tobytes()

    async def _access_registers(self, first, count, data):
        bus, found = self._bench.cluster.bus(self._rank), []
        words = struct.unpack(f"<{count}I", data) if data else [None] * count
        for address, word in zip(range(first, first + 4 * count, 4), words, strict=True):
            if address >= _DRAM and word is None:
                found.append(self.dram.read(address - _DRAM))
            elif address >= _DRAM:
                self.dram.write(address - _DRAM, word)
            elif address >= _BOARD and word is None:
                found.append(self.registers.get(address - _BOARD, 0))
            elif address == _BOARD + 0x10:
                await self._reset_chip()
            elif address >= _BOARD:
                self.registers[address - _BOARD] = word
            elif word is None:
                found.append(await bus.read(address - _CHIP))
            else:
                await bus.write(address - _CHIP, word)
        return struct.pack(f"<{len(found)}I", *found)

    async def _reset_chip(self):
        qps = [write for qp in range(SYSTEM.chip.nic.qps) for write in nic.reset_qp(qp)]
        await Block(self._bench.cluster.bus(self._rank)).apply(
            relocate(nic_base(0), qps) + relocate(CONTROL_BASE, [*control.abort(), (0x6C, 0)])
        )


class MockBoards:
    """It is also their clock. `on_sleep` is called whenever a host lets time pass."""

    def __init__(self, count, system=SYSTEM):
        self.cluster = NativeCluster(system, count, threads=1)
        self.ports = [Port(self, rank) for rank in range(count)]
        self.boards = [
            LinkedBoard(port, name=f"board {rank}", clock=self)
            for rank, port in enumerate(self.ports)
        ]
        self.on_sleep = lambda: None
        self._skipped_cycles = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cluster.close()

    def monotonic(self):
        return (self.cluster.cycle + self._skipped_cycles) / self.cluster.system.chip.clock_hz

    def sleep(self, seconds):
        cycles = self.cluster.system.cycles(seconds * 1e9)
        self.cluster.run(self.cluster.idle(min(cycles, _LONGEST_SLEEP_CYCLES)))
        self._skipped_cycles += max(cycles - _LONGEST_SLEEP_CYCLES, 0)
        self.on_sleep()

    def serve(self):
        self.cluster.run(self.cluster.together(port.serve() for port in self.ports))
