"""Proves properties of a block with SymbiYosys. Its inputs, and reset, are free in every cycle."""

import re
import sys
from pathlib import Path

from amaranth import Module, Signal, Value
from amaranth.back import rtlil
from amaranth.hdl import Assert, Assume, Cover
from amaranth.lib.wiring import In

from rtl.common.replicate import mark_used
from sim.tools.process import ToolError, run_logged
from sim.tools.yosys import yosys_programs

_SCRIPT = """\
[tasks]
prove
cover
[options]
prove: mode prove
prove: depth 4
prove: aigsmt none
cover: mode cover
cover: depth 60
timeout {timeout}
[engines]
prove: {engine}
cover: smtbmc --unroll z3
[script]
read_rtlil proof.il
prep -flatten -top top
{memories}
opt -fast
[files]
proof.il
"""


class Refuted(AssertionError):
    pass


class Proof:
    def __init__(self, block):
        self.m = Module()
        self.m.submodules.block = inside = block.elaborate(None)
        self.parts = inside.submodules
        mark_used(block)
        members = block.signature.flatten(block)
        inputs = (Value.cast(value) for _, member, value in members if member.flow == In)
        self._free = [value for value in inputs if isinstance(value, Signal)]
        self._covers = 0

    def free(self, shape=1):
        self._free.append(Signal(shape))
        return self._free[-1]

    def past(self, value):
        held = Signal(len(Value.cast(value)))
        self.m.d.sync += held.eq(value)
        return held

    def count(self, bits, change):
        total = Signal(bits)
        self.m.d.sync += total.eq(total + change)
        return total

    def streak(self, bits, condition):
        """For how many cycles in a row `condition` has held."""
        cycles = Signal(bits)
        self.m.d.sync += cycles.eq((cycles + 1) * condition)
        return cycles

    def assume(self, condition):
        self.m.d.comb += Assume(condition)

    def claim(self, condition):
        self.m.d.comb += Assert(condition)

    def cover(self, condition):
        self.m.d.comb += Cover(condition)
        self._covers += 1

    def stable(self, channel):
        """True unless a stalled transfer is withdrawn or changed."""
        payload = Value.cast(channel.payload)
        stalled = self.past(channel.valid & ~channel.ready)
        return ~stalled | channel.valid & (payload == self.past(payload))

    def run(self, folder, *, engine="abc pdr", ram=True, timeout=600):
        """Proves every claim for all time, and reaches every cover.

        Without `ram`, every read of a RAM gives any value, which is a stronger claim and a far
        smaller problem.
        """
        memories = "memory_map" if ram else "cutpoint t:$mem_v2"
        script = _SCRIPT.format(engine=engine, memories=memories, timeout=timeout)
        (folder / "proof.il").write_text(rtlil.convert(self.m, ports=self._free))
        (folder / "proof.sby").write_text(script)
        native, scripts = yosys_programs(), Path(sys.executable).parent
        tools = {"yosys": "yosys", "abc": "yosys-abc", "smtbmc": "yosys-smtbmc"}
        options = [f"--{name}={native / program}" for name, program in tools.items()]
        options.append(f"--witness={native / 'yosys-witness'}")
        env = {"PATH": f"{scripts}:{native}:/usr/bin:/bin"}
        for task in ("prove", "cover"):
            log = folder / f"{task}.log"
            try:
                command = [scripts / "yowasp-sby", *options, "-f", "proof.sby", task]
                run_logged(command, log=log, env=env)
            except ToolError as error:
                if task == "prove" and "DONE (FAIL" in log.read_text():
                    raise Refuted(str(error)) from None
                raise
        reached = re.findall(r"Reached cover statement", (folder / "cover.log").read_text())
        assert len(reached) == self._covers > 0
