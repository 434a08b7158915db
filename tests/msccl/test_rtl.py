from hccl_compiler.msccl import import_msccl
from hccl_compiler.system import SLICE
from rtl.spec.wqe import DType
from sim.run import run_program
from tests.msccl.files import sample_files


@sample_files
def test_sample_algorithms_give_the_right_result_on_the_rtl(path):
    result = run_program(import_msccl(path, SLICE, size=30_000, dtype=DType.BF16))
    assert result.wrong == 0
    assert sum(map(len, result.outputs[0]))
