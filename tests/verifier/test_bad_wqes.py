"""The verifier and the reference engine refuse the same modes and operands."""

from dataclasses import replace

import pytest

from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType, Mode, Opcode
from sim.reference.engine import ProgramFaultError, run_on_memories
from sim.reference.memory import RankMemory
from tests.relaunchable import Mesh, all_reduce
from tests.verifier.programs import verdict


def run(program):
    run_on_memories(program, [RankMemory(program) for _ in range(program.ranks)])


def assert_both_refuse(program, complaint):
    assert verdict(program).startswith("bad WQE: rank 0")
    assert complaint in verdict(program)
    with pytest.raises(ProgramFaultError, match=f"rank 0.*bad WQE.*{complaint}"):
        run(program)


@pytest.mark.parametrize(
    ("add", "complaint"),
    [
        (lambda m, w: w.nop(mode=Mode.SIGNAL), "opcode cannot"),
        (lambda m, w: w.copy(m.out, m.data, 4, mode=Mode.SIGNAL), "opcode cannot"),
        (lambda m, w: w.copy(m.out, m.data, 4, mode=64), "opcode cannot"),
        (lambda m, w: w.add(Opcode.WRITE, mode=Mode.ALTERNATE_OPERAND), "opcode cannot"),
        (lambda m, w: w.add(Opcode.WRITE_IMM, mode=Mode.SIGNAL), "opcode cannot"),
        (lambda m, w: w.set(m.out, 1, mode=Mode.ALTERNATE_TARGET), "opcode cannot"),
        (lambda m, w: w.copy(m.out, m.data, 4, mode=2, alternate=32), "multiple of 64"),
        (lambda m, w: w.signal(m.flags + 4), "misaligned"),
        (lambda m, w: w.wait_for_signals(m.flags + 4), "misaligned"),
        (lambda m, w: m.signal(0, 1, m.flags + 4), "misaligned"),
        (lambda m, w: w.wait_for_signals(m.flags, 0), "from 1 to 128"),
        (lambda m, w: w.wait_for_signals(m.flags, 129), "from 1 to 128"),
        (lambda m, w: w.wait_for_signals(m.flags + 4088, 2), "two pages"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, count=1), "from 2 to 32"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, count=33), "from 2 to 32"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, count=3, place=3), "place"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, count=2, stride=2), "stride"),
        (lambda m, w: w.reduce(m.out + 20, m.data, m.out, 8, count=4, stride=8), "overlaps"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, DType.FP8_E5M2), "FP8_E5M2"),
        (lambda m, w: w.nop(count_address=m.data), "opcode cannot"),
        (lambda m, w: w.copy(m.out, m.data, 4, mode=Mode.CAPPED), "but not"),
        (lambda m, w: w.copy(m.out, m.data, 4, spare0=1), "spare"),
        (lambda m, w: w.copy(m.out, m.data, 4, spare2=4), "spare"),
        (lambda m, w: w.reduce(m.out, m.data, m.data, 4, count_address=m.data), "COPY"),
        (lambda m, w: w.copy(m.out, m.data, 4, count_address=m.data + 2), "misaligned"),
        (lambda m, w: w.set(m.out, 1, count_address=m.data, dtype=7), "unknown type"),
        (lambda m, w: w.set(m.out, 1, count_address=m.data, length=2**31 + 1), "2147483648"),
        (lambda m, w: w.set(m.out, 1, count_address=m.data, place=1, count=255), "slice"),
    ],
)
def test_both_refuse_a_bad_wqe(add, complaint):
    mesh = Mesh(2)
    add(mesh, mesh.wqes[0])
    assert_both_refuse(mesh.builder.build(), complaint)


def test_both_refuse_what_the_program_or_the_chip_lacks():
    assert_both_refuse(replace(all_reduce(2), launch_counter=None), "no launch counter")
    small = override_system(SLICE, {"chip.nmc.operands": 2})
    assert verdict(all_reduce(2, system=small)) == "right"
    assert verdict(all_reduce(3, system=small)).endswith("from 2 to 2")
    with pytest.raises(ProgramFaultError, match="from 2 to 2"):
        run(all_reduce(3, system=small))


def test_both_ignore_the_fields_that_a_form_does_not_use():
    mesh = Mesh(2)
    wqes = mesh.wqes[0]
    wqes.copy(mesh.out, mesh.data, 4, count=1, place=9, value=1, alternate=1)
    wqes.reduce(mesh.out + 4, mesh.data, mesh.data, 4, place=9, stride=1)
    wqes.signal(mesh.flags, alternate=1, count=200, value=7)
    wqes.wait_for_signals(mesh.flags, compare=9, value=7)
    assert verdict(mesh.builder.build()) == "right"
    run(mesh.builder.build())
