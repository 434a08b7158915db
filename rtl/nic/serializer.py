"""Joins headers, payload, pad and ICRC into frames."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.aligner import lane_bits
from rtl.common.streams import Fifo, chain, fires
from rtl.nic._conditions import stalls, within_frame
from rtl.nic.header_builder import frame_job
from rtl.nic.headers import ICRC_BYTES, MIN_FRAME_BYTES, MIN_HEADER_BYTES, swap_bytes
from rtl.nic.icrc import Icrc, lanes_to_bits, shifted
from rtl.nic.pipeline import delayed, lanes_from, lanes_through
from rtl.nic.records import Records

_QUEUE_BEATS = 32
_PIPELINE_BEATS = 12  # more than can be under way when the queue asks for no more


class Serializer(wiring.Component):
    """Makes a frame of each job, a beat a cycle, with no gap within a frame or between two.

    A job's payload must be wholly in the buffer behind `payload`, in the lanes that it will have
    in the frame. Headers and pad make the ICRC start two bytes into a 32-bit word, so it always
    starts in the beat of the last byte that it covers, and at most half of it spills over.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._width = width = records.config.width
        self._beat = data.StructLayout(
            {
                "frame": records.frame_beat,
                "icrc_starts": 1,
                "icrc_spills": 1,  # into this beat
                "icrc_lane": lane_bits(width),
            }
        )
        super().__init__(
            {
                "job": In(stream.Signature(frame_job(records))),
                "payload": In(stream.Signature(records.beat)),
                "o": Out(stream.Signature(records.frame_beat)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.queue = queue = Fifo(self._records.frame_beat, depth=_QUEUE_BEATS)
        chain(m, queue.o, self.o)
        has_room = Signal()
        m.d.sync += has_room.eq(queue.level < _QUEUE_BEATS - _PIPELINE_BEATS)
        valid, beat = delayed(m, *self._assemble(m, has_room))
        valid, beat = self._insert_icrc(m, valid, beat)
        m.d.comb += [queue.i.valid.eq(valid), queue.i.p.eq(beat)]
        self._check(Checks(m, platform), queue.i, has_room)
        return m

    def _assemble(self, m: Module, has_room: Any) -> tuple[Any, Any]:
        """Beats with zeros in the place of the ICRC."""
        width, lane, job = self._width, lane_bits(self._width), self.job.p
        header = Signal(max(len(job.headers.as_value()), 8 * width), reset_less=True)
        header_beats = Signal(len(job.payload_start) - lane, reset_less=True)
        further_beats = Signal(len(job.icrc_start) - lane, reset_less=True)  # up to the ICRC's
        first_lanes = Signal(width, reset_less=True)
        last_lanes = Signal(width, reset_less=True)
        beat = Signal(self._beat, reset_less=True)
        marks = Signal(self._beat, reset_less=True)
        busy, cancelled, payload_follows, in_payload, will_spill, moves = (
            Signal(name=name)
            for name in ("busy", "cancelled", "follows", "in_payload", "will_spill", "moves")
        )
        lanes = Signal(width)
        m.d.comb += [
            moves.eq(busy & has_room & (self.payload.valid | ~in_payload)),
            self.payload.ready.eq(busy & has_room & in_payload),
            self.job.ready.eq(~busy | moves & beat.frame.last),
            lanes.eq(Mux(in_payload, first_lanes & Mux(self.payload.p.last, last_lanes, -1), 0)),
            beat.eq(marks),
            beat.frame.data.eq(header | self.payload.p.data & lanes_to_bits(lanes)),
            beat.frame.last.eq(marks.icrc_spills | marks.icrc_starts & ~will_spill),
        ]

        with m.If(moves):
            m.d.sync += [
                busy.eq(~beat.frame.last),
                header.eq(header >> 8 * width),
                header_beats.eq(header_beats - 1),
                further_beats.eq(further_beats - 1),
                marks.icrc_starts.eq(further_beats == 1),
                marks.icrc_spills.eq(marks.icrc_starts),
            ]
            with m.If(in_payload):
                m.d.sync += [first_lanes.eq(-1), in_payload.eq(~self.payload.p.last)]
            with m.If(payload_follows & (header_beats == 1)):
                m.d.sync += [payload_follows.eq(0), in_payload.eq(1)]
        with m.If(fires(self.job)):
            in_first_beat = job.payload_start[lane:] == 0
            is_runt = job.icrc_start == MIN_HEADER_BYTES
            m.d.sync += [
                busy.eq(job.has_payload | ~job.cancelled),
                cancelled.eq(job.cancelled),
                header.eq(swap_bytes(job.headers)),
                header_beats.eq(job.payload_start[lane:]),
                further_beats.eq(job.icrc_start[lane:]),
                in_payload.eq(job.has_payload & in_first_beat),
                payload_follows.eq(job.has_payload & ~in_first_beat),
                first_lanes.eq(lanes_from(job.payload_start[:lane], width)),
                last_lanes.eq(lanes_through(job.payload_last[:lane], width)),
                will_spill.eq(job.icrc_start[2:lane].all()),
                marks.icrc_starts.eq(job.icrc_start[lane:] == 0),
                marks.icrc_spills.eq(0),
                marks.icrc_lane.eq(job.icrc_start),  # modulo the width, as is the next
                marks.frame.last_lane.eq(
                    Mux(is_runt, MIN_FRAME_BYTES - 1, job.icrc_start[:lane] + (ICRC_BYTES - 1))
                ),
            ]
        return moves & ~cancelled, beat

    def _insert_icrc(self, m: Module, valid: Any, beat: Any) -> tuple[Any, Any]:
        """Computes the ICRC, takes back the zeros after the pad, and puts it in its place."""
        width = self._width
        m.submodules.icrc = icrc = Icrc(width)
        m.d.comb += [
            icrc.valid.eq(valid),
            icrc.data.eq(beat.frame.data),
            icrc.covered.eq(1),
            icrc.last.eq(beat.frame.last),
        ]
        valid, beat = delayed(m, valid, beat, Icrc.LATENCY)

        # The CRC has run on to the end of the beat. Each stage undoes a power of two of those
        # zeros, or does not, by one bit of the ICRC's lane.
        register = icrc.register
        for bit in range(2, lane_bits(width)):
            always = 2 if bit == 2 else 0  # the half word that follows the pad in any case
            kept = shifted(register, -always) if always else register
            earlier = Signal(32, reset_less=True, name=f"unwound_{bit}")
            with m.If(valid & beat.icrc_starts):
                m.d.sync += earlier.eq(
                    Mux(beat.icrc_lane[bit], kept, shifted(register, -always - (1 << bit)))
                )
            register = earlier
            valid, beat = delayed(m, valid, beat)

        lanes = Signal(width)
        with m.If(beat.icrc_starts):
            m.d.comb += lanes.eq(0b1111 << Cat(0, 1, beat.icrc_lane[2:]))  # the spill falls off
        with m.If(beat.icrc_spills):
            m.d.comb += lanes.eq(0b11)
        # A copy in every word, offset by the two bytes at which it starts, needs no shifter.
        everywhere = (~register).rotate_left(16).replicate(width // ICRC_BYTES)
        sealed = Signal(self._records.frame_beat)
        m.d.comb += [
            sealed.eq(beat.frame),
            sealed.data.eq(beat.frame.data | everywhere & lanes_to_bits(lanes)),
        ]
        return delayed(m, valid, sealed)

    def _check(self, checks: Checks, queued: Any, has_room: Any) -> None:
        job, payload, out = self.job.p, self.payload, self.o
        checks.guarantee("the queue has room for every beat in the pipeline", ~stalls(queued))
        checks.guarantee(
            "a frame has no gap", out.valid, when=within_frame(checks, fires(out), out.p.last)
        )
        checks.expect(
            "a job's payload is there when it is needed", payload.valid, when=payload.ready
        )
        owed = Signal()  # the present job has payload left
        ends = fires(payload) & payload.p.last
        checks.m.d.sync += owed.eq(Mux(fires(self.job), job.has_payload, owed & ~ends))
        checks.expect("a payload is no longer than its job says", ~owed | ends, when=self.job.ready)
        checks.guarantee("a job takes no payload but its own", owed, when=payload.ready)

        starts = fires(self.job) & ~job.cancelled
        icrc_lane = job.icrc_start[: lane_bits(self._width)]
        checks.cover("an ICRC spills into another beat", starts & (icrc_lane == self._width - 2))
        checks.cover("a short frame is padded", starts & (job.icrc_start == MIN_HEADER_BYTES))
        checks.cover("a payload is thrown away", fires(self.job) & job.cancelled & job.has_payload)
        checks.cover("a frame follows another at once", fires(self.job) & ends)
        checks.cover("a full queue stops a frame midway", owed & ~has_room)
