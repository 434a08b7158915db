"""The board's end of the host link, against packets that are built here from the manual's words."""

import struct
from binascii import crc_hqx

from amaranth.sim import Simulator

from rtl.board._link import HostLink

READ, WRITE, FILL = range(3)
OKAY, REFUSED, MALFORMED = (bytes([status]) for status in range(3))
END_OF_MEMORY = 0x100


def framed(packet):
    packet += crc_hqx(packet, 0xFFFF).to_bytes(2, "big")
    return b"\xc0" + packet.replace(b"\xdb", b"\xdb\xdd").replace(b"\xc0", b"\xdb\xdc") + b"\xc0"


def request(tag, operation, count, address, words=b""):
    return framed(struct.pack("<BBHI", tag, operation, count, address) + words)


def exchange(sent):
    """Gives the bytes that come back, the words of memory, and the count of lost requests."""
    link, replies, memory, lost = HostLink(), bytearray(), {}, []

    async def host(ctx):
        ctx.set(link.tx.ready, 1)
        for byte in sent:
            ctx.set(link.rx.payload, byte)
            for valid in (1, 0):
                ctx.set(link.rx.valid, valid)
                await ctx.tick()
        await ctx.tick().repeat(200)

    async def board(ctx):
        bus = link.bus
        watched = bus.request_valid, bus.address, bus.write, bus.data
        watched += link.tx.valid, link.tx.payload, link.lost
        async for _, _, asked, address, writes, word, *line in ctx.tick().sample(*watched):
            if asked and writes and address < END_OF_MEMORY:
                memory[address] = word
            ctx.set(bus.response_valid, asked)
            ctx.set(bus.response, {"data": memory.get(address, 0), "error": address >= 0x100})
            replies.extend([line[1]] * line[0])
            lost.append(line[2])

    simulator = Simulator(link)
    simulator.add_clock(1e-8)
    simulator.add_testbench(host)
    simulator.add_testbench(board, background=True)
    simulator.run()
    return bytes(replies), memory, sum(lost)


def test_words_are_stored_filled_and_read_back_with_their_escapes():
    words = b"\xc0\xdb\xdc\xdd\x01\x02\x03\x04"
    sent = (
        request(0xC0, WRITE, 2, 0, words) + request(2, FILL, 2, 8, b"fill") + request(3, READ, 4, 0)
    )
    replies, _, lost = exchange(sent)
    read = framed(b"\3" + words + b"fillfill" + OKAY)
    assert (replies, lost) == (framed(b"\xc0" + OKAY) + framed(b"\2" + OKAY) + read, 0)


def test_a_damaged_request_does_nothing_and_the_next_is_served():
    damaged = bytearray(request(1, WRITE, 1, 0, b"oops"))
    damaged[10] ^= 4
    assert exchange(b"x" + damaged + request(2, FILL, 1, 4, b"\7\0\0\0")) == (
        framed(b"\2" + OKAY),
        {4: 7},
        1,
    )


def test_a_request_stops_at_the_first_word_that_is_refused():
    sent = request(1, WRITE, 3, END_OF_MEMORY - 4, b"lastovermore")
    replies, memory, _ = exchange(sent + request(2, READ, 2, END_OF_MEMORY - 4))
    assert replies == framed(b"\1" + REFUSED) + framed(b"\2last" + REFUSED) and len(memory) == 1


def test_a_malformed_request_is_named():
    malformed = [
        request(0, 3, 1, 0),
        request(1, READ, 0, 0),
        request(2, READ, 1, 2),
        request(3, READ, 1, 0, b"more"),
        request(4, WRITE, 1, 0, b"odd"),
        request(5, FILL, 2, 0, b"two words"),
        framed(b"\6"),
    ]
    replies, memory, _ = exchange(b"".join(malformed))
    assert replies == b"".join(framed(bytes([tag]) + MALFORMED) for tag in range(7)) and not memory
