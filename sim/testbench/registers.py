"""The host's side of a block's register bus, and of a chip's AXI4-Lite port."""

from collections import deque

from cocotb.triggers import Lock

from rtl.common.buses import AxiResponse, RegisterRequest, RegisterResponse
from rtl.spec.layout import pack, unpack
from sim.host.bus import BusError
from sim.testbench.bench import Bench, Driven
from sim.testbench.streams import ChannelSink, ChannelSource

__all__ = ["AxiLitePort", "RegisterPort"]


class RegisterPort:
    """A `sim.host.bus.Bus` on the design's `RegisterBus` member `name`."""

    def __init__(self, bench: Bench, name: str = "registers") -> None:
        self._bench = bench
        self._valid = Driven(bench.dut[f"{name}_request_valid"])
        self._request = Driven(bench.dut[f"{name}_request"])
        self._response_valid = bench.dut[f"{name}_response_valid"]
        self._response = bench.dut[f"{name}_response"]
        self._unsent: int | None = None
        self._answer: int | None = None
        self._lock = Lock()
        bench.each_cycle(self._step)

    async def read(self, address: int) -> int:
        return await self._access(address, write=0)

    async def write(self, address: int, word: int) -> None:
        await self._access(address, write=1, data=word)

    async def _access(self, address: int, **fields: int) -> int:
        async with self._lock:
            self._unsent, self._answer = pack(RegisterRequest, address=address, **fields), None
            await self._bench.until(lambda: self._answer is not None)
            response = unpack(RegisterResponse, self._answer or 0)
        if response["error"]:
            raise BusError(f"the access to register {address:#x} was refused")
        return response["data"]

    def _step(self) -> None:
        if self._valid.value:  # a block must not rely on the request beyond its cycle
            self._request.set(self._request.value ^ (1 << RegisterRequest.as_shape().size) - 1)
        self._valid.set(self._unsent is not None)
        if self._unsent is not None:
            self._request.set(self._unsent)
            self._unsent = None
        elif self._lock.locked() and self._response_valid.value:
            self._answer = int(self._response.value)


class AxiLitePort:
    """A `sim.host.bus.Bus` on the design's `AxiLite` member `name`.

    `accesses` has the cycle in which each access ended.
    """

    def __init__(self, bench: Bench, name: str = "host", *, stall: float = 0) -> None:
        self.accesses: list[int] = []
        self._bench = bench
        self._answers: deque[tuple[int, int]] = deque()
        self._lock = Lock()
        prefix = f"s_axil_{name}_"
        self._aw = ChannelSource(bench, f"{prefix}aw", ["addr"], stall=stall)
        self._w = ChannelSource(bench, f"{prefix}w", ["data", "strb"], stall=stall)
        self._ar = ChannelSource(bench, f"{prefix}ar", ["addr"], stall=stall)
        ChannelSink(bench, f"{prefix}b", ["resp"], self._take, stall=stall)
        ChannelSink(bench, f"{prefix}r", ["resp", "data"], self._take, stall=stall)

    async def read(self, address: int) -> int:
        async with self._lock:
            self._ar.queue.append((address,))
            return await self._answer(address)

    async def write(self, address: int, word: int) -> None:
        async with self._lock:
            self._aw.queue.append((address,))
            self._w.queue.append((word, 0b1111))
            await self._answer(address)

    def _take(self, response: int, data: int = 0) -> None:
        self._answers.append((response, data))
        self.accesses.append(self._bench.cycle)

    async def _answer(self, address: int) -> int:
        await self._bench.until(lambda: self._answers)
        response, data = self._answers.popleft()
        if response != AxiResponse.OKAY.value:
            raise BusError(f"the access to register {address:#x} was refused")
        return data
