"""The work requests of all QPs, and the doorbell that queues them."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import Arbiter, Fifo, Stage, chain, fires
from rtl.nic._conditions import stalls
from rtl.nic.records import (
    MIN_MTU_BITS,
    Connection,
    Fault,
    Records,
    clear_valid_when_ready,
    counts,
)
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import MIN_MTU
from rtl.spec.work import Completion, Status, Verb
from rtl.spec.wqe import MAX_LENGTH


class Fetch(wiring.Signature):
    """Reads the pool. `request` is there in the second cycle after `granted`, and only then."""

    def __init__(self, records: Records) -> None:
        super().__init__(
            {
                "wanted": Out(1),
                "entry": Out(records.entry),
                "granted": In(1),
                "request": In(records.request),
            }
        )


class Pool(wiring.Component):
    """The entries, and the list of those that are free. The lowest `fetch` port goes first.

    After reset, entry n is the tail of queue n, and the others are free.
    """

    def __init__(self, records: Records, *, readers: int, releasers: int) -> None:
        self._records = records
        entry = stream.Signature(records.entry)
        super().__init__(
            {
                "store": In(update(records.request, records.entries)),
                "fetch": In(Fetch(records)).array(readers),
                "release": In(entry).array(releasers),
                "vacant": Out(entry),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        records = self._records
        m.submodules.entries = entries = memory.Memory(
            shape=records.request.size, depth=records.entries, init=[]
        )
        write, read = entries.write_port(), entries.read_port()
        m.d.comb += [
            self.store.ready.eq(1),
            write.en.eq(self.store.valid),
            write.addr.eq(self.store.p.index),
            write.data.eq(self.store.p.row),
        ]

        arriving = Signal()
        held = Signal(records.request, reset_less=True)
        m.d.comb += read.en.eq(Cat(port.wanted for port in self.fetch).any())
        for rank, port in enumerate(self.fetch):
            outranked = Cat(other.wanted for other in self.fetch[:rank]).any() if rank else 0
            m.d.comb += [port.granted.eq(Mux(outranked, 0, port.wanted)), port.request.eq(held)]
            with m.If(port.granted):
                m.d.comb += read.addr.eq(port.entry)
        m.d.sync += arriving.eq(read.en)
        with m.If(arriving):
            m.d.sync += held.eq(read.data)

        self._check(Checks(m, platform), freed=self._recycle(m))
        return m

    def _recycle(self, m: Module) -> Any:
        """Returns the stream of entries into the free list."""
        records = self._records
        m.submodules.releases = releases = Arbiter(records.entry, inputs=len(self.release))
        m.submodules.free_list = free_list = Fifo(records.entry, depth=records.config.work_requests)
        m.submodules.offer = offer = Stage(records.entry)
        for port, merged in zip(self.release, releases.i, strict=True):
            chain(m, port, merged)
        chain(m, releases.o, free_list.i)
        chain(m, offer.o, self.vacant)

        # Entries that were never used come from a counter, which spares filling the list at reset.
        next_fresh = Signal(records.entry, init=records.queues)
        no_fresh_left = Signal()
        with m.If(no_fresh_left):
            chain(m, free_list.o, offer.i)
        with m.Else():
            m.d.comb += [offer.i.valid.eq(1), offer.i.p.eq(next_fresh)]
            with m.If(offer.i.ready):
                m.d.sync += [
                    next_fresh.eq(next_fresh + 1),
                    no_fresh_left.eq(next_fresh == records.entries - 1),
                ]
        return free_list.i

    def _check(self, checks: Checks, *, freed: Any) -> None:
        records, store, vacant = self._records, self.store, self.vacant
        capacity = records.config.work_requests
        held = checks.count("held", capacity.bit_length() + 1, up=fires(vacant), down=fires(freed))
        checks.guarantee("the pool holds no more requests than its capacity", held <= capacity)
        checks.guarantee("the free list has room for every entry", ~stalls(freed))
        checks.guarantee("a vacant entry exists", vacant.p < records.entries, when=vacant.valid)
        checks.guarantee_stable("vacant", vacant)
        checks.expect("each request takes one vacant entry", store.valid == fires(vacant))
        checks.expect("an empty pool has nothing to release", held != 0, when=freed.valid)

        # This RAM needs no clearing, as only an entry that has been stored is ever looked up.
        in_use = checks.ram(1, records.entries)
        for channel, entry, value in ((store, store.p.index, 1), (freed, freed.p, 0)):
            port = in_use.write_port()
            checks.m.d.comb += [port.en.eq(channel.valid), port.addr.eq(entry), port.data.eq(value)]
        was_in_use = in_use.read_port()
        checks.m.d.comb += [was_in_use.en.eq(freed.valid), was_in_use.addr.eq(freed.p)]
        checks.expect("no entry is released twice", was_in_use.data, when=checks.past(freed.valid))

        checks.cover("the pool is full", held == capacity)
        checks.cover("an entry is released from a full pool", freed.valid & (held == capacity))
        checks.cover("a queue's first tail is reused", fires(vacant) & (vacant.p < records.queues))
        checks.cover("all readers want the pool at once", Cat(p.wanted for p in self.fetch).all())


class Doorbell(wiring.Component):
    """Appends each work request to its queue, one every five cycles while the pool has room.

    It never looks at the state of a QP: the owner of a queue flushes what it cannot serve. Only a
    request for a QP that does not exist completes here.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        super().__init__(
            {
                "run": In(1),
                "i": In(stream.Signature(records.posted)),
                "vacant": In(stream.Signature(records.entry)),
                "store": Out(update(records.request, records.entries)),
                "tail": Out(Lookup(records.tail, records.queues)),
                "new_tail": Out(update(records.tail, records.queues)),
                "connection": Out(Lookup(Connection, records.config.qps)),
                "wake": Out(stream.Signature(records.qp)),
                "refusal": Out(stream.Signature(Completion)),
                "counts": Out(counts("requests_posted")),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        request = Signal(self._records.posted, reset_less=True)
        qp = request.qp[: len(self.wake.p)]
        receive = Signal()
        last_byte = Signal(32, reset_less=True)
        fault = Signal(Fault, reset_less=True)
        last_index = Signal.like(self.store.p.row.last_index, reset_less=True)
        m.d.comb += [
            receive.eq(request.verb == Verb.RECV),
            self.new_tail.p.index.eq(Cat(qp, receive)),
        ]
        self._describe(m, request, fault, last_index)
        bad_verb = request.verb > Verb.RECV
        if self._records.extended:
            bad_verb |= request.signals & (request.verb != Verb.WRITE)
            # A RECV that signals joins the send queue, as an unknown verb does, to fail there.
            with m.If(request.signals):
                m.d.comb += receive.eq(0)
            self._add_flag(m, request, fault, last_index, is_empty=last_byte[-1])
        clear_valid_when_ready(m, self.wake)

        with m.FSM() as fsm:
            with m.State("take"):
                m.d.comb += [self.i.ready.eq(1), self.counts.requests_posted.eq(self.i.valid)]
                with m.If(self.i.valid):
                    m.d.sync += request.eq(self.i.p)
                    m.next = "look up"
            with m.State("look up"):
                look_up(m, self.new_tail.p.index, self.tail)
                look_up(m, qp, self.connection)
                with m.If(request.qp[len(qp) :].any()):
                    m.next = "refuse"
                with m.Elif(self.run & self.vacant.valid & ~self.wake.valid):
                    m.next = "measure"
            with m.State("measure"):
                m.d.sync += [last_byte.eq(request.length - 1), fault.eq(Fault.NONE)]
                with m.If(bad_verb):
                    m.d.sync += fault.eq(Fault.VERB)
                with m.Elif(request.length > MAX_LENGTH):
                    m.d.sync += fault.eq(Fault.LENGTH)
                m.next = "segment"
            with m.State("segment"):
                packets = last_byte[MIN_MTU_BITS:] >> self.connection.row.mtu_shift
                single = last_byte[-1] | (fault != Fault.NONE)  # the top bit marks length 0
                m.d.sync += last_index.eq(Mux(single, 0, packets))
                m.next = "append"
            with m.State("append"):
                m.d.comb += [
                    self.vacant.ready.eq(1),
                    self.store.valid.eq(1),
                    self.new_tail.valid.eq(1),
                ]
                m.d.sync += [self.wake.valid.eq(~receive), self.wake.p.eq(qp)]
                m.next = "take"
            with m.State("refuse"):
                m.d.comb += self.refusal.valid.eq(1)
                with m.If(fires(self.refusal)):
                    m.next = "take"

        checks = Checks(m, platform)
        self._check(checks, last_index)
        self._cover(checks, request, waits=fsm.ongoing("look up") & self.run)
        return m

    def _describe(self, m: Module, request: Any, fault: Any, last_index: Any) -> None:
        entry, refusal = self.store.p.row, self.refusal.p
        kept = ("verb", "tag", "length", "local_address", "remote_address", "rkey", "immediate")
        m.d.comb += [entry[name].eq(request[name]) for name in kept]
        m.d.comb += [
            entry.fault.eq(fault),
            entry.last_index.eq(last_index),
            entry.next.eq(self.vacant.p),
            self.store.p.index.eq(self.tail.row.entry),
            self.new_tail.p.row.entry.eq(self.vacant.p),
            self.new_tail.p.row.posted.eq(self.tail.row.posted + 1),
            refusal.tag.eq(request.tag),
            refusal.status.eq(Status.LOCAL_QP_ERROR),
            refusal.verb.eq(request.verb),
            refusal.qp.eq(request.qp),
        ]

    def _add_flag(
        self, m: Module, request: Any, fault: Any, last_index: Any, *, is_empty: Any
    ) -> None:
        """The flag is one more packet, or takes the place of the one that an empty WRITE has."""
        entry = self.store.p.row
        m.d.comb += [
            entry.signals.eq(request.signals & (fault == Fault.NONE)),
            entry.flag_address.eq(request.flag_address),
            entry.flag_rkey.eq(request.flag_rkey),
            entry.last_index.eq(last_index + (entry.signals & ~is_empty)),
        ]

    def _check(self, checks: Checks, last_index: Any) -> None:
        stores, entry = self.store.valid, self.store.p.row
        checks.guarantee_stable("wake", self.wake)
        checks.guarantee_stable("refusal", self.refusal)
        checks.expect_stable("vacant", self.vacant)
        checks.guarantee(
            "a request is stored only if there is room", self.vacant.valid, when=stores
        )
        checks.expect("a queue's tail is not vacant", self.store.p.index != entry.next, when=stores)
        mtu = MIN_MTU << self.connection.row.mtu_shift
        in_last_packet = entry.length - (last_index << self.connection.row.mtu_shift) * MIN_MTU
        checks.guarantee(
            "a request's last packet has from one byte to an MTU",
            (in_last_packet > 0) & (in_last_packet <= mtu),
            when=stores & (entry.fault == Fault.NONE) & (entry.length != 0),
        )

    def _cover(self, checks: Checks, request: Any, *, waits: Any) -> None:
        stores, fault = self.store.valid, self.store.p.row.fault
        good = stores & (fault == Fault.NONE)
        for verb in (Verb.SEND, Verb.SEND_IMM, Verb.WRITE, Verb.WRITE_IMM, Verb.RECV):
            checks.cover(f"a {verb.name} is posted", good & (request.verb == verb))
        checks.cover("a request is empty", good & (request.length == 0))
        checks.cover("a request has the greatest length", good & (request.length == MAX_LENGTH))
        checks.cover("a request is too long", stores & (fault == Fault.LENGTH))
        checks.cover("a request has an unknown verb", stores & (request.verb > Verb.RECV))
        checks.cover("a request names a QP that does not exist", fires(self.refusal))
        checks.cover("a request waits for room in the pool", waits & ~self.vacant.valid)
        if self._records.extended:
            signals = stores & request.signals
            checks.cover("a SEND asks to signal", signals & (request.verb == Verb.SEND))
            checks.cover("a RECV asks to signal", signals & (request.verb == Verb.RECV))
