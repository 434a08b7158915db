"""Adds to an exported engine a log of the instructions that its core runs, for simulation only."""

import re

from rtl.chip.chip import ENGINE_MODULE
from sim.host._firmware.executable import Executable
from sim.host._firmware.listing import disassemble

_END_OF_PROCESSOR = re.compile(r"^module \w+__processor \(.*?^(?=endmodule)", re.M | re.S)

# It watches the last stage of rtl/engine/core.py. An instruction that is paused or retried there
# runs again later. Each line is written a cycle late, when `_retired` has the instruction's result.
_TRACER = r"""`ifndef SYNTHESIS
  integer trace_file;
  reg [8*256-1:0] trace_name;
  reg [63:0] trace_cycle = 0;
  reg [31:0] trace_pc, trace_word, trace_address;
  reg trace_due = 0, trace_faults, trace_accesses, trace_has_value;
  wire trace_bad = core.\_m.op.illegal  | core.bad_address;
  initial begin
    $sformat(trace_name, "%m.trace");
    trace_file = $fopen(trace_name, "w");
  end
  always @(posedge core.clk) begin
    trace_cycle <= core.rst ? 0 : trace_cycle + 1;
    trace_due <= core._m_valid & ~core.rst & ~core.restart & ~core.pause
        & (trace_bad | ~(core.bus__valid & core.bus__retry));
    trace_pc <= core.\_m.pc ;
    trace_word <= code_ram[core.\_m.pc  >> 2];
    trace_address <= core._m_address;
    trace_faults <= trace_bad;
    trace_accesses <= core.\_m.op.loads  | core.\_m.op.stores ;
    trace_has_value <= core.\_m.op.writes  | core.\_m.op.stores ;
    if (trace_due) begin
      $fwrite(trace_file, "%0d\t0x%0h\t%h\t", trace_cycle - 1, trace_pc, trace_word);
      if (trace_faults) $fwrite(trace_file, "fault");
      else if (trace_has_value) $fwrite(trace_file, "0x%0h", core._retired);
      $fwrite(trace_file, "\t");
      if (trace_accesses) $fwrite(trace_file, "0x%0h", trace_address);
      case ({trace_pc, trace_word})
@CASES@
        default: $fwrite(trace_file, "\t\t\n");
      endcase
      $fflush(trace_file);
    end
  end
`endif
"""


def with_tracer(files: dict[str, str], firmware: Executable) -> dict[str, str]:
    """`firmware` is what the engine is built with, whose instructions the log explains."""
    name = f"{ENGINE_MODULE}.v"
    verilog, cases = files[name], (_case(firmware, pc) for pc in firmware.locations)
    (processor,) = _END_OF_PROCESSOR.finditer(verilog)
    tracer = _TRACER.replace("@CASES@", "\n".join(cases))
    return files | {name: verilog[: processor.end()] + tracer + verilog[processor.end() :]}


def _case(firmware: Executable, pc: int) -> str:
    word = firmware.word_at(pc)
    place = re.sub(r"[^\w .,:+-]", "_", firmware.describe(pc), flags=re.ASCII)  # names stay text
    text = rf"\t{disassemble(word, pc)}\t{place}\n"
    return f"""        64'h{pc:08x}_{word:08x}: $fwrite(trace_file, "{text}");"""
