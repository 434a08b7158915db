"""The .hccl file, read here as docs/program-files.md specifies it."""

import dataclasses
import hashlib
import json
import os
import struct

import numpy as np
import pytest

from hccl_compiler import HcclError, Kind, compile_program, listing, load_program, save_program
from hccl_compiler.system import FPGA, SLICE
from hccl_compiler.verifier import VerificationError
from rtl.spec.wqe import DType, Opcode
from tests.compiler.support import collective, racks_of

PREAMBLE_BYTES = 56


@pytest.fixture(scope="module")
def program():
    stream = [
        collective(Kind.ALL_REDUCE, 3, 1000, dtype=DType.BF16, in_place=True),
        collective(Kind.ALL_TO_ALL_V, (2, 0), 50),
    ]
    return compile_program(stream, racks_of(2), triggered=True)


@pytest.fixture
def path(program, tmp_path):
    save_program(program, tmp_path / "a.hccl")
    return tmp_path / "a.hccl"


def rewrite_header(path, change):
    data = path.read_bytes()
    end = PREAMBLE_BYTES + int.from_bytes(data[12:16], "little")
    header = json.loads(data[PREAMBLE_BYTES:end])
    change(header)
    text = json.dumps(header).encode()
    body = data[:12] + struct.pack("<I", len(text)) + data[16:PREAMBLE_BYTES] + text + data[end:-32]
    path.write_bytes(body + hashlib.sha256(body).digest())


def test_a_program_comes_back_as_it_was_saved(program, path):
    loaded = load_program(path, system=racks_of(2))
    for field in dataclasses.fields(program):
        saved, back = getattr(program, field.name), getattr(loaded, field.name)
        assert np.array_equal(saved, back) if isinstance(saved, np.ndarray) else saved == back
    assert loaded.operations[0].collective.dtype is DType.BF16
    assert list(path.parent.iterdir()) == [path]


def test_a_program_with_no_wqes_comes_back(tmp_path):
    save_program(compile_program(collective(Kind.ALL_REDUCE, 2, 0), SLICE), tmp_path / "a.hccl")
    assert "rank 0 has nothing to do" in listing(load_program(tmp_path / "a.hccl"))


def test_a_file_cut_anywhere_is_refused(path):
    data = path.read_bytes()
    for length in [*range(1, 60), *range(60, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(HcclError, match="cut short"):
            load_program(path)


def test_a_flipped_bit_anywhere_is_refused(path):
    data = path.read_bytes()
    for index in [*range(60), *range(60, len(data), 53), len(data) - 1]:
        path.write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        with pytest.raises(HcclError, match=r"corrupt|not a \.hccl|version|over"):
            load_program(path, verify=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: b"<algo/>", r"not a \.hccl program"),
        (lambda data: data + b"\n", "corrupt"),
        (lambda data: data[:8] + struct.pack("<I", 3) + data[12:], "version 3, not 2: it is newer"),
        (lambda data: data[:32] + struct.pack("<Q", 2**60) + data[40:], "wqes are over the limit"),
    ],
)
def test_other_damage_is_named(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(HcclError, match=message):
        load_program(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.pop("regions"), "invalid at regions"),
        (lambda header: header.update(extra=1), "invalid at extra"),
        (lambda header: header.update(ranks="3"), "invalid at ranks"),
        (lambda header: header.update(ranks=2), "names rank 2"),
        (lambda header: header.update(ranks=10**9), "1 to 4096 ranks"),
        (lambda header: header["system"]["chip"].update(engines=0), "engines must be from 1"),
        (lambda header: header["operations"][0].update(inputs=[]), "lacks an input"),
        (lambda header: header["operations"][0]["collective"].update(root=9), "root must be"),
    ],
)
def test_a_bad_header_with_a_good_checksum_is_refused(path, change, message):
    rewrite_header(path, change)
    with pytest.raises(HcclError, match=message):
        load_program(path, verify=False)


def test_a_wrong_program_is_refused_unless_verifying_is_off(program, path):
    wqes = program.wqes.copy()
    wqes["opcode"][np.flatnonzero(wqes["opcode"] == Opcode.REDUCE)[0]] = Opcode.NOP
    save_program(dataclasses.replace(program, wqes=wqes), path)
    with pytest.raises(VerificationError):
        load_program(path)
    assert np.array_equal(load_program(path, verify=False).wqes, wqes)


def test_another_system_is_refused_naming_the_difference(path):
    with pytest.raises(HcclError, match=r"network\.rack_size is 2, but in mtia300 it is 4"):
        load_program(path, system=racks_of(4))
    with pytest.raises(HcclError, match="built for mtia300"):
        load_program(path, system=FPGA)


def test_paths_that_are_not_files_are_refused(program, tmp_path):
    with pytest.raises(HcclError, match="No such file"):
        load_program(tmp_path / "missing.hccl")
    with pytest.raises(HcclError, match="not a regular file"):
        load_program(tmp_path)
    for target in (tmp_path, tmp_path / "missing" / "a.hccl"):
        with pytest.raises(HcclError, match="cannot write"):
            save_program(program, target)


def test_a_failed_save_leaves_the_old_file(program, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(HcclError, match="No space left"):
        save_program(program, path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_through_a_link_keeps_the_link_and_the_mode(program, path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    link = path.with_name("link.hccl")
    link.symlink_to(path)
    save_program(program, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert load_program(path).ranks == 3
