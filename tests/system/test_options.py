"""The API refuses an option that an engine cannot honour."""

from pathlib import Path

import pytest

from hccl_compiler import Collective, HcclError, compile_program, load_system
from sim.fabric import Impairments
from sim.native.cluster import Waves
from sim.native.session import RtlOptions
from sim.run import run_program
from sim.timing import load_any_system, time_collective

COLLECTIVE = Collective.of_size("all_reduce", 2, 64)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield compile_program(COLLECTIVE, load_system("slice"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["model", "reference"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("loss", RtlOptions(impairments=Impairments(loss=1))),
        ("corruption", RtlOptions(impairments=Impairments(corruption=0.1))),
        ("threads", RtlOptions(threads=2)),
        ("memory_jitter", RtlOptions(memory_jitter=5)),
        ("patience_cycles", RtlOptions(patience_cycles=5)),
        ("pcap", RtlOptions(pcap=Path("a.pcap"))),
        ("waves", RtlOptions(waves=Waves(path=Path("a.fst")))),
    ],
)
def test_what_needs_the_rtl_is_refused_elsewhere(program, engine, name, options):
    with pytest.raises(HcclError, match=f"{name} needs the rtl engine"):
        run_program(program, engine=engine, options=options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"engine": "reference", "trace": True}, "trace needs an engine that keeps time"),
        ({"engine": "modle"}, "did you mean model"),
        ({"seed": -1}, "seed must be from 0"),
        ({"options": RtlOptions(threads=-1)}, "threads must be from 0"),
        ({"options": RtlOptions(memory_jitter=1 << 32)}, "memory_jitter must be from 0"),
        (
            {"options": RtlOptions(waves=Waves(path=Path("a"), cycles=range(0, 9, 2)))},
            "consecutive",
        ),
        ({"options": RtlOptions(pcap=Path("a"), waves=Waves(path=Path("./a")))}, "both go to a"),
        ({"options": RtlOptions(pcap=Path("missing/a"))}, "cannot write missing/a"),
    ],
)
def test_a_bad_option_is_named(program, arguments, cause):
    with pytest.raises(HcclError, match=cause):
        run_program(program, **arguments)


def test_options_that_ask_for_nothing_suit_any_engine(program):
    assert run_program(program, engine="reference", options=RtlOptions(progress=print)).wrong == 0


@pytest.mark.parametrize(
    ("system", "engine", "cause"),
    [("h100", "rtl", "model engine only"), ("slice", "reference", "keeps no time")],
)
def test_a_collective_is_timed_only_by_an_engine_that_can(system, engine, cause):
    with pytest.raises(HcclError, match=cause):
        time_collective(COLLECTIVE, load_any_system(system), engine=engine)
