"""Finds Verilator and builds with it."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rtl.export.verilog import LINT_WAIVERS
from rtl.nmc.reducer import LANE_MODULE
from sim.tools._fst import header_against_aborts
from sim.tools.cache import cached
from sim.tools.conda import conda_programs
from sim.tools.process import announce, run_logged, usable_cores

_OLDEST_VERSION = (5, 36)  # what cocotb 2.1 needs
_DETECTS_INPUT_CHANGES = (5, 52)
_JOINABLE_RUNTIME = (5, 52)
"""The release whose library's files are known to compile as one."""
_X86_EXTENSIONS = ("avx2", "bmi2", "popcnt", "movbe")
_OWN_RUNTIME = "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
"""Python may have loaded a C++ library already, and an older one than the compiler needs."""
_FEWER_PASSES = (
    "-fno-tree-dse -fno-tree-dominator-opts -fno-tree-pta -fno-ipa-modref -fno-tree-bit-ccp"
)
"""These passes of GCC lengthen a build by a tenth, and make a cocotb simulation no quicker."""
_NO_TEMPORARIES = 'tracing_off -scope "*.$*"'
"""Yosys's unnamed wires are most of the signals. In waves they are noise, and slow to compile."""
_CONDA_PACKAGES = (
    "verilator=5.052",
    "ccache",
    "zlib",
    "lz4-c",
)  # the FST writer needs the last two


@dataclass(frozen=True)
class Verilator:
    program: Path
    version: str
    env: Mapping[str, str]
    library_flags: str = "-shared"
    """Link flags for a library that this process can load."""
    _optimisation: str = "-O1"
    """Compiler flags for a simulator whose build takes longer than most of its runs."""


def _version(program: Path | str, env: Mapping[str, str]) -> str:
    result = subprocess.run([program, "--version"], capture_output=True, text=True, env=env)
    return result.stdout.strip()


def _release(version: str) -> tuple[int, ...]:
    number = re.match(r"Verilator (\d+)\.(\d+)", version)
    return tuple(map(int, number.groups())) if number else ()


@functools.cache
def find_verilator() -> Verilator:
    """The one on PATH if it is new enough, or else conda-forge's with its own C++ compiler."""
    # An outer make's flags and variables must not reach the make that Verilator runs.
    env = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL")}

    on_path = shutil.which("verilator")
    if on_path and _release(_version(on_path, env)) >= _OLDEST_VERSION:
        program = Path(on_path)
    else:
        program = conda_programs("verilator", *_CONDA_PACKAGES) / "verilator"

    prefix = program.resolve().parent.parent
    from_conda = (prefix / "conda-meta").is_dir()
    if from_conda:  # it builds with the compiler and the libraries beside it
        env.pop("VERILATOR_ROOT", None)
        env["PATH"] = f"{prefix / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"
        env["CXXFLAGS"] = f"-isystem {prefix / 'include'}"
        env["LDFLAGS"] = f"-L{prefix / 'lib'} -Wl,-rpath,{prefix / 'lib'}"
    flags = f"-shared {_OWN_RUNTIME}" if from_conda or _has_static_runtime() else "-shared"
    optimisation = f"-O1 {_FEWER_PASSES}" if from_conda else "-O1"  # others may not use GCC
    return Verilator(program, _version(program, env), _with_ccache(env), flags, optimisation)


def _has_static_runtime() -> bool:
    """Some distributions put the static C++ library in a package that few people install."""
    if not (compiler := shutil.which("c++")):
        return False
    found = subprocess.run([compiler, "-print-file-name=libstdc++.a"], capture_output=True)
    return found.stdout.startswith(b"/")


def _with_ccache(env: dict[str, str]) -> dict[str, str]:
    """Spares each build the compiling of Verilator's own library, which is the same for all."""
    if not shutil.which("ccache", path=env.get("PATH")):
        return env
    return {"OBJCACHE": "ccache", "CCACHE_DIR": str(cached("ccache", [], lambda _: None))} | env


def control_file(*directives: str) -> str:
    waivers = (f"lint_off -rule {rule} // {reason}" for rule, reason in LINT_WAIVERS.items())
    return "\n".join(["`verilator_config", *waivers, _NO_TEMPORARIES, *directives, ""])


def _waivers_for(names: Collection[str]) -> str:
    """A control file for users, whose own files must still get every warning."""
    lines = ["`verilator_config"]
    for rule, reason in LINT_WAIVERS.items():
        paths = (path for name in names for path in (name, f"*/{name}"))
        lines += [f"// {reason}", *(f'lint_off -rule {rule} -file "{path}"' for path in paths)]
    return "\n".join([*lines, _NO_TEMPORARIES, ""])


def _speed_arguments() -> list[str]:
    """For a simulator that runs long enough to repay a slower build."""
    # A fused multiply-add rounds differently, which could change a cycle count between machines.
    flags = " ".join(["-O2", "-ffp-contract=off", *_instruction_set()])
    arguments = ["-MAKEFLAGS", f"OPT_FAST='{flags}' OPT_GLOBAL='{flags}'"]
    if _release(find_verilator().version) >= _DETECTS_INPUT_CHANGES:
        arguments.append("-fno-ico-change-detect")  # almost no logic of ours follows an input
    return arguments


def _instruction_set() -> list[str]:
    """Named extensions, where -march=native would hide the CPU from the cache's key."""
    try:
        features = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return []
    return [f"-m{name}" for name in _X86_EXTENSIONS if name in features]


def _lane_sharing(files: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The directives and arguments that make an NMC's lanes share one copy of their code.

    Verilator would otherwise specialise each lane, which takes longer to compile and overflows
    the CPU's instruction cache.
    """
    if f"{LANE_MODULE}.v" not in files:
        return [], []
    ports = ("enable", "operation", "a", "b", "s")
    directives = [
        f'no_inline -module "{LANE_MODULE}"',
        *(f'public_flat_rd -module "{LANE_MODULE}" -var "{port}"' for port in ports),
        # Without its dataflow pass, Verilator sees a loop where one field of a word feeds another.
        "lint_off -rule UNOPTFLAT",
    ]
    return directives, ["-fno-dfg"]


def hierarchy_directives(blocks: Iterable[str]) -> list[str]:
    """Has each of these modules compiled once, however many instances it has."""
    directives = [f'hier_block -module "{block}"' for block in blocks]
    # Verilator must assume that a block's outputs follow its inputs, and so sees false loops.
    return [*directives, "lint_off -rule UNOPTFLAT"] if directives else []


def build(top: str, files: Mapping[str, str], arguments: Sequence[str], *, output: str) -> Path:
    """Compiles and links `files`, which maps names to their text, and returns the product."""
    return _verilate(top, files, ["--exe", "--prefix", "Vtop", "-o", output, *arguments], output)


def build_archive(top: str, files: Mapping[str, str], arguments: Sequence[str]) -> Path:
    """The class `V{top}` as a static library, with its header beside it, for `build` to link."""
    archive = f"V{top}__ALL.a"
    return _verilate(top, files, [*arguments, "-MAKEFLAGS", archive], archive, f"V{top}.h")


def _join_runtime(folder: Path) -> None:
    """Has the makefiles in `folder` compile Verilator's own library as one file."""
    (classes,) = folder.glob("*_classes.mk")
    text = classes.read_text()
    names = re.findall(r"^\s+(verilated\w*) \\$", text, re.MULTILINE)
    (folder / "runtime.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in names))
    classes.write_text(f"{text}\nVM_GLOBAL_FAST := runtime\nVM_GLOBAL_SLOW :=\n")


def _verilate(top: str, files: Mapping[str, str], arguments: Sequence[str], *products: str) -> Path:
    verilator = find_verilator()
    if "--trace-fst" in arguments:
        runtime_flags = f"OPT_GLOBAL='-O1 -include {header_against_aborts()}'"
        arguments = [*arguments, "-MAKEFLAGS", runtime_flags]
    sources = sorted(
        (name for name in files if not name.endswith(".h")), key=lambda n: not n.endswith(".vlt")
    )
    flags = verilator._optimisation
    command = [
        *("--cc", "--build", "--top-module", top),
        *("--timescale", "1ns/1ps", "--x-assign", "fast", "--x-initial", "fast"),
        # Large functions take the C++ compiler many times longer, and gain little.
        *("--output-split-cfuncs", "500", "-MAKEFLAGS", f"OPT_FAST='{flags}' OPT_GLOBAL='{flags}'"),
        *arguments,
        *sources,
    ]

    def compile_into(folder: Path) -> None:
        announce(f"building {top} with Verilator; the result is cached")
        for name, text in files.items():
            (folder / name).write_text(text)
        jobs = ["-j", str(usable_cores())]
        # On few cores one big file is quicker, as each would read the same headers. But half of a
        # traced build is set-up code, which only as files of its own escapes the optimiser.
        few_files = usable_cores() <= 2 and "--trace-fst" not in arguments
        if few_files:
            jobs += ["-MAKEFLAGS", "VM_PARALLEL_BUILDS=0"]

        def run(*step: str) -> None:
            run_logged(
                [verilator.program, *jobs, *step], log=folder / "build.log", env=verilator.env
            )

        # In one step, a parallel make would translate each hierarchical block twice over, at once.
        run(*(argument for argument in command if argument != "--build"))
        if few_files and _release(verilator.version) == _JOINABLE_RUNTIME:
            _join_runtime(folder / "obj_dir")
        run("--no-verilate", *command)
        for product in products:
            (folder / "obj_dir" / product).rename(folder / product)
        shutil.rmtree(folder / "obj_dir")

    key = [verilator.version, str(verilator.program), *command, *files, *files.values()]
    return cached(top, key, compile_into) / products[0]
