"""The ends of a port of frames, whether or not it has `tready` and a mark for bad frames."""

from collections import deque

from sim.testbench.bench import Driven


class Sender:
    """Drives `s_axis_{name}`, with noise wherever the port's signals have no meaning."""

    def __init__(self, bench, name, *, error=None, waits=True, gaps=0.0):
        prefix = f"s_axis_{name}_t"
        self.gaps, self.is_paused = gaps, lambda: False
        self.width = len(bench.dut[prefix + "keep"])
        self._bench, self._beats, self._in_frame = bench, deque(), False
        self._valid = Driven(bench.dut[prefix + "valid"])
        self._ready = bench.dut[prefix + "ready"] if waits else None
        names = [prefix + "data", prefix + "keep", prefix + "last", *([error] if error else [])]
        self._fields = [Driven(bench.dut[name]) for name in names]
        bench.each_cycle(self._step)

    @property
    def idle(self):
        return not self._beats and not self._valid.value

    def send(self, frame, *, is_bad=False):
        random = self._bench.random
        for at in range(0, len(frame), self.width):
            part, is_last = frame[at : at + self.width], at + self.width >= len(frame)
            data = int.from_bytes(part + random.randbytes(self.width - len(part)), "little")
            error = is_bad if is_last else random.getrandbits(1)
            self._beats.append((data, (1 << len(part)) - 1, is_last, error))

    def _step(self):
        if self._valid.value and self._ready is not None and not self._ready.value:
            return
        may_send = self._beats and (self._in_frame or not self.is_paused())
        if may_send and not self._bench.chance(self.gaps):
            beat = self._beats.popleft()
            self._in_frame = not beat[2]
            self._drive(beat, valid=1)
        elif self._valid.value:
            widths = (8 * self.width, self.width, 1, 1)
            self._drive(map(self._bench.random.getrandbits, widths), valid=0)

    def _drive(self, beat, *, valid):
        self._valid.set(valid)
        for field, value in zip(self._fields, beat, strict=False):  # there may be no error input
            field.set(value)


class Receiver:
    """Adds the frames of `m_axis_{name}` to `frames`, and fails the test if one has a gap."""

    def __init__(self, bench, name, frames, *, waits=True, stall=0.0):
        prefix = f"m_axis_{name}_t"
        self.stall = stall
        self._bench, self._frames, self._partial = bench, frames, b""
        self._valid, self._data, self._keep, self._last = (
            bench.dut[prefix + part] for part in ("valid", "data", "keep", "last")
        )
        self._ready = Driven(bench.dut[prefix + "ready"]) if waits else None
        bench.each_cycle(self._step)

    def _step(self):
        if not self._valid.value:
            assert not self._partial, "a gap within a frame"
        elif self._ready is None or self._ready.value:
            data = int(self._data.value).to_bytes(len(self._keep), "little")
            self._partial += data[: int(self._keep.value).bit_count()]
            if self._last.value:
                self._frames.append(self._partial)
                self._partial = b""
        if self._ready is not None:
            self._ready.set(not self._bench.chance(self.stall))
