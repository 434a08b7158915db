"""The Verilog of a chip or a block, with the files that tools want beside it."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from amaranth.lib import wiring

from hccl_compiler._chip_streams import has_fpga_chip
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from rtl.board._full_axi import WithFullAxi
from rtl.board._mac_ports import WithMacPorts
from rtl.chip.chip import ENGINE_MODULE, Chip
from rtl.chip.chiplet import NIC_MODULE
from rtl.chip.merged import MergedChip
from rtl.chip.standalone import Standalone
from rtl.common.replicate import mark_used
from rtl.engine.engine import MessageEngine
from rtl.engine.link import Launch, Subgraph
from rtl.export.ports import standard_ports
from rtl.nic.nic import Nic
from rtl.nmc.nmc import Nmc
from rtl.spec import control_registers, engine_registers, nic_registers, registers, work, wqe
from rtl.spec.c_header import c_header
from rtl.spec.config import ChipConfig
from rtl.spec.task import GridTask, TaskDone
from sim.fpga._example import example_files
from sim.tools.sources import verilog_files
from sim.tools.verilator import _waivers_for

TOPS = {None: "mtia", "nmc": "mtia_nmc", "engine": "mtia_engine_axil", "nic": "mtia_nic_axil"}
"""The top module of the chip, and of each block alone."""

_MAX_ROUND_TRIP_BYTES = 4 << 20
_DECLARATIONS = (
    *(control_registers.ControlRegisters, control_registers.RunState),
    *(control_registers.FaultReport, control_registers.StreamState, control_registers.StreamReport),
    *(engine_registers.EngineRegisters, engine_registers.CoreCommand),
    *(engine_registers.RamWrite, engine_registers.QueuedSubgraph),
    *(nic_registers.NicRegisters, nic_registers.QpState, nic_registers.QpCommand),
    *(nic_registers.QpPolicy, nic_registers.QpStatus, nic_registers.PfcControl),
    *(work.Status, work.Tag, work.Verb, work.WorkRequest, work.Completion),
    *(work.RoutedRequest, work.Outcome, work.Reduction, wqe.DType, wqe.ReduceOp, Subgraph),
    *(Launch, GridTask, TaskDone),
)
_EXTENDED_LAYOUTS = {
    "extended_work_request": work.ExtendedWorkRequest,
    "extended_routed_request": work.ExtendedRoutedRequest,
    "extended_reduction": work.ExtendedReduction,
}
_GRID_PORT = """
/* This chip has a grid port. All its signals are synchronous to clk.
 *
 *   grid_tasks_valid    out  A task is on offer. It stays so, unchanged, until it is taken.
 *   grid_tasks_ready    in   The grid takes it in this cycle.
 *   grid_tasks_payload  out  MTIA_GRID_TASK. A stream has at most one task outstanding.
 *   grid_done_valid     in   A task has ended, and its writes are in memory. Always accepted.
 *   grid_done_payload   in   MTIA_TASK_DONE. `failed` ends the run with TASK_FAILED.
 *   grid_cancel         out  An abort waits. End tasks early, but still take and report each one.
 */
"""


def bundle(
    system: System,
    block: str | None = None,
    *,
    merged: bool | None = None,
    extended: bool = False,
    grid: bool = False,
    mac_error: bool = False,
    frame_fifos: bool = False,
    full_axi: bool = False,
) -> dict[str, str]:
    """The text of each file, by name. `merged` overrules the system's choice of memory ports.

    `extended` gives a block the wider ports that it has within a chip. `grid` gives the chip a port
    for compute tasks. `mac_error` gives each NIC an input that drops a bad frame. `frame_fifos`
    does too, and puts its frames on its MAC's clocks. `full_axi` adds the optional AXI signals.
    """
    design = _exported(system, block, merged, extended, grid, mac_error, frame_fifos, full_axi)
    top, config = TOPS[block], system.chip
    sources = verilog_files(design, top)
    return sources | {
        f"{top}.f": "".join(f"{name}\n" for name in sources),
        f"{top}.vlt": _waivers_for(sources),
        f"{top}.sdc": _clocks(system, design),
        f"{top}.core": _core(top, list(sources)),
        "mtia_registers.h": _header(config) + (_GRID_PORT if grid else ""),
    }


def _bench_files(system: System, block: str | None = None, **options: Any) -> dict[str, bytes]:
    """An example testbench for what `bundle` gives with the same arguments."""
    if block:
        raise HcclError("only the whole chip has an example testbench")
    design = _exported(system, block, **options)
    mac_clock_hz = _mac_clock_hz(system) if options.get("frame_fifos") else None
    return example_files(system, list(standard_ports(design)), mac_clock_hz=mac_clock_hz)


def _exported(
    system: System,
    block: str | None,
    merged: bool | None = None,
    extended: bool = False,
    grid: bool = False,
    mac_error: bool = False,
    frame_fifos: bool = False,
    full_axi: bool = False,
) -> wiring.Component:
    if block not in TOPS:
        raise HcclError(f"there is no block {block!r}; choose nmc, engine or nic")
    if block and merged:
        raise HcclError("only the whole chip can have its memory ports merged")
    if extended and not block:
        raise HcclError("only a block can be extended; the whole chip's blocks always are")
    if grid and block:
        raise HcclError("only the whole chip can have a grid port")
    if (mac_error or frame_fifos) and block not in (None, "nic"):
        raise HcclError("only the whole chip and the NIC have ports for a MAC")
    if merged is None:
        merged = merged_by_default(system)
    round_trip_bytes = _round_trip_bytes(system) if frame_fifos else None

    def with_mac_ports(inner: wiring.Component) -> wiring.Component:
        mark_used(inner)  # a testbench needs only the ports, and elaborates nothing
        if not (mac_error or frame_fifos):
            return inner
        return WithMacPorts(inner, system.chip.nic, round_trip_bytes=round_trip_bytes)

    design = _design(system.chip, block, merged, extended, grid, frame_fifos, with_mac_ports)
    mark_used(design)
    if full_axi:
        mark_used(design := WithFullAxi(design))
    return design


def _round_trip_bytes(system: System) -> float:
    network = system.network
    latency_ns = max(map(network.latency_ns, range(network.nics)))
    carried = 2 * latency_ns * network.link_gbit_per_s / 8
    if carried > _MAX_ROUND_TRIP_BYTES:
        raise HcclError(
            f"a frame FIFO holds what the link carries in a round trip, up to "
            f"{_MAX_ROUND_TRIP_BYTES:,} bytes, but this network's carries {carried:,.0f}"
        )
    return carried


def _mac_clock_hz(system: System) -> float:
    """That of a MAC which is as wide as the NIC, and just fills the link."""
    return system.network.link_gbit_per_s * 1e9 / (8 * system.chip.nic.width)


def _clocks(system: System, design: wiring.Component) -> str:
    macs = [port.name for port in standard_ports(design) if port.name.endswith("x_clk")]
    own_ns, mac_ns = 1e9 / system.chip.clock_hz, 1e9 / _mac_clock_hz(system)
    lines = [
        f"create_clock -name {name} -period {period:.3f} [get_ports {name}]"
        for name, period in [("clk", own_ns), *((name, mac_ns) for name in macs)]
    ]
    # A FIFO's pointers stand still while they cross, but must arrive before the flag beside them.
    for name in macs:
        for ends in (("clk", name), (name, "clk")):
            path = "-from [get_clocks {}] -to [get_clocks {}]".format(*ends)
            lines += [f"set_max_delay {min(own_ns, mac_ns):.3f} {path}"]
            lines += [f"set_false_path -hold {path}"]
    return "".join(f"{line}\n" for line in lines)


def merged_by_default(system: System) -> bool:
    """What the system chooses. If it does not, whether it has `fpga`'s chip."""
    if system.chip.merged_memory_ports is not None:
        return system.chip.merged_memory_ports
    return has_fpga_chip(system)


def _design(
    config: ChipConfig,
    block: str | None,
    merged: bool,
    extended: bool,
    grid: bool,
    pause_input: bool = False,
    with_mac_ports: Callable[[wiring.Component], wiring.Component] = lambda inner: inner,
) -> wiring.Component:
    if block == "nmc":
        return Nmc(config.nmc, extended=extended)
    if block == "engine":
        return Standalone(MessageEngine(config, extended=extended), ENGINE_MODULE)
    if block == "nic":
        nic = Nic(config.nic, clock_hz=config.clock_hz, extended=extended, pause_input=pause_input)
        return Standalone(with_mac_ports(nic), NIC_MODULE)
    chip = (MergedChip if merged else Chip)(config, grid=grid, pause_input=pause_input)
    return with_mac_ports(chip)


def _header(config: ChipConfig) -> str:
    constants = {
        "clock_hz": config.clock_hz,
        "engines": config.engines,
        "nics": config.nics,
        "streams": config.streams,
        "control_base": registers.CONTROL_BASE,
        "engine_base": registers.engine_base(0),
        "nic_base": registers.nic_base(0),
        "block_bytes": registers.BLOCK_BYTES,
    }
    return c_header(
        "registers", _DECLARATIONS, constants, prefix="mtia_", layouts=_EXTENDED_LAYOUTS
    )


def _core(top: str, sources: list[str]) -> str:
    files = "".join(f"      - {name}\n" for name in sources)
    return f"""CAPI=2:
name: open-mtia:rtl:{top}:{version("open-mtia")}
filesets:
  rtl:
    file_type: verilogSource-2005
    files:
{files}  waivers:
    file_type: vlt
    files: [{top}.vlt]
  clock:
    file_type: SDC
    files: [{top}.sdc]
targets:
  default:
    filesets: ["tool_verilator ? (waivers)", rtl]
    toplevel: {top}
  out_of_context:
    filesets: [rtl, clock]
    toplevel: {top}
"""
