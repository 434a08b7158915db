"""One circuit with many mutants in it, of which its input `mutant` chooses one, or none by 0."""

import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import cocotb_tools.config

from sim.make._mutants.netlist import ASSERTION_MODULE, Netlist
from sim.make._mutants.yosys import run_on_netlist
from sim.tools import verilator
from sim.tools.process import ToolError
from sim.tools.yosys import yosys_programs

_SELECT_BITS = 6
CAPACITY = 2**_SELECT_BITS - 1

_SCRIPT = f"""
setattr -unset init
flatten
memory_collect
opt_expr -keepdc t:* t:$and r:Y_WIDTH>=8 %i %d
opt_clean -purge
write_verilog -noattr mutated.v

# For proofs: single gates, of which those that reach no port go. Each RAM becomes ports.
delete t:{ASSERTION_MODULE}
opt_clean
expose -evert t:$mem_v2
techmap
opt_expr -keepdc
opt_clean -purge
setundef -zero
aigmap
setundef -zero -init
write_aiger -symbols mutated.aig
"""
_HERE = Path(__file__).parent
_CONFLICTS = 20_000
"""The most effort that a proof may take. A limit in seconds would depend on the machine."""


class Circuit:
    def __init__(self, netlist: Netlist, mutants: Mapping[int, str]) -> None:
        """`mutants` has the options of `mutate` for each, by a number from 1 to `CAPACITY`."""
        self.netlist = netlist
        self.mutants = mutants
        commands = [f"hierarchy -top {netlist.top}"]
        commands += (f"mutate -ctrl mutant {_SELECT_BITS} {n} {how}" for n, how in mutants.items())
        self._folder = run_on_netlist(netlist, "\n".join([*commands, _SCRIPT]))

    def is_proved_equivalent(self, mutant: int) -> bool:
        """Whether, in any state and for any inputs, the mutant changes nothing that can be seen.

        That is no output, no port of a RAM, and no register from which either can be reached.
        """

        def choose(number: int) -> str:
            bits = (f"cof mutant[{bit}] {number >> bit & 1}" for bit in range(_SELECT_BITS))
            return f"read mutated.aig; logic; {'; '.join(bits)}; strash"

        script = (
            f"{choose(0)}; write_aiger -s original.aig; "
            f"{choose(mutant)}; cec -T 0 -C {_CONFLICTS} original.aig"
        )
        done = subprocess.run(
            [yosys_programs() / "yosys-abc", "-c", script],
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        if "Networks are" not in done.stdout:
            raise ToolError(f"ABC could not compare the circuits:\n{done.stdout}{done.stderr}")
        return "Networks are equivalent" in done.stdout

    @cached_property
    def simulator(self) -> Path:
        top = self.netlist.top
        directives = [
            *(
                f'public_flat_rw -module "{top}" -var "{p}"'
                for p in (*self.netlist.ports, "mutant")
            ),
            "lint_off -rule UNOPTFLAT",  # one field of a word may feed another
        ]
        cocotb_main = cocotb_tools.config.share_dir / "lib" / "verilator" / "verilator.cpp"
        files = {
            "mutated.v": (self._folder / "mutated.v").read_text(),
            "control.vlt": verilator.control_file(*directives),
            "cocotb_main.h": cocotb_main.read_text(),
            **{name: (_HERE / name).read_text() for name in ("assertion.v", "harness.cpp")},
        }
        libraries = cocotb_tools.config.libs_dir
        arguments = [
            *("--vpi", "--x-initial", "unique"),
            *("-LDFLAGS", f"-Wl,-rpath,{libraries} -L{libraries} -lcocotbvpi_verilator"),
            *("-LDFLAGS", "-rdynamic"),  # for Python to call the harness
            # The harness stands between cocotb and these two.
            *("-CFLAGS", "-Dvpi_get_value=real_get_value -Dvpi_register_cb=real_register_cb"),
        ]
        return verilator.build(top, files, arguments, output=top)
