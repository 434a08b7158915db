"""A system: the chip, its memory and the network between chips. docs/systems.md is its manual."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from hccl_compiler._addresses import NicAddresses, parse_addresses
from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from rtl.spec import config
from rtl.spec.config import ChipConfig
from rtl.spec.nic_registers import MIN_MTU
from rtl.spec.wire import PACKET_OVERHEAD_BYTES

MAX_RANKS = 4096

# These are far beyond any real system, yet safe for the arithmetic of every engine.
_LATENCY_NS = (0.001, 1e9)
_RATE = (0.001, 1e9)
"""In GB/s for a memory, and in Gb/s for a link."""
_MAX_ADDRESS = 1 << 63
_MAX_SWITCH_BUFFER_BYTES = 1 << 50
_MAX_RACK_SIZE = 10**9
_MAX_NAME_CHARACTERS = 1000
_MAX_SPINES = 512
_MAX_QPS_PER_CONNECTION = 64
_MAX_HASH_SEED = (1 << 63) - 1
_ROUTINGS = ("spray", "ecmp")
_MAX_ACK_TIMEOUT_US = 8_796_093_022  # 4.096 us << 31, the longest that a QP has
_MAX_WATCHDOG_CYCLES = (1 << 32) - 1


def _require_range(name: str, value: float, least: float, most: float) -> None:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be positive, not {value}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {int(most):,}, not {value}")


def _failures(name: str, rows: Any, limits: dict[str, int]) -> tuple[tuple[int, ...], ...]:
    """`rows` in order, and each once. `limits` has the bound of each column, by its name."""
    form = f"a list of [{', '.join(limits)}], such as [{[0] * len(limits)}]"
    try:
        table = {tuple(map(operator.index, row)) for row in rows}
    except TypeError:
        raise ValueError(f"{name} must be {form}, not {quoted(rows)}") from None
    for row in sorted(table):
        if len(row) != len(limits):
            raise ValueError(f"{name} must be {form}, but it has {quoted(list(row))}")
        for (column, limit), value in zip(limits.items(), row, strict=True):
            if not 0 <= value < limit:
                known = f"they count from 0 to {limit - 1}" if limit else "there are none"
                raise ValueError(f"{name} names {column} {quoted(value)}, but {known}")
    return tuple(sorted(table))


def _of_site(default: Any) -> Any:
    """A setting of a real network. It changes how a chip is set up, but binds no program."""
    return field(default=default, repr=False, metadata={"is_of_site": True})


@dataclass(frozen=True, kw_only=True)
class MemoryTier:
    base: int
    bytes: int
    latency_ns: float
    gb_per_s: float
    duplex: bool
    """Whether reads and writes each have `gb_per_s`, or share it."""

    def __post_init__(self) -> None:
        _require_range("memory.bytes", self.bytes, 1, _MAX_ADDRESS)
        _require_range("memory.latency_ns", self.latency_ns, *_LATENCY_NS)
        _require_range("memory.gb_per_s", self.gb_per_s, *_RATE)
        if self.base < 0 or self.base % 4096 or self.end > _MAX_ADDRESS:
            raise ValueError("memory.base must be a multiple of 4096, and the tier end below 2^63")

    @property
    def end(self) -> int:
        return self.base + self.bytes


@dataclass(frozen=True, kw_only=True)
class Memory:
    sram: MemoryTier = MemoryTier(
        base=1 << 32, bytes=192_000_000, latency_ns=40, gb_per_s=5700, duplex=True
    )
    hbm: MemoryTier = MemoryTier(
        base=1 << 40, bytes=216_000_000_000, latency_ns=150, gb_per_s=6100 * 0.91, duplex=False
    )

    def __post_init__(self) -> None:
        if self.sram.base < self.hbm.end and self.hbm.base < self.sram.end:
            raise ValueError("memory.sram and memory.hbm overlap")


@dataclass(frozen=True, kw_only=True)
class Network:
    """NIC k of every chip joins switch plane k. The scale-up NICs come first, then the scale-out
    ones; any others are spare. A scale-up plane ends at the rack, and so does a spare's."""

    link_gbit_per_s: float = 800
    scale_up_nics: int = 1
    scale_out_nics: int = 0
    scale_up_latency_ns: float = 1000
    scale_out_latency_ns: float = 2500
    switch_buffer_bytes: int = 1_000_000
    rack_size: int = MAX_RANKS
    """Ranks fill racks in order, so the last rack may be smaller."""
    spines: int = field(default=0, repr=False)
    """Of each scale-out plane. A rack's leaf has an uplink to each. 0 is one ideal switch."""
    uplink_gbit_per_s: float = field(default=400, repr=False)
    routing: str = field(default="spray", repr=False)
    hash_seed: int = field(default=1, repr=False)
    qps_per_connection: int = field(default=1, repr=False)
    """In a collective that spans racks, over how many QPs the compiler spreads each transfer."""
    failed_uplinks: tuple[tuple[int, int, int], ...] = field(default=(), repr=False)
    """Rack, scale-out plane and spine."""
    failed_nics: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    """Rank and NIC."""
    has_own_uplinks: bool = field(
        default=False, repr=False, compare=False, metadata={"is_derived": True}
    )
    """Whether an override has set `spines` or their rate, where others inherit their preset's."""

    mtu: int | None = _of_site(None)
    """The most payload that a packet carries. Unset, it is the most that the NIC can."""
    pfc: bool = _of_site(True)
    ack_timeout_us: float | None = _of_site(None)
    """Unset, the driver works it out. 0 turns the timer off."""
    retry_forever: bool = _of_site(False)
    """For chips that are launched before their peers are set up. The watchdog still ends a run."""
    watchdog_ms: float | None = _of_site(None)
    """Unset, the driver works it out. 0 is no limit."""
    direct_cable: bool = _of_site(False)
    """Two chips are cabled to each other, with no switch."""
    frame_fifos: bool = _of_site(False)
    """Each NIC has frame FIFOs between it and its MAC, which delay a pause."""
    addresses: tuple[NicAddresses, ...] = _of_site(())

    def __post_init__(self) -> None:
        _require_range("network.link_gbit_per_s", self.link_gbit_per_s, *_RATE)
        _require_range("network.scale_up_latency_ns", self.scale_up_latency_ns, *_LATENCY_NS)
        _require_range("network.scale_out_latency_ns", self.scale_out_latency_ns, *_LATENCY_NS)
        _require_range(
            "network.switch_buffer_bytes", self.switch_buffer_bytes, 1, _MAX_SWITCH_BUFFER_BYTES
        )
        _require_range("network.rack_size", self.rack_size, 1, _MAX_RACK_SIZE)
        if min(self.scale_up_nics, self.scale_out_nics) < 0 or self.nics == 0:
            raise ValueError("network needs at least one scale-up or scale-out NIC")
        self._check_fabric()
        self._check_site()

    def _check_site(self) -> None:
        if self.ack_timeout_us is not None and not 0 <= self.ack_timeout_us <= _MAX_ACK_TIMEOUT_US:
            raise ValueError(
                f"network.ack_timeout_us must be from 0 to {_MAX_ACK_TIMEOUT_US:,}, "
                f"not {self.ack_timeout_us}"
            )
        object.__setattr__(self, "addresses", parse_addresses("network.addresses", self.addresses))
        if self.direct_cable and any(row.gateway_mac for row in self.addresses):
            raise ValueError(
                "network.addresses has a gateway_mac, but a direct cable has no router; "
                "set network.direct_cable = false"
            )

    def _check_fabric(self) -> None:
        if not 0 <= self.spines <= _MAX_SPINES:
            raise ValueError(f"network.spines must be from 0 to {_MAX_SPINES}, not {self.spines}")
        _require_range("network.uplink_gbit_per_s", self.uplink_gbit_per_s, *_RATE)
        _require_range(
            "network.qps_per_connection", self.qps_per_connection, 1, _MAX_QPS_PER_CONNECTION
        )
        if not 0 <= self.hash_seed <= _MAX_HASH_SEED:
            raise ValueError(f"network.hash_seed must be from 0 to 2^63 - 1, not {self.hash_seed}")
        if (routing := self.routing.lower()) not in _ROUTINGS:
            raise ValueError(
                f"network.routing must be {' or '.join(_ROUTINGS)}, "
                f"not {quoted(self.routing)}{suggestion(routing, _ROUTINGS)}"
            )
        uplink = {"rack": MAX_RANKS, "plane": self.scale_out_nics, "spine": self.spines}
        nic = {"rank": MAX_RANKS, "nic": _MAX_ADDRESS}  # `System` knows the chip's NICs
        for name, value in (
            ("routing", routing),
            ("failed_uplinks", _failures("network.failed_uplinks", self.failed_uplinks, uplink)),
            ("failed_nics", _failures("network.failed_nics", self.failed_nics, nic)),
        ):
            object.__setattr__(self, name, value)

    @property
    def nics(self) -> int:
        """The NICs of a chip that are in use."""
        return self.scale_up_nics + self.scale_out_nics

    def is_scale_up(self, nic: int) -> bool:
        return not self.scale_up_nics <= nic < self.nics

    def latency_ns(self, nic: int) -> float:
        """One way, from NIC to NIC through the switch."""
        return self.scale_up_latency_ns if self.is_scale_up(nic) else self.scale_out_latency_ns


@dataclass(frozen=True, kw_only=True)
class System:
    name: str
    chip: ChipConfig = field(default_factory=ChipConfig)
    memory: Memory = field(default_factory=Memory)
    network: Network = field(default_factory=Network)

    def __post_init__(self) -> None:
        if len(self.name) > _MAX_NAME_CHARACTERS:
            raise ValueError(f"name must have at most {_MAX_NAME_CHARACTERS:,} characters")
        if self.network.nics > self.chip.nics:
            raise ValueError(
                f"the network uses {self.network.nics} NICs, but the chip has {self.chip.nics}"
            )
        if self.network.switch_buffer_bytes < (least := 2 * self.chip.nic.mtu):
            raise ValueError(f"network.switch_buffer_bytes must be at least {least}, twice the MTU")
        if (last := max((nic for _, nic in self.network.failed_nics), default=0)) >= self.chip.nics:
            raise ValueError(
                f"network.failed_nics names nic {last}, "
                f"but they count from 0 to {self.chip.nics - 1}"
            )
        self._check_site()

    def _check_site(self) -> None:
        network, chip = self.network, self.chip
        if not MIN_MTU <= self.mtu <= chip.nic.mtu or self.mtu & (self.mtu - 1):
            raise ValueError(
                f"network.mtu must be a power of two from {MIN_MTU} to {chip.nic.mtu:,}, "
                f"not {self.mtu}; it counts only payload, so an Ethernet MTU of 1,500 allows 1,024"
            )
        longest_ms = _MAX_WATCHDOG_CYCLES * 1000 // chip.clock_hz
        if network.watchdog_ms is not None and not 0 <= network.watchdog_ms <= longest_ms:
            raise ValueError(
                f"network.watchdog_ms must be from 0 to {longest_ms:,}, not {network.watchdog_ms}; "
                "the watchdog counts 32 bits of cycles"
            )
        for row in network.addresses:
            if row.rank >= MAX_RANKS or row.nic >= chip.nics:
                raise ValueError(
                    f"network.addresses names NIC {row.nic} of rank {row.rank}, but NICs count "
                    f"from 0 to {chip.nics - 1}, and ranks to {MAX_RANKS - 1:,}"
                )

    @property
    def mtu(self) -> int:
        """The payload of a full packet."""
        return self.chip.nic.mtu if self.network.mtu is None else self.network.mtu

    @property
    def cabled_nics(self) -> int:
        """The NICs of a chip that a program may use. Spares join them once any NIC has failed."""
        return self.chip.nics if self.network.failed_nics else self.network.nics

    def cycles(self, nanoseconds: float) -> int:
        return round(nanoseconds * self.chip.clock_hz / 1e9)

    @property
    def link_payload_gb_per_s(self) -> float:
        """The most payload that one link can carry."""
        return self.network.link_gbit_per_s / 8 * self.mtu / (self.mtu + PACKET_OVERHEAD_BYTES)


SLICE = System(name="slice", chip=config.SLICE)

MTIA300 = System(
    name="mtia300",
    chip=config.MTIA300,
    network=Network(scale_up_nics=8, scale_out_nics=2, rack_size=16, spines=40),
)

FPGA = System(
    name="fpga",
    chip=config.FPGA,
    memory=Memory(
        sram=MemoryTier(base=0, bytes=1 << 20, latency_ns=50, gb_per_s=1.28, duplex=True),
        hbm=MemoryTier(base=1 << 30, bytes=1 << 30, latency_ns=250, gb_per_s=3.2, duplex=False),
    ),
    network=Network(link_gbit_per_s=5),
)

_DRAM = MemoryTier(base=0, bytes=1 << 20, latency_ns=400, gb_per_s=0.45, duplex=False)

ECPIX5 = System(
    name="ecpix5",
    chip=replace(config.FPGA, clock_hz=75_000_000),
    # The board has no SRAM, so the first MiB of its DRAM stands in.
    memory=Memory(sram=_DRAM, hbm=replace(_DRAM, base=_DRAM.end, bytes=511 << 20)),
    network=Network(
        link_gbit_per_s=1,
        scale_up_latency_ns=1500,
        watchdog_ms=30_000,
        direct_cable=True,
        frame_fifos=True,
    ),
)

PRESETS = {system.name: system for system in (SLICE, MTIA300, FPGA, ECPIX5)}
