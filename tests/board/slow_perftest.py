"""Debian's unmodified ib_write_bw, on Soft-RoCE under QEMU, against a simulated board."""

import re

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from hccl_compiler.system import ECPIX5
from hccl_compiler.system_file import override_system
from rtl.spec.layout import unpack
from rtl.spec.nic_registers import NicRegisters, QpPolicy
from rtl.spec.registers import nic_base
from sim.board import SimulatedBoards, linked_boards
from sim.hardware._perftest import Perftest
from tests.interop.guest import Guest
from tests.interop.perftest_peer import LinuxPeer

ADDRESS, PORT, SIZE, ITERATIONS = "192.0.2.1", 18515, 65536, 20
SYSTEM = override_system(ECPIX5, {"network.addresses": [{"rank": 0, "ipv4": ADDRESS}]})
# -F keeps it from giving up when it cannot measure the emulated processor's clock.
IB_WRITE_BW = f"ib_write_bw -n {ITERATIONS} -u 22 -F"
_WRITE_FIRST, _RETH_BYTES = 0x06, 16


@pytest.fixture(scope="module")
def cabled():
    guest = Guest()
    with SimulatedBoards(1) as bench:
        (board,) = linked_boards(bench)
        board.clock = linux = LinuxPeer(guest, bench)
        yield board, linux
    guest.close()


@pytest.fixture
def ends(cabled):
    board, linux = cabled
    with Perftest(board, SYSTEM, generation=5) as perftest:
        # ib_write_bw would allow the board's ARP reply only a second of real time.
        linux.ask(f"start until ip neigh | grep -q lladdr; do ping -c 1 -W 1 {ADDRESS}; done; true")
        linux.finish()
        linux.frames_sent.clear()
        yield board, linux, perftest
        policy = unpack(QpPolicy, *board.read(nic_base(0), NicRegisters.QP_POLICY))
        assert policy["timeout"] == 14, "the board's ACK timer was on"


def reported_row(output):
    """The size, the iterations, and the average in MiB/s."""
    print(output)
    size, iterations, average = re.search(r"(?m)^ (\d+) +(\d+) +\S+ +(\S+)", output).groups()
    return int(size), int(iterations), float(average)


def test_the_board_writes_to_linux(ends):
    _, linux, perftest = ends
    linux.ask(f"start {IB_WRITE_BW}")
    linux.ask("dial", PORT)
    result = perftest.send(linux, SIZE, ITERATIONS)
    print(result.summary())

    average = pytest.approx(result.gbit_per_s * 1e9 / 8 / 2**20, abs=0.01)
    assert reported_row(linux.finish()) == (SIZE, ITERATIONS, average)
    assert result.counters["nic.tx_payload_bytes"] == SIZE * ITERATIONS
    acks = [frame[BTH] for frame in map(Ether, linux.frames_sent) if BTH in frame]
    assert acks[-1].payload.msn == ITERATIONS  # the messages that Linux has completed
    assert (result.mtu, result.warnings) == (1024, ())


def test_linux_writes_to_the_board(ends):
    board, linux, perftest = ends
    linux.ask("listen", PORT)
    linux.ask(f"start {IB_WRITE_BW} 127.0.0.1")
    result = perftest.receive(linux)
    print(result.summary())

    assert reported_row(linux.finish())[:2] == (SIZE, ITERATIONS)
    assert (result.size, result.iterations) == (SIZE, ITERATIONS)
    assert result.counters["nic.rx_payload_bytes"] == SIZE * ITERATIONS
    packets = [frame[BTH] for frame in map(Ether, linux.frames_sent) if BTH in frame]
    payloads = {packet.psn: bytes(packet.payload) for packet in packets}  # some may be repeats
    first = next(packet.psn for packet in packets if packet.opcode == _WRITE_FIRST)
    message = b"".join(payloads[(first + n) % 2**24] for n in range(SIZE // result.mtu))
    address, data = int.from_bytes(message[:8], "big"), message[_RETH_BYTES:]
    assert any(data)
    assert board.load(address, SIZE) == data
