"""Records what a release offers, for the tests beside this file to hold later commits to.

Put files that the release has stored in FOLDER, and run this with the release as the working
folder and on Python's path:

    PYTHONPATH=. python PATH/TO/record.py FOLDER
"""

import json
import sys
from pathlib import Path

# This file's own folder, as the release may have no tests/compatibility.
import hardware
import names
import stored

from hccl_compiler import load_system
from hccl_compiler.splits import load_splits
from sim.fpga.bundle import bundle
from sim.sweep import load_sweep, run_sweep


def ports():
    return {
        f"{preset} {export}": hardware.port_listing(hardware.ports_of_design(preset, export))
        for preset in hardware.PRESETS
        for export in hardware.DESIGNS
    }


def contents(folder):
    return {
        "programs": {path.name: stored.describe_program(path) for path in programs(folder)},
        "system": stored.describe_system(folder / "slow-hbm.toml"),
        "workload": stored.describe_workload(folder / "training-step.csv"),
        "sweep": stored.describe_sweep(folder / "sweep.toml"),
        "splits": json.dumps(load_splits(folder / "splits.txt")),
    }


def runs(folder):
    jobs = [(path, engine) for path in programs(folder) for engine in ("reference", "model")]
    jobs += [(folder / "all_reduce.hccl", "rtl"), (folder / "fpga.hccl", "rtl")]
    return {
        f"{path.name} {engine}": stored.run_stored_program(path, engine) for path, engine in jobs
    }


def programs(folder):
    return sorted(folder.glob("*.hccl"))


def record(folder):
    def save(name, value):
        (folder / name).write_text(json.dumps(value, indent=1) + "\n")

    (folder / "names.txt").write_text(names.listing(Path.cwd()))
    save("ports.json", ports())
    header = bundle(load_system("fpga"), "nmc")["mtia_registers.h"]
    save("registers.json", hardware.header_constants(header))
    save("contents.json", contents(folder))
    save("runs.json", runs(folder))
    results = folder / "sweep-results"
    outcome = run_sweep(load_sweep(folder / "sweep.toml"), results, jobs=1, fresh=True)
    for path in (*outcome.plots, results / ".lock"):
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
