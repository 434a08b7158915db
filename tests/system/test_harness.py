"""What the native harness does for the process that it runs in."""

import os
import signal
import subprocess
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import FPGA, SLICE
from sim import RtlOptions, RtlSession, Waves, run_program
from sim.native import library
from sim.native.library import library_for
from sim.reference.scoreboard import seeded_inputs
from sim.tools import verilator
from sim.tools.process import run_logged
from tests.full_disk import files_up_to


@pytest.mark.parametrize("recording", ["pcap", "waves"])
def test_a_recording_that_does_not_fit_leaves_the_old_file_and_the_figures(tmp_path, recording):
    program = compile_program(Collective.of_size("all_reduce", 2, 1 << 16), FPGA)
    paths = {"pcap": tmp_path / "frames.pcap", "waves": tmp_path / "signals.fst"}
    # Both cases record waves, which saves a build. The file that fails is the larger one.
    cycles = range(1 << 40 if recording == "waves" else 1)
    options = RtlOptions(pcap=paths["pcap"], waves=Waves(path=paths["waves"], cycles=cycles))
    whole = run_program(program, options=options)
    old = paths[recording].read_bytes()
    assert len(old) == max(path.stat().st_size for path in paths.values())

    with pytest.raises(OSError, match=paths[recording].name) as raised:
        with files_up_to(len(old) - 1000):
            run_program(program, options=options)
    assert (raised.value.result.cycles, raised.value.result.wrong) == (whole.cycles, 0)
    assert len(raised.value.failures) == 1
    assert paths[recording].read_bytes() == old
    assert sorted(tmp_path.iterdir()) == sorted(paths.values())


def test_seeded_data_is_the_same_whether_it_is_kept_or_drawn_again():
    program = compile_program(Collective.of_size("all_reduce", 2, 1 << 19), SLICE)
    drawn = run_program(program, seed=5)
    with RtlSession(SLICE, 2, seed=5) as session:
        kept = session.run(program, seeded_inputs(program, 5))
    assert (drawn.wrong, drawn.cycles) == (0, kept.cycles)
    assert [each.tobytes() for each in drawn.outputs[0]] == [
        each.tobytes() for each in kept.outputs[0]
    ]


def test_the_library_needs_no_cpp_runtime_when_verilator_is_on_path(monkeypatch):
    """Python may have loaded an older one than the compiler's, as with conda's on PATH."""
    installed = verilator.find_verilator()
    monkeypatch.setenv("PATH", installed.env["PATH"])
    on_path = verilator.find_verilator.__wrapped__()
    assert on_path.library_flags == installed.library_flags
    assert on_path.env.get("LDFLAGS") == installed.env.get("LDFLAGS")

    with Path(library_for(SLICE.chip)._library._name).open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        needed = [tag.needed for tag in tags]
    assert needed
    if installed.library_flags != "-shared":  # a system's own compiler may lack the static one
        assert not any("stdc++" in name for name in needed)


def test_chips_that_differ_only_in_their_operands_share_no_verilog(monkeypatch):
    keys = []
    monkeypatch.setattr(library, "cached", lambda _, key, __: keys.append(key))
    for operands in (2, 32):
        library._generate(replace(SLICE.chip, nmc=replace(SLICE.chip.nmc, operands=operands)))
    assert keys[0] != keys[1]


def test_an_interrupted_tool_takes_its_children_with_it(tmp_path):
    """The grandchild holds a pipe open, so reading that to its end shows that it has gone."""
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = subprocess.Popen(["cat", pipe])
    script = f"(while kill -USR1 {os.getpid()}; do sleep 0.1; done) > pipe & wait"
    interrupts = [KeyboardInterrupt()]

    def interrupt(_, frame):
        """Once, and not while the tool is still being started."""
        if interrupts and "wait" in (each.name for each in traceback.extract_stack(frame)):
            raise interrupts.pop()

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_logged(["sh", "-c", script], log=tmp_path / "log")
        assert reader.wait(timeout=600) == 0
    finally:
        signal.signal(signal.SIGUSR1, before)
