"""What messages call a program's operations, tasks, tensors and streams."""

from hccl_compiler._printable import quoted
from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import Int


def operation_title(program: Program, number: Int) -> str:
    name = program.operations[int(number)].name
    return f"operation {quoted(name) if name else number}"


def task_title(program: Program, number: Int) -> str:
    return f"task {quoted(program.tasks[int(number)].name)}"


def tensor_title(program: Program, number: Int) -> str:
    return f"tensor {quoted(program.tensors[int(number)].name)}"


def stream_title(program: Program, number: Int) -> str:
    return f"stream {quoted(program.streams[int(number)]) if program.streams else number}"
