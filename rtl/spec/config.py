"""The parameters that shape a chip's Verilog. Defaults are those of the `slice` system."""

from dataclasses import dataclass, field

from rtl.spec.wqe import WQE_BYTES

__all__ = [
    "CONTROL_WIDTH",
    "FPGA",
    "MAX_WINDOW",
    "MTIA300",
    "SLICE",
    "ChipConfig",
    "EngineConfig",
    "NicConfig",
    "NmcConfig",
]

MAX_WINDOW = 256
"""The most WQEs that one subgraph may have in flight."""

MAX_OPERANDS = 32
"""The most operands that any chip's REDUCE may have."""

MAX_STREAMS = 8

CONTROL_WIDTH = 8
"""Bytes a beat on the memory ports that carry descriptors and flags, never payload."""


def _require_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")


def _require_power_of_two(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high or value & (value - 1):
        raise ValueError(f"{name} must be a power of two from {low} to {high}, not {value}")


@dataclass(frozen=True, kw_only=True)
class NmcConfig:
    width: int = 128
    """Bytes a cycle for each operand."""
    read_buffer_beats: int = 512
    """Reads in flight for each operand. Full rate needs more than the memory latency in cycles."""
    queue_depth: int = 16
    """REDUCE WQEs that the NMC accepts before the oldest has completed."""
    operands: int = field(default=MAX_OPERANDS, repr=False)
    """The most that one REDUCE may have. With 2, every addition rounds, as on the real chip."""

    def __post_init__(self) -> None:
        _require_power_of_two("nmc.width", self.width, 8, 128)
        _require_power_of_two("nmc.read_buffer_beats", self.read_buffer_beats, 32, 4096)
        _require_power_of_two("nmc.queue_depth", self.queue_depth, 2, 64)
        _require_range("nmc.operands", self.operands, 2, MAX_OPERANDS)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    context_ram_bytes: int = 256 * 1024
    """Half holds the firmware and its state, and half the prefetched WQEs."""
    subgraph_slots: int = 64

    def __post_init__(self) -> None:
        _require_power_of_two("engine.context_ram_bytes", self.context_ram_bytes, 1 << 15, 1 << 18)
        _require_power_of_two("engine.subgraph_slots", self.subgraph_slots, 1, 64)
        if self.prefetch_wqes < 32:
            raise ValueError(
                f"engine.subgraph_slots of {self.subgraph_slots} needs at least "
                f"{self.subgraph_slots * 64 * WQE_BYTES} bytes of context RAM"
            )

    @property
    def prefetch_wqes(self) -> int:
        """WQEs that context RAM can hold for each subgraph."""
        return self.context_ram_bytes // 2 // self.subgraph_slots // WQE_BYTES


@dataclass(frozen=True, kw_only=True)
class NicConfig:
    width: int = 64
    """Bytes a beat, on the memory port and on the Ethernet port."""
    qps: int = 128
    work_requests: int = 1536
    """Outstanding work requests, in one pool that all QPs share."""
    regions: int = 16
    mtu: int = 4096
    """The largest payload of a packet. A QP may be set to less."""
    rx_buffer_bytes: int = 256 * 1024
    """Must cover a round trip to the switch, which is how long PFC takes to act."""
    tx_buffer_bytes: int = 32 * 1024
    """Payload read ahead of the wire. Full rate needs the memory latency, plus two packets."""

    def __post_init__(self) -> None:
        _require_power_of_two("nic.width", self.width, 8, 64)
        _require_power_of_two("nic.qps", self.qps, 2, 4096)
        _require_range("nic.work_requests", self.work_requests, 16, 65536)
        _require_power_of_two("nic.regions", self.regions, 2, 256)
        _require_power_of_two("nic.mtu", self.mtu, 256, 4096)
        _require_power_of_two("nic.rx_buffer_bytes", self.rx_buffer_bytes, 4 * self.mtu, 1 << 22)
        _require_power_of_two("nic.tx_buffer_bytes", self.tx_buffer_bytes, 4 * self.mtu, 1 << 20)


@dataclass(frozen=True, kw_only=True)
class ChipConfig:
    clock_hz: int = 1_900_000_000
    engines: int = 1
    chiplets: int = 1
    nics_per_chiplet: int = 1
    engine: EngineConfig = field(default_factory=EngineConfig)
    nmc: NmcConfig = field(default_factory=NmcConfig)
    nic: NicConfig = field(default_factory=NicConfig)
    streams: int = field(default=4, repr=False)
    """Runs of work packets that the control block can execute side by side."""
    merged_memory_ports: bool | None = field(default=None, compare=False, repr=False)
    """Whether the exported Verilog has one memory port. Unset, only `fpga`'s own chip has.

    No program or simulation depends on it, so chips that differ only in this are equal.
    """

    def __post_init__(self) -> None:
        _require_range("clock_hz", self.clock_hz, 10_000_000, 4_000_000_000)
        _require_range("engines", self.engines, 1, 32)
        _require_range("streams", self.streams, 1, MAX_STREAMS)
        _require_range("chiplets", self.chiplets, 1, 4)
        _require_range("nics_per_chiplet", self.nics_per_chiplet, 1, 8)
        if self.engine_credits < 16:
            raise ValueError(
                f"nic.work_requests must be at least 16 for each of {self.engines} engines"
            )

    @property
    def nics(self) -> int:
        return self.chiplets * self.nics_per_chiplet

    @property
    def engine_credits(self) -> int:
        """WQEs that one engine may have in flight, over all its subgraphs.

        Every NIC has room for that many from every engine at once, and the completion queue for
        all their completions, so one credit reserves both doorbell and completion space.
        """
        return min(self.nic.work_requests // self.engines, 1536)


SLICE = ChipConfig()

MTIA300 = ChipConfig(
    engines=16,
    chiplets=2,
    nics_per_chiplet=6,
    nic=NicConfig(qps=1024, work_requests=24576, rx_buffer_bytes=512 * 1024),
)

FPGA = ChipConfig(
    clock_hz=80_000_000,
    streams=1,
    engine=EngineConfig(context_ram_bytes=32 * 1024, subgraph_slots=8),
    nmc=NmcConfig(width=16, read_buffer_beats=64, queue_depth=4),
    nic=NicConfig(
        width=8,
        qps=16,
        work_requests=256,
        regions=8,
        mtu=1024,
        rx_buffer_bytes=16 * 1024,
        tx_buffer_bytes=4 * 1024,
    ),
)
