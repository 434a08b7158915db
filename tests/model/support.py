from hccl_compiler import Collective, compile_program
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from sim.inputs.sizes import count_for_size

MIB = 1 << 20
LINK_BYTES_A_CYCLE = 100e9 / 1.9e9


def program_of(kind, ranks, size, system=SLICE, changes=None, **options):
    count = count_for_size(kind, ranks, size, 4)
    collective = Collective(kind=kind, group=tuple(range(ranks)), count=count)
    return compile_program(collective, override_system(system, changes or {}), **options)
