"""The control block's reads of memory, by each stream's reader and by the launch counter."""

from functools import partial
from unittest.mock import patch

from rtl.control import run_reader as run_reader_module
from rtl.control._launch_counter import LaunchCounter
from rtl.control._streams import Streams
from rtl.control.run_reader import RunReader
from rtl.spec.config import FPGA
from tests.formal.insides import Reads, contents
from tests.formal.lines import Line
from tests.formal.monitors import ends, never_lasts
from tests.formal.prover import Proof, saying

_BURST, _BUFFER = 4, 8


def _small(unit, **options):
    with (
        patch.object(run_reader_module, "_BURST_BEATS", _BURST),
        patch.object(RunReader, "_buffer_beats", _BUFFER),
    ):
        return Proof(unit(), **options)


def run_reader():
    proof = _small(RunReader, depth=3)
    ar, port = proof.unit.memory.ar, Reads(proof, longest=_BURST)
    burst, remaining = proof.signal("burst"), proof.signal("remaining")
    reserved, place = proof.signal("reserved"), proof.signal("position")[:2]
    held = port.owed + contents(proof, "beats").total
    has_room = held <= _BUFFER - _BURST
    waits = remaining.any() & has_room & ~ar.valid & ~proof.unit.cancel
    never_lasts(proof, "a burst that fits is asked for", waits, beyond=1)
    proof.guarantee(
        "it is idle once all is read", proof.unit.idle, when=~(remaining.any() | held.any())
    )
    proof.cover("a burst waits for room", remaining.any() & (proof.part("beats").level == _BUFFER))
    proof.cover("a run is read whole", proof.unit.idle & proof.past(reserved.any()))

    fills_block = (place + burst == _BURST) | (place + burst < _BURST) & (burst == remaining)
    proof.lemma(
        "a burst fills its block",
        burst.any() & (burst <= remaining) & fills_block & has_room,
        when=ar.valid,
    )
    proof.lemma(
        "the counts agree",
        (port.owed == proof.signal("owed"))
        & (port.count == proof.signal("bursts"))
        & (reserved <= _BUFFER),
    )
    whole = port.lengths.after(1).only_at(lambda _, at: remaining.any() | (at + 2 < port.count))
    proof.lemma(
        "only the first and last bursts are short", whole.every(lambda length: length == _BURST - 1)
    )
    proof.lemma("later bursts start a block", place == 0, when=port.count.any() & remaining.any())
    return proof


def launch_counter():
    proof = _small(LaunchCounter)
    unit = proof.unit
    proof.limit(unit.run.ar.p.len < _BURST)
    run, memory = Reads(proof, 0, longest=_BURST), Reads(proof, 1, longest=_BURST)
    receives = proof.in_state("receive")
    own = Line(proof, (receives, 0))
    proof.lemma(
        "memory has the run's reads, or the counter's",
        memory.lengths.equals(run.lengths + own) & (run.place == memory.place),
    )
    proof.lemma("the counter is read alone", run.count == 0, when=receives | proof.in_state("ask"))
    proof.lemma(
        "the counts agree",
        (run.count == proof.signal("bursts", 0)) & (run.count == proof.signal("bursts", 1)),
    )
    proof.lemma("the counter is aligned", proof.signal("address")[:3] == 0, when=~unit.idle)
    proof.lemma(
        "a launch is pending while its counter is read", unit.launch.pending, when=~unit.idle
    )
    proof.lemma("a launch that fails stays pending", unit.launch.pending, when=unit.failed)
    proof.cover("the counter is read between a run's reads", unit.launch.valid & ends(unit.run.r))
    proof.cover("the counter waits for a run's reads", proof.in_state("drain") & (run.count > 1))
    return proof


def streams():
    """Only what the launch counter expects of its address, which comes from a program."""
    unit = partial(Streams, FPGA, extended=True, grid=False)
    proof = _small(unit, proves=saying("the launch counter is aligned"), assumes=saying())
    counter = proof.part("launch_counter")
    proof.cover("a launch counter is read", counter.read & counter.address.any())
    return proof
