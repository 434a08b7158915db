"""What is past a limit is refused before the work starts, and names from files stay text."""

from dataclasses import replace
from itertools import repeat

import pytest

from hccl_compiler import (
    Collective,
    HcclError,
    ProgramBuilder,
    compile_program,
    listing,
    load_program,
    save_program,
    verify,
)
from hccl_compiler.passes import tuning
from hccl_compiler.passes.lowering import Lowering
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.verifier import _proof, _values
from rtl.spec.wqe import Flow


@pytest.mark.parametrize(
    ("kind", "ranks", "system", "options", "cause"),
    [
        ("all_reduce", 4, MTIA300, {"chunk_bytes": 4}, "with chunks of 4 bytes"),
        ("all_gather", 4096, MTIA300, {"chunk_bytes": 1024}, "with chunks of 1,024 bytes"),
        ("all_gather", 4096, SLICE, {"algorithm": "direct"}, "at least 4,095 QPs on one NIC"),
        ("all_to_all", 1100, MTIA300, {"algorithm": "ring"}, "more than 50,331,648 transfers"),
        ("all_to_all", 1100, SLICE, {"algorithm": "spread"}, "at least 1,099 QPs on one NIC"),
    ],
)
def test_a_hopeless_request_is_not_surveyed(monkeypatch, kind, ranks, system, options, cause):
    monkeypatch.delattr(tuning, "survey")
    with pytest.raises(HcclError, match=cause):
        compile_program(Collective.of_size(kind, ranks, 1 << 30), system, **options)


def test_a_hopeless_stream_is_not_lowered(monkeypatch):
    monkeypatch.delattr(Lowering, "run")
    large = Collective.of_size("all_reduce", 16, 1 << 26)
    with pytest.raises(HcclError, match="the stream needs about"):
        compile_program([large] * 100, MTIA300, chunk_bytes=1024)
    with pytest.raises(HcclError, match="at most 65,536 collectives"):
        compile_program(repeat(large), MTIA300)


def test_an_endless_group_is_not_listed():
    with pytest.raises(HcclError, match="1 to 4096 ranks"):
        compile_program(Collective(kind="barrier", group=range(10**15)), SLICE)
    with pytest.raises(HcclError, match="1 to 4096 ranks"):
        Collective.of_size("all_to_all_v", 10**30, 1024)


def test_a_proof_that_would_not_fit_in_memory_is_refused(monkeypatch):
    program = compile_program(Collective.of_size("all_reduce", 2, 1024), SLICE)
    monkeypatch.setattr(_proof, "_HOST_BYTES_FOR_EACH_WQE", 1 << 50)
    with pytest.raises(HcclError, match=r"cannot prove: .* and this machine has"):
        verify(program)


def test_pieces_that_double_with_each_copy_are_refused(monkeypatch):
    monkeypatch.setattr(_values, "_PIECES_ALWAYS_ALLOWED", 1000)
    builder = ProgramBuilder(SLICE, 1)
    source, data = (builder.buffer(name, 1 << 16).address for name in ("input", "data"))
    builder.operation(Collective(kind="broadcast", group=[0], count=1), source, data)
    wqes = builder.subgraph(0)
    wqes.copy(data, source, 4, flow=Flow.FENCE)
    for power in range(2, 16):
        wqes.copy(data + (1 << power), data, 1 << power, flow=Flow.FENCE)
    with pytest.raises(HcclError, match="more than 1,000 pieces"):
        verify(builder.build())


def test_long_writes_over_many_flags_are_not_paired_with_each():
    """All the pairs would be 2.5 billion."""
    count, builder = 50_000, ProgramBuilder(SLICE, 1)
    flags, data = (builder.buffer(name, 4 * count).address for name in ("flags", "data"))
    wqes = builder.subgraph(0)
    for word in range(count):
        wqes.wait(flags + 4 * word, 1)
        wqes.copy(flags, data, 4 * count)
    with pytest.raises(HcclError, match="leaves an unknown value"):
        verify(builder.build())


def test_names_in_a_file_stay_text(tmp_path):
    name, path = "a\x1b[2J\r\nb", tmp_path / "program.hccl"
    builder = ProgramBuilder(replace(SLICE, name=name), 1)
    source, output = (builder.buffer(name, 4).address for _ in range(2))
    builder.operation(Collective(kind="gather", group=[0], count=1), source, output, algorithm=name)
    builder.subgraph(0).set(output, 1)
    save_program(builder.build(), path)

    texts = [listing(load_program(path, verify=False))]
    for options in ({}, {"system": MTIA300}):
        with pytest.raises(HcclError) as refusal:
            load_program(path, **options)
        texts.append(str(refusal.value))
    assert [text.count(r"a\x1b[2J\r\nb") for text in texts] == [5, 1, 1]
    assert not any("\x1b" in text for text in texts)
