"""The proofs that take seconds. slow_axi.py has the rest."""

import pytest
from amaranth import Module, Signal

from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage, fires
from rtl.engine.completion_queue import CompletionQueue
from rtl.nic.region_check import RegionCheck
from tests.formal.prover import Proof, Refuted


def keeps_order(proof, source, leaves, payload, capacity):
    """Follows one transfer, of the solver's choice: it must leave unchanged, and in its turn."""
    m, bits = proof.m, (capacity + 1).bit_length()
    held = proof.count(bits, fires(source) - leaves)
    following, ahead, wanted = Signal(), Signal(bits), Signal.like(payload)
    with m.If(~following & fires(source) & proof.free()):
        m.d.sync += [following.eq(1), ahead.eq(held - leaves), wanted.eq(source.payload)]
    with m.Elif(following & leaves):
        m.d.sync += [following.eq(ahead != 0), ahead.eq(ahead - 1)]
    its_turn = following & leaves & (ahead == 0)
    proof.claim(~its_turn | (payload == wanted))
    proof.claim((held <= capacity) & (~leaves | (held != 0)))
    proof.cover(its_turn & (held == capacity) & (wanted == 2))
    return held


def prove_buffer(buffer, capacity, folder):
    proof = Proof(buffer)
    held = keeps_order(proof, buffer.i, fires(buffer.o), buffer.o.payload, capacity)
    proof.claim(proof.stable(buffer.o))
    proof.claim(proof.streak(2, (held != 0) & ~buffer.o.valid) < 2)
    proof.claim((held != 0) | buffer.i.ready)
    proof.run(folder)


@pytest.mark.parametrize(("kind", "capacity"), [(Stage, 1), (SkidBuffer, 2)])
def test_a_register_loses_repeats_and_reorders_nothing(kind, capacity, tmp_path):
    prove_buffer(kind(2), capacity, tmp_path)


@pytest.mark.parametrize("depth", [1, 2, 4, 5])
def test_a_fifo_loses_repeats_and_reorders_nothing(depth, tmp_path):
    prove_buffer(Fifo(2, depth=depth), depth, tmp_path)


def test_a_buffer_that_overwrites_is_refuted(tmp_path):
    class Careless(Stage):
        def elaborate(self, platform):
            m: Module = super().elaborate(platform)
            m.d.comb += self.i.ready.eq(1)
            return m

    with pytest.raises(Refuted):
        prove_buffer(Careless(2), 1, tmp_path)


def test_an_arbiter_keeps_each_input_whole_and_starves_none(tmp_path):
    arbiter = Arbiter(2, inputs=3)
    proof = Proof(arbiter)
    for index, source in enumerate(arbiter.i):
        proof.assume(proof.stable(source))
        leaves = fires(arbiter.o) & (arbiter.source == index)
        keeps_order(proof, source, leaves, arbiter.o.payload, 1)
        waits = source.valid & ~source.ready
        passed_over = Signal(3)
        proof.m.d.sync += passed_over.eq((passed_over + sum(map(fires, arbiter.i))) * waits)
        proof.claim(passed_over <= len(arbiter.i))
        proof.claim(proof.streak(4, waits & arbiter.o.ready) <= 2 * len(arbiter.i))
    proof.claim(proof.stable(arbiter.o) & (arbiter.source < len(arbiter.i)))
    proof.run(tmp_path)


def test_the_completion_queue_cannot_overflow(tmp_path):
    """Subgraphs keep to their window + 1 places, and release only what they have reserved."""
    credits, slots = 3, 2
    queue = CompletionQueue(credits=credits, slots=slots)
    proof = Proof(queue)
    reserved = fires(queue.reserve) * queue.reserve.payload
    released = queue.release.valid * queue.release.payload
    windows = proof.count(3, reserved - released)
    running = proof.count(2, fires(queue.reserve) - queue.release.valid)
    queued = proof.count(3, fires(queue.i) - fires(queue.o))
    proof.assume(proof.stable(queue.reserve))
    proof.assume((released <= windows) & (queue.release.valid <= running))
    proof.assume(queued + queue.i.valid <= windows + running)
    proof.claim(~queue.i.valid | queue.i.ready)
    proof.cover(queued == credits + slots)
    proof.cover(queue.release.valid & (running == slots))
    proof.run(tmp_path)


def test_the_region_check_admits_no_byte_outside_its_region(tmp_path):
    check = RegionCheck()
    proof = Proof(check)
    access, region = check.access, check.region
    offset = proof.free(32)
    byte = access.address + offset  # 65 bits, so that it cannot wrap
    inside = (region.start <= byte) & (byte < region.end)
    allowed = (access.rkey == region.key) & (inside | (offset >= access.length))

    def then(condition):
        return proof.past(proof.past(condition))

    proof.claim(~check.admitted | then(allowed))
    proof.cover(check.admitted & then((byte + 1 == region.end) & (offset < access.length)))
    wraps = (access.address + access.length)[-1]
    proof.cover(then(wraps & inside & (access.rkey == region.key)))
    proof.run(tmp_path, engine="smtbmc --unroll z3")
