"""`make fpga`: places and routes the `fpga` chip on an ECP5-85F, out of context."""

import typer

from hccl_compiler.system_file import load_system
from sim.cli import main
from sim.fpga._ecp5 import LOG, frequencies, place_and_route, resources
from sim.fpga.bundle import TOPS, bundle
from sim.tools.process import ToolError

_DEVICE = ("--85k", "--speed", "8", "--package", "CABGA381", "--out-of-context")


def summary(log: str) -> list[str]:
    """nextpnr's lines for the resources in use, and its last for frequency, which is the routed."""
    return [*resources(log), frequencies(log)[-1]]


def route(system: str = "fpga", seed: int = 1) -> None:
    """Fails if the routed design is slower than the system's clock."""
    chosen = load_system(system)
    arguments = [*_DEVICE, "--freq", f"{chosen.chip.clock_hz / 1e6:g}"]
    log = place_and_route(TOPS[None], bundle(chosen, merged=True), arguments, seed=seed) / LOG
    lines = summary(log.read_text())
    print(*lines, f"The critical path is in {log}", sep="\n")
    if "PASS" not in lines[-1]:
        raise ToolError("the routed design is slower than its clock")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(route)
    main(app)
