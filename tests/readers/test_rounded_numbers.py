"""Excel and pandas shorten large numbers, which must not pass for exact ones."""

import pytest

from hccl_compiler._matrix import read_splits
from sim.workloads import load_workload

ROUNDED = ["1.05E+06", "1,05E+06", "1.677722e+07"]
EXACT = ["1.048576e+06", "1e6", "1.2e+03", "2.000000e+09", "1.677721600000000000e+07"]


@pytest.mark.parametrize("number", ROUNDED + EXACT)
def test_only_a_number_that_lost_digits_gets_a_warning(tmp_path, number):
    table, matrix = tmp_path / "table.csv", tmp_path / "splits.csv"
    table.write_text(f"collective;size\nall_reduce;{number}\n")
    matrix.write_text(f"0;{number}\n5;0\n")
    for warnings in (load_workload(table).warnings, read_splits(matrix).warnings):
        assert [number in warning for warning in warnings] == [True] * (number in ROUNDED)
