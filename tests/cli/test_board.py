"""`mtia board`, on mock boards. It looks at none of this machine's serial ports."""

import json
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import serial
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from sim.hardware import LinkedBoard
from tests.compatibility.release import FOLDER as RELEASED
from tests.hardware.mock_boards import MockBoards

SYSTEM = "--system lab.toml"


@pytest.fixture(autouse=True)
def usb(monkeypatch):
    """The devices that seem to be plugged in."""
    monkeypatch.setattr(list_ports, "comports", lambda: devices)
    devices = []
    return devices


@pytest.fixture
def bench(mtia, usb, monkeypatch):
    """Two boards, the JTAG channel of one's bridge, a board that is silent, and a modem."""
    Path("lab.toml").write_text('base = "ecpix5"\nchip.clock_hz = 80e6\n')
    for name, product, location in (
        ("usb10", 0x6011, "1-2:1.2"),
        ("usb9", 0x6010, "1-1:1.1"),
        ("usb8", 0x6010, "1-1:1.0"),
        ("silent", 0x6010, None),
        ("modem", 1, "1-3"),
    ):
        usb.append(device := ListPortInfo(name, skip_link_detection=True))
        device.vid, device.pid, device.location = 0x0403, product, location
    with MockBoards(3) as bench:
        ports = dict(zip(("usb9", "usb10", "silent"), bench.ports, strict=True))
        ports["usb8"] = ports["silent"]
        ports["silent"].spoils = lambda *_: True
        monkeypatch.setattr(serial, "Serial", lambda device, *_, **__: ports[device])
        monkeypatch.setitem(LinkedBoard.__init__.__kwdefaults__, "clock", bench)
        yield bench


def test_list_shows_the_boards_that_answer(mtia, bench):
    bench.ports[1].registers[0x18] = 0
    listed = json.loads(mtia("board list --json").out)
    assert [(b["board"], b["system"], b["ethernet_fault"]) for b in listed["boards"]] == [
        ("usb9", "fpga", None),
        ("usb10", "fpga", "the Ethernet link of usb10 is down"),
    ]
    assert listed["warnings"] == [
        "silent does not answer; is the board on, and its bitstream loaded?"
    ]
    assert "80 MHz  512 MiB  up" in mtia("board list").out
    assert mtia("board list --port silent").status == 1


def test_self_test_passes_only_with_the_bitstreams_own_system(mtia, bench):
    passed = mtia(f"board self-test --port usb9 {SYSTEM}")
    assert (passed.status, passed.out.splitlines()[0]) == (0, "usb9: passed")
    failed = mtia("board self-test --json")
    assert failed.status == 1
    assert (
        "system ecpix5 has one at 75 MHz"
        in json.loads(failed.out)["boards"][1]["checks"][0]["detail"]
    )


def test_run_saves_the_sum_of_its_input(mtia, bench):
    rows = np.arange(2 * 333, dtype=np.int32).reshape(2, -1)
    np.save("in.npy", rows)
    ran = mtia(f"board run all_reduce {SYSTEM} --input in.npy --output out.npy --skew 20 --json")
    assert ran.status == 0, ran.err
    assert np.array_equal(np.load("out.npy"), [rows.sum(axis=0)] * 2)
    found = json.loads(ran.out)
    assert (found["wrong"], found["ranks"], found["counters"]["board.bad_frames"]) == (0, 2, 0)
    assert all(port.is_closed for port in bench.ports)


@pytest.mark.parametrize("line", ["self-test", "run all_reduce --size 1K", "bench gather -b 1K"])
def test_a_board_that_the_search_leaves_out_is_named(mtia, bench, line):
    bench.ports[1].spoils = lambda *_: True
    warnings = " ".join(json.loads(mtia(f"board {line} {SYSTEM} --json").out)["warnings"])
    assert "left out: usb10 does not answer" in warnings
    assert ("nothing crossed a network" in warnings) == (line != "self-test")


def test_a_port_that_is_in_use_is_said_to_be(mtia):
    ends = os.openpty()
    with serial.Serial(os.ttyname(ends[1]), exclusive=True) as held:
        ran = mtia(f"board self-test --port {held.port}")
    for end in ends:
        os.close(end)
    assert (ran.status, "another program has it open" in ran.err) == (2, True)


def test_bench_prints_a_row_for_each_size(mtia, bench):
    ran = mtia(f"board bench all_gather {SYSTEM} -b 1K -e 2K -f 2 -n 2 --placement out")
    assert ran.status == 0, ran.err
    assert "all_gather on 2 x lab, simulated board engine" in ran.out
    assert [line.split()[0] for line in ran.out.splitlines() if line[0] != "#"] == ["1024", "2048"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("run all_reduce", "found no board: no USB device"),
        ("self-test --port absent", "cannot use absent as a board's link"),
        ("self-test --port a --port a", "names one board twice"),
        ("self-test --port a --simulate 1", "only one of"),
        ("self-test --window a", "--window is REGISTERS,MEMORY"),
        ("self-test --system h100", "analytic baseline"),
        ("run all_reduce --port a --ranks 2", "2 ranks need as many boards, but there are only 1"),
        ("run all_reduce --port a --ranks 2 --rank 1", "needs a --generation"),
        ("run all_reduce --port a --rank 1 --generation 1", "--rank needs --ranks"),
        ("run all_reduce --port a --ranks 2 --rank 2 --generation 1", "from 0 to 1, not 2"),
        ("run all_reduce --port a --size 1G", "does not fit"),
        ("perftest --port a -n 5", "no meaning for the server"),
        ("perftest 127.0.0.1 --port a -s 9M", "from 1 to 8,388,608"),
        ("perftest --port a --ip 10.0.0", "--ip must be like"),
    ],
)
def test_bad_options_are_refused(mtia, line, complaint):
    ran = mtia(f"board {line}")
    assert ran.status == 2
    assert complaint in ran.err


def test_a_window_onto_something_else_is_left_as_it_was(mtia):
    Path("other").write_bytes(bytes(2 << 20))
    ran = mtia("board run barrier --window other@0x1000,other")
    assert (ran.status, "is not an open-mtia chip" in ran.err) == (1, True)
    assert not any(Path("other").read_bytes())


def record(gid="00:00:00:00:00:00:00:00:00:00:ff:ff:0a:00:00:02"):
    """As Debian's ib_write_bw sends it."""
    return f"0000:0000:000011:f2a8e6:000003c8:00007efea41ac000:{gid}:00000000:\0".encode()


GREETING = [b"6.06".ljust(16, b"\0"), struct.pack(">i", 4096), struct.pack(">i", 64), b"5\0"]


@pytest.mark.parametrize(
    ("options", "messages", "complaint"),
    [
        ("", [b"GET / HTTP/1.1\r\n"], "greets with 'GET / HTTP/1.1"),
        ("", GREETING, "broke off"),
        ("--ip 10.0.0.2", [*GREETING, record()], "the board and its peer both have the address"),
        ("", [*GREETING, record("fe:80" + ":00" * 14)], "the board has only IPv4"),
        ("", [*GREETING, record(), record()], "give that address with --peer-mac"),
        (
            "--peer-mac 02:00:00:00:00:09",
            [*GREETING, *[record()] * 4, struct.pack(">QQddd", 64, 5, 1, 1, 1), record()],
            "reports 320 bytes, but the board has stored only 0",
        ),
    ],
)
def test_perftest_says_what_is_wrong_with_its_client(
    mtia, bench, monkeypatch, options, messages, complaint
):
    def client(address):
        with socket.create_connection(address) as connection:
            connection.sendall(b"".join(messages))
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    def listen(address):
        assert address == ("127.0.0.1", 0)
        listener = create_server(address)
        pool.submit(client, listener.getsockname())
        return listener

    create_server = socket.create_server
    monkeypatch.setattr(socket, "create_server", listen)
    with ThreadPoolExecutor() as pool:
        ran = mtia(f"board perftest --port usb9 {SYSTEM} -p 0 {options}")
    assert ran.status == 1
    assert complaint in ran.err


def test_a_released_program_gets_its_addresses_from_the_system_of_its_image(mtia):
    Path("lab.toml").write_text(
        'base = "fpga"\nnetwork.addresses = [{rank = 0, ipv4 = "10.9.8.7"}]'
    )
    ran = mtia(f"image {RELEASED / 'fpga.hccl'} --rank 0 -o out {SYSTEM}")
    assert ran.status == 0, ran.err
    assert [0x40028, 0x0A09_0807] in json.loads(Path("out/image.json").read_text())["setup"]
