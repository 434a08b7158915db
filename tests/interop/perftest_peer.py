"""Linux at the far end of a simulated board's cable, with its TCP relayed through agent.c."""

from sim.testbench.ethernet import MIN_FRAME_BYTES

_STEP_S = 20e-6
_QUIET_S = 200e-6  # longer than the board takes to answer a frame
_BYTE_S = 8e-9
_FRAMING_BYTES = 24


class LinuxPeer:
    """It serves as the driver's socket, and as the board's clock, so frames move in every wait.

    While the host waits for TCP and the cable is quiet, simulated time stands still.
    """

    def __init__(self, guest, bench):
        self.frames_sent, self.frames_received = [], []
        self._guest, self._bench, self._quiet_at = guest, bench, 0

    def ask(self, command, *numbers):
        guest = self._guest
        guest.command(command, *numbers)
        while not guest.answers:
            if guest.frames or self.monotonic() < self._quiet_at:
                self.sleep(_STEP_S)
            else:
                guest.wait()
        return guest.answers.popleft()

    def finish(self):
        """The output of the program that was started, which must succeed."""
        printed, status = self.ask("finish")
        output = bytes.fromhex(printed[1:]).decode()
        assert status == "0", output
        return output

    def monotonic(self):
        return self._bench.monotonic()

    def sleep(self, seconds):
        for _ in range(max(1, round(seconds / _STEP_S))):
            self._carry_frames()
            self._bench.sleep(_STEP_S)
        self._carry_frames()

    def settimeout(self, _seconds):
        """The guest's own patience ends a test that hangs."""

    def sendall(self, data):
        self.ask("tell", len(data), *data)

    def recv(self, size):
        return bytes.fromhex(self.ask("hear", size)[0][1:])

    def _carry_frames(self):
        guest, board = self._guest, self._bench[0]
        for frame in board.take_frames():
            self.frames_received.append(frame)
            guest.send(frame)
        guest.poll()
        while guest.frames:
            self.frames_sent.append(frame := guest.frames.popleft().ljust(MIN_FRAME_BYTES, b"\0"))
            board.send_frame(frame)
            self._quiet_at = max(self._quiet_at, self.monotonic() + _QUIET_S)
            self._quiet_at += (len(frame) + _FRAMING_BYTES) * _BYTE_S
