"""In a whole chip, what each proof assumes is what another proves, or else it is listed here.

Every assumption is an expectation in the RTL, so all those listed are checked in simulation.
"""

from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import Out

from rtl.chip.merged import MergedChip
from rtl.chip.widen import ReadWidener
from rtl.common.buses import AxiRead
from rtl.control.run_reader import RunReader
from rtl.spec.config import CONTROL_WIDTH, FPGA
from tests.formal.composition import Composition
from tests.formal.proofs import PROOFS

RESTS_ON_MEMORY = [
    "memory_port.reads: the merged port: R holds its offer *",
    "memory_port.reads: the merged port: R gives only beats that were asked for",
    "memory_port.reads: the merged port: RLAST marks the last beat of each burst",
    "memory_port.writes: the merged port: B holds its offer *",
    "memory_port.writes: the merged port: B answers only a burst whose address and data *",
]
RESTS_ON_FIRMWARE = [
    "*.completion_queue: a reservation holds its offer *",  # an early ACCEPT would replace it
    "*.completion_queue: a subgraph gives back only a slot and credits that were reserved",
    "*.completion_queue: the last subgraph to end gives back all the credits *",
    "*.completion_queue: subgraphs have no more events than their credits and slots allow",
    "*.sequencer.reader: a fetch is of one or more whole WQEs, within an aligned block",
]
RESTS_ON_LOGIC_WITH_NO_PROOF = [
    # How the control block starts, ends and aborts runs, and shares its port among streams.
    "*.streams.reader?: a stream's reader is started only when idle",
    "*.launch_counter: a run starts only when no launch counter is being read",
    "*.launch_counter: a run reads one launch counter at most",
    "*.read_port: the streams' port has room to note each burst",
    "*.dispatcher: the launch stays the same while a WQE is being issued",
    # The engine's dispatcher and reader together.
    "*.dispatcher: only a count that was asked for comes",
    # The NIC's registers, and its table of connections.
    "*.sender: a READY QP has an MTU that the NIC has",
    # The units before those arbiters that no other proof contains.
    *(
        f"*.{arbiter}: the input that an arbiter has chosen is still valid"
        for arbiter in (
            "network.*",
            "chiplet?.outcomes",
            "desk.arbiter",
            "control.faults",
            "sequencer.events",
            "pool.releases",
            "nic?.completions",
        )
    ),
]
LISTED = RESTS_ON_MEMORY + RESTS_ON_FIRMWARE + RESTS_ON_LOGIC_WITH_NO_PROOF


@pytest.fixture(scope="module")
def proofs():
    return {name: build() for name, build in PROOFS.items()}


def test_each_assumption_is_proved_of_its_driver_or_is_listed(proofs):
    chip = MergedChip(replace(FPGA, streams=2, engines=2, nics_per_chiplet=2), grid=True)
    composition = Composition(chip, proofs.values())
    unproved = [str(check) for check in composition.unproved]
    print(f"{len(composition.assumed) - len(unproved)} of {len(composition.assumed)} are proved")
    assert [text for text in unproved if not any(fnmatchcase(text, each) for each in LISTED)] == []
    assert [each for each in LISTED if not any(fnmatchcase(text, each) for text in unproved)] == []


class Pair(wiring.Component):
    memory: Out(AxiRead(2 * CONTROL_WIDTH))

    def __init__(self, *, moves_addresses):
        self._moves_addresses = moves_addresses
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        m.submodules.reader = reader = RunReader()
        m.submodules.widener = widener = ReadWidener(CONTROL_WIDTH, 2 * CONTROL_WIDTH)
        wiring.connect(m, reader.memory, widener.i)
        wiring.connect(m, widener.o, wiring.flipped(self.memory))
        if self._moves_addresses:
            m.d.comb += widener.i.ar.p.addr.eq(reader.memory.ar.p.addr + CONTROL_WIDTH)
        return m


def address_rules_left_open(proofs, *, moves_addresses=False):
    unproved = Composition(Pair(moves_addresses=moves_addresses), proofs).unproved
    return sum(": AR " in check.text for check in unproved)


def test_a_link_is_open_if_logic_stands_in_it_or_its_driver_has_no_proof(proofs):
    both = proofs["run reader"], proofs["read widener"]
    assert address_rules_left_open(both) == 0
    assert address_rules_left_open(both, moves_addresses=True) == 3
    assert address_rules_left_open([proofs["read widener"]]) == 3
