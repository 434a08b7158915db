"""Turns a circuit into an and-inverter graph with Yosys, and asks ABC whether outputs can rise."""

import re

from amaranth import Cat, ClockDomain, Module, Signal
from amaranth.back import rtlil
from amaranth.hdl import Fragment

from sim.tools.process import ToolError, run_logged
from sim.tools.yosys import yosys_programs
from tests.formal.hierarchy import signals_of, walk

CPU_SECONDS = 120
"""For one question. None needs a fifth of this."""

# A reset leaves any value in RAMs, and in the registers that it does not reach. The circuit starts
# so. A later reset can only lead back to such a state, so `rst` need never rise.
_AFTER_RESET = """\
read_rtlil circuit.il
proc -norom -noopt
delete t:$meminit_v2
setattr -unset init a:has_no_reset
flatten
opt_expr t:$*div* t:$*mod* t:$mul
opt_expr -keepdc
opt_clean
memory_collect
memory_map
techmap
setundef -anyseq
dffunmap
aigmap
opt_clean
write_aiger -zinit -map reset.aim reset.aig
"""
_IN_ANY_STATE = """\
setattr -unset init
write_aiger -zinit -map any.aim any.aig
"""
_SCRIPTS = {"reset": _AFTER_RESET, "any": _AFTER_RESET + _IN_ANY_STATE}
_EXHAUSTED = "Explored all reachable states"


class Circuit:
    """`design` with `inputs` free in every cycle.

    Each question is about some of `outputs`, which it names by their indices.
    """

    def __init__(self, design, inputs, outputs, folder):
        self._folder = folder
        m = Module()
        m.domains.sync = domain = ClockDomain()
        m.submodules.proof = design
        gathered = Signal(len(outputs), name="outputs")
        m.d.comb += [gathered.eq(Cat(outputs)), domain.rst.eq(0)]
        top = Fragment.get(m, None)
        for _, part in walk(top):
            for signal in signals_of(part):
                if signal.reset_less:
                    signal.attrs["has_no_reset"] = 1
        text, _ = rtlil.convert_fragment(top, [domain.clk, *inputs, gathered], emit_src=False)
        (folder / "circuit.il").write_text(text)
        self._yosys(_SCRIPTS["any"])

    def ever_rises(self, outputs):
        """One that can rise at some time after a reset, or None."""
        answer = self._ask("reset", outputs, "scorr; dc2; pdr")
        return None if "Property proved" in answer else _first_risen(outputs, answer)

    def rises_within(self, outputs, cycles):
        """One that can rise within `cycles` of a reset, or None."""
        answer = self._ask("reset", outputs, f"bmc3 -g -F {cycles}")
        return None if _searched(answer, cycles) else _first_risen(outputs, answer)

    def all_within(self, outputs, cycles):
        """All that can rise within `cycles` of a reset."""
        return _all_risen(outputs, self._ask("reset", outputs, f"bmc3 -g -a -x -F {cycles}"))

    def all_from_any_state(self, outputs, cycles):
        """All that can be high `cycles` after some state, reachable or not."""
        search = f"bmc3 -g -a -x -S {cycles} -F {cycles + 1}"
        return _all_risen(outputs, self._ask("any", outputs, search))

    def waves(self, output, *, from_any_state=None):
        """A file of waveforms in which `output` rises: after a reset, or after so many cycles."""
        start = "reset" if from_any_state is None else "any"
        self._ask(start, [output], f"bmc3 -g -S {from_any_state or 0}", then="write_cex -a cex.aiw")
        trace = self._folder / "cex.aiw"
        latches = int((self._folder / f"{start}.aig").read_bytes().split()[3])
        _, inputs = trace.read_text().split("\n", 1)  # its first state lacks what ABC has dropped
        trace.write_text(f"{'0' * latches}\n{inputs}")
        replay = f"sim -clock clk -r cex.aiw -map {start}.aim -vcd waves.vcd"
        self._yosys(_SCRIPTS[start] + replay)
        return self._folder / "waves.vcd"

    def _ask(self, start, outputs, search, then=""):
        span = range(min(outputs), max(outputs) + 1)
        commands = [
            f"&read {start}.aig; &cone -a -O {span.start} -R {len(span)}; &put",
            *(f"zeropo -N {span.index(other)}" for other in span if other not in outputs),
            "scleanup; addflop",  # ABC refuses a circuit that has no register left
            f"print_stats; {search}; {then}",
        ]
        # ABC's own time limit is not used, as after it a partial answer looks like a whole one.
        limited = f'ulimit -t {CPU_SECONDS}; exec "$0" -c "$1"'
        log = self._folder / "abc.log"
        start = log.stat().st_size if log.exists() else 0
        run_logged(
            ["sh", "-c", limited, yosys_programs() / "yosys-abc", "; ".join(commands)], log=log
        )
        return log.read_text()[start:]

    def _yosys(self, script):
        (self._folder / "circuit.ys").write_text(script)
        run_logged([yosys_programs() / "yosys", "-q", "circuit.ys"], log=self._folder / "yosys.log")


def _searched(answer, cycles):
    return f"No output asserted in {cycles} frames" in answer or _EXHAUSTED in answer


def _first_risen(outputs, answer):
    if found := re.search(r"Output (\d+) of miter .* was asserted", answer):
        return min(outputs) + int(found[1])
    raise ToolError(f"ABC gave no answer:\n{answer}")


def _all_risen(outputs, answer):
    if not re.search(f"outputs are|No output asserted|{_EXHAUSTED}", answer):
        raise ToolError(f"ABC gave no answer:\n{answer}")
    return sorted(min(outputs) + int(n) for n in re.findall(r"Output +(\d+) was asserted", answer))
