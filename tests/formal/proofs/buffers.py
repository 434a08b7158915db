"""The shared buffers and switches lose, repeat, reorder and hold back nothing."""

from amaranth import Mux, Signal

from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage, fires
from tests.formal.insides import contents
from tests.formal.lines import Line
from tests.formal.monitors import keeps_order, never_lasts
from tests.formal.prover import Proof


def stage():
    return _buffer(Stage(2), capacity=1)


def skid_buffer():
    return _buffer(SkidBuffer(2), capacity=2)


def fifo(depth):
    return _buffer(Fifo(2, depth=depth), capacity=depth)


def _buffer(unit, *, capacity):
    proof = Proof(unit, depth=3)
    i, o = unit.i, unit.o
    items = keeps_order(proof, "the items", i, o, inside=contents(proof, ""))
    proof.guarantee("it holds no more than it should", items.held <= capacity)
    proof.guarantee("it has room when it is empty", i.ready, when=items.held == 0)
    never_lasts(proof, "it offers what it holds", items.held.any() & ~o.valid, beyond=1)
    proof.cover("it is full", items.held == capacity)
    return proof


def arbiter():
    unit = Arbiter(2, inputs=3)
    proof, o, count = Proof(unit), unit.o, len(unit.i)
    proof.guarantee("the source is an input", unit.source < count)
    for index, i in enumerate(unit.i):
        name, leaves = f"the items of input {index}", fires(o) & (unit.source == index)
        inside = Line(proof, (o.valid & (unit.source == index), o.p))
        keeps_order(proof, name, i, o, leaves=leaves, inside=inside)
        waits = i.valid & ~i.ready
        passed_over = Signal(range(count + 2))
        proof.m.d.sync += passed_over.eq(Mux(waits, passed_over + sum(map(fires, unit.i)), 0))
        proof.guarantee(f"input {index} has its turn", passed_over <= count)
        never_lasts(proof, f"input {index} is served", waits & o.ready, beyond=2 * count)
    return proof
