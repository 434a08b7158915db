import json

import ml_dtypes
import numpy as np
import pytest

EVERY_PATTERN = np.arange(256, dtype=np.uint8).reshape(2, 128)  # NaNs and infinities among them


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_every_bit_pattern_crosses_the_rtl_unchanged(mtia, dtype):
    np.save("in.npy", EVERY_PATTERN)
    done = mtia(f"run all_to_all --input in.npy --output out.npy --dtype {dtype} --json")
    assert (done.status, json.loads(done.out)["dtype"]) == (0, dtype)
    transposed = EVERY_PATTERN.reshape(2, 2, 64).swapaxes(0, 1).reshape(2, 128)
    assert np.array_equal(np.load("out.npy"), transposed)


def test_an_array_of_ml_dtypes_needs_its_type_named(mtia):
    np.save("in.npy", EVERY_PATTERN.view(ml_dtypes.float8_e4m3fn))
    line = "run all_gather --input in.npy --output out.npy --engine reference"
    assert "say which with --dtype" in mtia(line).err
    assert mtia(f"{line} --dtype float8_e4m3fn").status == 0
    assert np.load("out.npy")[1].tolist() == list(range(256))


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter", "reduce"])
def test_a_reduction_is_refused(mtia, collective):
    done = mtia(f"run {collective} --dtype fp8_e5m2 --engine reference")
    assert done.status == 2
    assert "cannot reduce fp8_e5m2" in done.err


def test_bench_knows_the_names_of_nccl_tests(mtia):
    lines = mtia("bench all_gather -b 1K -d f8e4m3 --engine reference").out.splitlines()
    [row] = [line.split() for line in lines if not line.startswith("#")]
    assert row[:3] == ["1024", "256", "f8e4m3"]
