"""A board as perftest's client. A script stands in for the server's TCP, and a chip for its NIC.

tests/board/slow_perftest.py has the real program at the other end.
"""

import io
import struct
from types import SimpleNamespace

import pytest

from rtl.spec.registers import nic_base, relocate
from sim.hardware._perftest import Perftest
from sim.host import nic, setup
from sim.host.diagnosis import DeviceFault
from tests.hardware.mock_boards import SYSTEM, MockBoards

ROOM, TARGET, RKEY = 2000, 0x1000, 0x3C8
_GID = "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:00:00"
_RECORD = f"0000:0000:000100:f2a8e6:{RKEY:08x}:{TARGET:016x}:{_GID}:02:00000000:\0".encode()
_SERVER = b"6.10".ljust(16, b"\0") + struct.pack(">ii", 4096, 64) + b"2\0"  # an MTU of 512
_SERVER += _RECORD * 4 + bytes(40) + _RECORD


def send(size):
    """Gives the result, all that the client said, and the server's buffer."""
    said = io.BytesIO()
    connection = SimpleNamespace(
        settimeout=lambda _: None, sendall=said.write, recv=io.BytesIO(_SERVER).read
    )
    with MockBoards(2) as bench:
        client, server = bench.boards
        peer = {"peer_mac": "02:00:00:00:00:00", "peer_ipv4": "10.0.0.1", "peer_qpn": 0x100}
        qp = nic.connect_qp(0, **peer, mtu=512) + nic.register_region(RKEY, TARGET, ROOM)
        server.write(setup.port_writes(SYSTEM, 1) + relocate(nic_base(0), qp))
        server.store(TARGET, b"\1" * ROOM)
        with Perftest(client, SYSTEM, peer_mac="02:00:00:00:00:01", generation=0) as perftest:
            return perftest.send(connection, size, 5), said.getvalue(), server.load(TARGET, ROOM)


def test_the_board_writes_to_the_servers_buffer_and_reports_its_rate():
    result, said, stored = send(1500)
    assert stored == bytes(1500) + b"\1" * 500
    assert (result.mtu, result.counters["nic.tx_packets"]) == (512, 5 * 3)
    assert result.warnings == ("The peer is perftest 6.10; only 6.06 was tested.",)
    assert 0.5 < result.gbit_per_s < 512 / (512 + 82)
    assert said[:26] == b"6.06".ljust(16, b"\0") + struct.pack(">ii", 4096, 64) + b"3\0"
    assert said[26:134].endswith(f":{_GID}:01:00000000:\0".encode())
    size, iterations, _, mib_per_s, _ = struct.unpack(">QQddd", said[-148:-108])
    assert (size, iterations, mib_per_s * 2**20 * 8) == (
        1500,
        5,
        pytest.approx(result.gbit_per_s * 1e9),
    )


def test_a_server_with_a_smaller_size_is_named_as_the_cause():
    with pytest.raises(DeviceFault, match="REMOTE_ACCESS_ERROR") as raised:
        send(ROOM + 1)
    assert raised.value.__notes__ == ["was ib_write_bw given -s 2001, or more?"]
