"""The message engine's credits, and its two memory ports."""

from dataclasses import replace
from unittest.mock import patch

from amaranth import Cat, Mux

from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES
from rtl.common.streams import fires
from rtl.engine import setter as setter_module
from rtl.engine.completion_queue import CompletionQueue
from rtl.engine.dispatcher import Dispatcher
from rtl.engine.reader import Reader
from rtl.engine.wqe_bank import BEATS_PER_WQE
from rtl.spec.config import CONTROL_WIDTH, FPGA
from rtl.spec.firmware import SlotCommands
from tests.formal.insides import Reads, Writes, contents, is_legal, offer
from tests.formal.monitors import keeps_order, never_lasts, place_in_burst
from tests.formal.prover import Proof, saying

_ONE_SLOT = replace(FPGA.engine, subgraph_slots=1)
_PAGE_BEATS = AXI_PAGE_BYTES // CONTROL_WIDTH


def completion_queue():
    credits, slots = 5, 2
    unit = CompletionQueue(credits=credits, slots=slots)
    proof, reserve, release = Proof(unit, depth=3), unit.reserve, unit.release
    keeps_order(proof, "the events", unit.i, unit.o, inside=contents(proof, "events"))
    proof.lemma("the events are counted", proof.signal("queued") == proof.part("events").level)

    # The checks count these at the ports, so they owe nothing to the unit's own registers.
    lent, running = proof.signal("lent"), proof.signal("running")
    fits = (lent + reserve.payload <= credits) & (running < slots)
    waits = reserve.valid & fits & ~reserve.ready & ~release.valid
    never_lasts(proof, "a reservation that fits is granted", waits, beyond=1)
    all_free = (proof.signal("credits") == credits) & (proof.signal("slots") == slots)
    proof.guarantee("all has come back when no subgraph runs", all_free, when=running == 0)
    waited = proof.past(proof.past(reserve.valid & release.valid & ~fits))
    proof.cover(
        "a release lets in a subgraph that takes every credit",
        waited & fires(reserve) & (reserve.payload == credits),
    )
    proof.cover("every place is in use", proof.signal("queued") == credits + slots)
    return proof


def setter():
    with patch.object(setter_module, "_WRITES_IN_FLIGHT", 3):
        proof = Proof(setter_module.Setter())
    unit, port = proof.unit, Writes(proof, longest=1)
    aw, w = unit.memory.aw, unit.memory.w
    word = unit.i.p.address.as_value() & ~(CONTROL_WIDTH - 1)
    keeps_order(proof, "the flags' addresses", unit.i, aw, value=word, inside=offer(proof, aw))
    lane, flag = unit.i.p.address.lane, unit.i.p.value
    beat = Cat(flag, flag, Mux(lane, 0xF0, 0x0F)[:CONTROL_WIDTH], 1)
    keeps_order(proof, "the flags' values", unit.i, w, value=beat, inside=offer(proof, w))
    proof.lemma(
        "the counts agree",
        (proof.signal("sets") == contents(proof, "in_flight").total)
        & (proof.signal("answers") == contents(proof, "responses").total)
        & (proof.signal("addresses") == port.addressed)
        & (proof.signal("beats") == port.filled),
    )
    return proof


def reader():
    proof = Proof(Reader(_ONE_SLOT), bursts=2)
    ar, port = proof.unit.memory.ar, Reads(proof, longest=AXI_MAX_BEATS)
    ends_page = _beat_in_page(ar.p.addr) + ar.p.len == _PAGE_BEATS - 1
    proof.cover("a burst ends its page", fires(ar) & ends_page)
    proof.cover("a WAIT polls again", fires(proof.part("arbiter").i[1]))

    in_flight, bursts = contents(proof, "in_flight"), contents(proof, "bursts")
    responses, comparisons = contents(proof, "responses"), contents(proof, "comparisons")
    answered = (comparisons + responses.only(lambda each: each.last)).map(lambda each: each.read)
    reads = answered + in_flight + contents(proof, "waiting") + contents(proof, "arbiter")
    proof.lemma("the reads are counted", proof.signal("reads_held") == reads.total)
    proof.lemma("reads are sound", reads.every(_is_sound))
    proof.lemma("bursts are legal", bursts.every(lambda burst: is_legal(burst, CONTROL_WIDTH)))
    proof.lemma("a count is one beat", responses.every(lambda r: r.last | ~r.read.is_count))
    proof.lemma("a count is not compared", comparisons.every(lambda c: ~c.read.is_count))

    beats = contents(proof, "beats").in_bursts(place_in_burst(proof, proof.part("beats").o))
    lengths = beats.lengths + port.lengths + bursts.map(lambda burst: burst.len)
    proof.lemma("each read has a burst", in_flight.map(_length).equals(lengths))
    proof.lemma("it has the beats that came", beats.place == port.place)
    return proof


def _beat_in_page(address):
    return address % AXI_PAGE_BYTES // CONTROL_WIDTH


def _length(read):
    """As its burst's `len`."""
    beats = Mux(read.is_fetch, read.argument.fetch.count * BEATS_PER_WQE, read.more_flags + 1)
    return (beats - 1)[:8]


def _is_sound(read):
    in_page = _beat_in_page(read.address.as_value()) + _length(read) < _PAGE_BEATS
    return in_page & ~(read.is_count & (read.is_fetch | read.more_flags.any()))


def dispatcher():
    """Only what the reader expects of it."""
    unit = Dispatcher(replace(FPGA, engine=_ONE_SLOT), extended=True)
    proof = Proof(
        unit,
        proves=saying("the next read", "lie in one page", "a count is one word"),
        assumes=saying("the launch stays the same", "only a count that was asked for"),
        depth=4,
    )
    _dispatcher_lemmas(proof)
    proof.cover(
        "a WAIT has several flags",
        fires(unit.reads) & ~unit.reads.p.is_fetch & unit.reads.p.more_flags.any(),
    )
    proof.cover("a count is read", fires(unit.reads) & unit.reads.p.is_count)
    return proof


def _dispatcher_lemmas(proof):
    unit, state = proof.unit, proof.in_state
    routed, asks, awaits = unit._route.as_value().any(), unit._counting, proof.signal("counting")
    sizing = proof.part("sizer").done + ~state("idle", path="sizer")
    has_wqe = routed | state("await launch", "read", "arrive", "check", "issue", "size")
    proof.lemma(
        "only a POST has a WQE", unit._command.offset == SlotCommands.POST.offset, when=has_wqe
    )
    proof.lemma("work is offered in one state", state("present"), when=routed | unit._fetching)
    proof.lemma(
        "a WQE comes in two states", state("read", "arrive"), when=proof.signal("loader.arrives")
    )
    proof.lemma("a count is asked for, awaited or used", asks + awaits + sizing == state("size"))
    route = proof.part("checker").route
    proof.lemma("a WAIT is never sized", ~route.wait, when=state("size"))
    proof.lemma("a WQE has one unit", sum(route.as_value()) <= 1)
    proof.lemma("one unit is offered work", sum(unit._route.as_value()) + unit._fetching <= 1)
