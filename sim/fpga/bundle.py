"""The Verilog of a chip or a block, with the files that tools want beside it."""

from importlib.metadata import version

from amaranth.lib import wiring

from hccl_compiler._chip_streams import has_fpga_chip
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from rtl.chip.chip import ENGINE_MODULE, Chip
from rtl.chip.chiplet import NIC_MODULE
from rtl.chip.merged import MergedChip
from rtl.chip.standalone import Standalone
from rtl.engine.engine import MessageEngine
from rtl.engine.link import Launch, Subgraph
from rtl.nic.nic import Nic
from rtl.nmc.nmc import Nmc
from rtl.spec import control_registers, engine_registers, nic_registers, registers, work, wqe
from rtl.spec.c_header import c_header
from rtl.spec.config import ChipConfig
from rtl.spec.task import GridTask, TaskDone
from sim.tools.sources import verilog_files
from sim.tools.verilator import control_file

TOPS = {None: "mtia", "nmc": "mtia_nmc", "engine": "mtia_engine_axil", "nic": "mtia_nic_axil"}
"""The top module of the chip, and of each block alone."""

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
) -> dict[str, str]:
    """The text of each file, by name. `merged` overrules the system's choice of memory ports.

    `extended` gives a block the wider ports that it has within a chip. `grid` gives the chip a port
    for compute tasks.
    """
    if block not in TOPS:
        raise HcclError(f"there is no block {block!r}; choose nmc, engine or nic")
    if block and merged:
        raise HcclError("only the whole chip can have its memory ports merged")
    if extended and not block:
        raise HcclError("only a block can be extended; the whole chip's blocks always are")
    if grid and block:
        raise HcclError("only the whole chip can have a grid port")
    if merged is None:
        merged = merged_by_default(system)
    top, config = TOPS[block], system.chip
    sources = verilog_files(_design(config, block, merged, extended, grid), top)
    return sources | {
        f"{top}.f": "".join(f"{name}\n" for name in sources),
        f"{top}.vlt": control_file(),
        f"{top}.sdc": f"create_clock -name clk -period {1e9 / config.clock_hz:.3f} "
        "[get_ports clk]\n",
        f"{top}.core": _core(top, list(sources)),
        "mtia_registers.h": _header(config) + (_GRID_PORT if grid else ""),
    }


def merged_by_default(system: System) -> bool:
    """What the system chooses. If it does not, whether it has `fpga`'s chip."""
    if system.chip.merged_memory_ports is not None:
        return system.chip.merged_memory_ports
    return has_fpga_chip(system)


def _design(
    config: ChipConfig, block: str | None, merged: bool, extended: bool, grid: bool
) -> wiring.Component:
    if block == "nmc":
        return Nmc(config.nmc, extended=extended)
    if block == "engine":
        return Standalone(MessageEngine(config, extended=extended), ENGINE_MODULE)
    if block == "nic":
        nic = Nic(config.nic, clock_hz=config.clock_hz, extended=extended)
        return Standalone(nic, NIC_MODULE)
    return (MergedChip if merged else Chip)(config, grid=grid)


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
