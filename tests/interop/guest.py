"""Linux under QEMU. Its only ties to the outside are two unnamed unix sockets."""

import ctypes
import select
import signal
import socket
import subprocess
from collections import deque

from sim.tools.process import ToolError
from tests.interop import debian

MAC, IPV4 = "02:00:00:00:00:02", "192.0.2.2"

_PATIENCE_S = 300  # only ends a test that has already failed
_LENGTH_BYTES = 4  # QEMU puts a length before each frame
_PR_SET_PDEATHSIG = 1
# The last two turn off checks that a busy host would trip.
_KERNEL_OPTIONS = "console=ttyS0 loglevel=1 panic=-1 no_timer_check nosoftlockup"


def _die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Guest:
    """`wait` moves what Linux sends into `frames`, and what agent.c says into `answers`."""

    def __init__(self):
        self.frames = deque()
        self.answers = deque()
        self._wire, far_wire = socket.socketpair()
        self._serial, far_serial = socket.socketpair()
        self._unread = {self._wire: b"", self._serial: b""}
        self._console = []
        with far_wire, far_serial:
            self._qemu = subprocess.Popen(
                [
                    *debian.qemu_command(),
                    *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
                    *("-accel", "tcg", "-cpu", "qemu64", "-m", "256"),
                    *("-append", f"{_KERNEL_OPTIONS} ADDRESS={IPV4}"),
                    *("-chardev", f"socket,id=console,fd={far_serial.fileno()}"),
                    *("-serial", "chardev:console"),
                    *("-netdev", f"socket,id=wire,fd={far_wire.fileno()}"),
                    *("-device", f"virtio-net-pci,netdev=wire,romfile=,mac={MAC}"),
                ],
                env=debian.qemu_environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=[far_wire.fileno(), far_serial.fileno()],
                preexec_fn=_die_with_parent,
            )
        while not self.answers:
            self.wait()
        (self.kernel,) = self.answers.popleft()

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._wire.close()
        self._serial.close()

    def command(self, name, *numbers):
        self._serial.sendall(" ".join([name, *(str(int(n)) for n in numbers), "\n"]).encode())

    def send(self, frame):
        self._wire.sendall(len(frame).to_bytes(_LENGTH_BYTES, "big") + frame)

    def wait(self):
        """Blocks until the guest has sent something, which may be part of a frame or answer."""
        if not self.poll(_PATIENCE_S):
            self._fail(f"has been silent for {_PATIENCE_S} s")

    def poll(self, seconds=0):
        """Takes what the guest has sent, and says whether there was anything."""
        ready, _, _ = select.select(list(self._unread), [], [], seconds)
        for source in ready:
            data = source.recv(1 << 20)
            if not data:
                self._fail("has stopped")
            split = self._split_frames if source is self._wire else self._split_lines
            self._unread[source] = split(self._unread[source] + data)
        return bool(ready)

    def _split_frames(self, data):
        while len(data) >= (end := _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "big")):
            self.frames.append(data[_LENGTH_BYTES:end])
            data = data[end:]
        return data

    def _split_lines(self, data):
        *lines, rest = data.split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            if line.split()[:1] == ["ok"]:
                self.answers.append(line.split()[1:])
            else:
                self._console.append(line)
        return rest

    def _fail(self, what):
        self._qemu.kill()
        raise ToolError("\n".join([f"the Linux guest {what}; its console says:", *self._console]))
