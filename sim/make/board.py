"""`make board`: builds a board's bitstream."""

import shutil
from pathlib import Path

import typer

from hccl_compiler.system import PRESETS
from rtl.board import _top
from sim.board._sources import find_board, verilog
from sim.cli import main
from sim.fpga._ecp5 import LOG, frequencies, place_and_route, program, require_timing, resources
from sim.tools.process import run_logged

_ROUTED = "routed.config"


def build(board: str = "ecpix5", seed: int = 1, out: Path = Path("build/board")) -> None:
    """Writes no bitstream unless every pin has a place and every clock meets timing."""
    chosen = find_board(board)
    chip = PRESETS[chosen.name].chip
    design = _top.design(chosen, chip)
    files = verilog(design)
    bitstream = out / f"{chosen.name}.bit"
    out.mkdir(parents=True, exist_ok=True)
    bitstream.unlink(missing_ok=True)
    for name, text in (files | {f"{chosen.name}.lpf": design.constraints}).items():
        (out / name).write_text(text)

    # Without --lpf-allow-unconstrained, nextpnr stops at a pin that the constraints leave out.
    arguments = [*design.device, "--textcfg", _ROUTED]
    routed = place_and_route(_top.TOP_MODULE, files, arguments, seed=seed, pins=design.constraints)
    log = Path(shutil.copy(routed / LOG, out))
    report = log.read_text()
    print(*resources(report), *frequencies(report), f"The critical paths are in {log}", sep="\n")
    # A FIFO's pointers must cross within a cycle of the faster clock.
    require_timing(report, clock_hz=chip.clock_hz, crossing_ns=1e9 / _top.RGMII_HZ)

    shutil.copy(routed / _ROUTED, out)
    pack = [program("ecppack"), "--compress", _ROUTED, bitstream.name]
    run_logged(pack, log=out / "ecppack.log")
    print(f"Wrote {bitstream}, of {bitstream.stat().st_size:,} bytes. Load it with")
    print(f"  openFPGALoader -b {chosen.name} {bitstream}")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(build)
    main(app)
