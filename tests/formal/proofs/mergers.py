"""Ports that several masters share keep each one's bursts, data and responses apart."""

from unittest.mock import patch

from amaranth import C, Cat, Mux

from rtl.chip import memory_port
from rtl.common.streams import fires
from rtl.control._turns import SharedReadPort
from tests.formal.insides import Reads, Writes, contents, is_legal, ring
from tests.formal.lines import Line
from tests.formal.monitors import Followed, either, ends, keeps_order, ledger
from tests.formal.prover import Proof

_WIDTH, _MASTERS, _LONGEST, _BURSTS = 2, 2, 4, 3


def read_merger():
    with patch.object(memory_port, "_BURSTS_IN_FLIGHT", _BURSTS):
        proof = Proof(memory_port._ReadMerger(_WIDTH, _MASTERS))
    masters, o = proof.unit.i, proof.unit.o
    unannounced = _merges_addresses(proof, [i.ar for i in masters], o.ar)
    held, owners = contents(proof, "beats"), _owners(proof, "order0")
    keeps_order(proof, "the beats", o.r, either(proof, [i.r for i in masters]), inside=held)

    *ports, merged = (Reads(proof, index, longest=_LONGEST) for index in range(_MASTERS + 1))
    place = sum(Mux(owners.at(0) == index, port.place, 0) for index, port in enumerate(ports))
    beats = held.in_bursts(place)
    lengths = beats.lengths + merged.lengths + unannounced.map(lambda burst: burst.len)
    _shares_reads(proof, ports, owners, lengths, place)
    proof.lemma("it has the beats that came", beats.place == merged.place)
    proof.lemma("the counts agree", merged.count == proof.signal("outstanding"))
    return proof


def shared_read_port():
    proof = Proof(SharedReadPort(_MASTERS, bursts=_BURSTS))
    for index, master in enumerate(proof.unit.i):
        proof.limit(master.ar.p.len < _LONGEST)
        for own, merged in ((master.ar, proof.unit.o.ar), (master.r, proof.unit.o.r)):
            same = fires(merged) & (Cat(own.p) == Cat(merged.p))
            proof.guarantee(f"master {index}'s transfers pass unchanged", same, when=fires(own))

    *ports, merged = (Reads(proof, index, longest=_LONGEST) for index in range(_MASTERS + 1))
    head, tail = proof.signal("owners.consume"), proof.signal("owners.produce")
    (ram,), count = proof.rams("owners"), proof.part("owners").level
    owners, in_step = ring(proof, ram, head=head, tail=tail, count=count)
    proof.lemma("the owners are counted", in_step)
    _shares_reads(proof, ports, owners, merged.lengths, merged.place)
    return proof


def write_merger():
    with patch.multiple(memory_port, _BURSTS_IN_FLIGHT=_BURSTS, _WRITES_AHEAD_OF_DATA=2):
        proof = Proof(memory_port._WriteMerger(_WIDTH, _MASTERS))
    masters, o = proof.unit.i, proof.unit.o
    unannounced = _merges_addresses(proof, [i.aw for i in masters], o.aw)
    held, owners = contents(proof, "responses"), _owners(proof, "order1")
    keeps_order(proof, "the responses", o.b, either(proof, [i.b for i in masters]), inside=held)
    _answers_owner(proof, [i.aw for i in masters], [i.b for i in masters], fires, owners)

    *ports, merged = (Writes(proof, index, longest=_LONGEST) for index in range(_MASTERS + 1))
    senders = _owners(proof, "order0")
    proof.lemma(
        "each burst has an owner", owners.total == held.total + merged.addressed + unannounced.total
    )
    proof.lemma("the counts agree", merged.addressed == proof.signal("outstanding"))
    proof.lemma("the senders are the newest owners", owners.ends_with(senders))
    for index, (master, port) in enumerate(zip(masters, ports, strict=True)):
        port.limit(master)
        proof.lemma(
            f"master {index}'s responses", port.addressed == _owned(owners, owners, index).total
        )

    beats = contents(proof, "beats").in_bursts(merged.place)
    _pairs_data_with_addresses(proof, beats, senders)
    by_address = merged.announced + unannounced.map(lambda burst: burst.len)
    _writes_in_step(proof, ports, senders, beats, by_address, by_data=merged.sent + beats.lengths)
    return proof


def _merges_addresses(proof, masters, merged):
    """Claims that bursts go on in the order that they were taken. Gives those on their way."""
    for master in masters:
        proof.limit(master.p.len < _LONGEST)
    inside = contents(proof, "addresses") + contents(proof, "arbiter")
    keeps_order(proof, "the bursts", either(proof, masters), merged, inside=inside)
    legal = inside.every(lambda burst: is_legal(burst, _WIDTH) & (burst.len < _LONGEST))
    proof.lemma("bursts are legal", legal)
    return inside


def _owners(proof, queue):
    arbiter = proof.part("arbiter")
    return contents(proof, queue) + Line(proof, (arbiter.o.valid, arbiter.source))


def _owned(line, owners, master):
    return line.only_at(lambda _, position: owners.at(position) == master)


def _answers_owner(proof, addresses, answers, ends_burst, owners):
    """Claims that the answer to each burst goes to the master that asked, and to no other."""
    asks, ended = Cat(map(fires, addresses)), Cat(map(ends_burst, answers))
    burst = Followed(proof, "the bursts in flight", enter=asks.any(), leave=ended.any())
    asker, answered = burst.note("asker", asks), Cat(answer.valid for answer in answers)
    proof.guarantee("an answer goes to its own master", answered & ~asker == 0, when=burst.is_next)
    proof.cover("a master waits its turn", burst.leaves & asker[1] & proof.past(burst.ahead.any()))
    burst.is_in(owners, lambda owner, _: C(1) << owner == asker)


def _shares_reads(proof, ports, owners, lengths, place):
    """`lengths` are of all the masters' bursts, and `place` beats of the first have gone back."""
    masters = proof.unit.i
    _answers_owner(proof, [i.ar for i in masters], [i.r for i in masters], ends, owners)
    proof.lemma("each burst has an owner", lengths.total == owners.total)
    for index, port in enumerate(ports):
        in_step = port.place == Mux(owners.at(0) == index, place, 0)
        proof.lemma(
            f"master {index}'s bursts",
            _owned(lengths, owners, index).equals(port.lengths) & in_step,
        )


def _pairs_data_with_addresses(proof, beats, senders):
    """Memory pairs the nth burst of data with the nth address, so both must be of one master."""
    masters, w = proof.unit.i, proof.unit.o.w
    asks = Cat(fires(master.aw) for master in masters)
    turns = ledger(proof, asks[1], enters=asks.any(), leaves=ends(w), depth=5)
    for index, master in enumerate(masters):
        own = beats.beats.only(lambda each, index=index: turns.at(each.burst) == index)
        inside = own.map(lambda each: each.beat) + contents(proof, f"offered{index}")
        leaves = fires(w) & (turns.at(0) == index)
        keeps_order(proof, f"master {index}'s beats", master.w, w, leaves=leaves, inside=inside)
    proof.lemma(
        "the senders have the turns that are left",
        turns.after(beats.lengths.total).equals(senders) & (turns.total >= beats.lengths.total),
    )


def _writes_in_step(proof, ports, senders, beats, by_address, *, by_data):
    unsent = by_address.after(by_data.total)
    proof.lemma(
        "the merged bursts agree",
        by_address.only_at(lambda _, at: at < by_data.total).equals(by_data),
    )
    proof.lemma("each burst has a sender", unsent.total == senders.total)
    proof.lemma("only a sender begins a burst", senders.total.any(), when=beats.place.any())
    for index, port in enumerate(ports):
        begun = Mux(senders.at(0) == index, beats.place, 0)
        offered = contents(proof, f"offered{index}").in_bursts(begun)
        agree = (_owned(unsent, senders, index) + port.sent).equals(
            offered.lengths + port.announced
        )
        proof.lemma(f"master {index}'s bursts", agree & (offered.place == port.place))
