"""One connection between the NIC and Linux, and a scoreboard for both ends.

Simulated time stands still while Linux thinks, and Linux runs with no ACK timer. So neither end
can be too slow for the other.
"""

import functools
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from rtl.spec.work import Status, Verb
from sim.testbench.ethernet import MIN_FRAME_BYTES
from tests.interop import guest
from tests.nic import rig

MEMORY_BYTES = 1 << 18  # as in agent.c
_QP = 5
_VERBS_OPCODES = {Verb.WRITE: 0, Verb.WRITE_IMM: 1, Verb.SEND: 2, Verb.SEND_IMM: 3}
_VERBS_OPCODES |= {"read": 4, "send_with_invalidate": 9}  # only Linux can send these
_QUIET_CYCLES = 700  # longer than the NIC takes to read a packet from memory and send it
_SLOWDOWN = 2  # Linux ignores PFC, so its frames must come more slowly than the NIC takes them
_GUARD_BYTES = 16
_SYNDROME_OFFSET = 54
_RNR_TIMER_CODE, _RNR_WAIT_US = 1, 13  # Linux asks for 10 us, which the NIC rounds up

_booted = functools.cache(guest.Guest)


def syndrome_of(frame):
    return frame[_SYNDROME_OFFSET] if rig.opcode_of(frame) == rig.ACKNOWLEDGE else None


@dataclass
class End:
    """`memory` is what this end's region must hold. `sends` and `receives` must complete."""

    address: int = 0
    rkey: int = 0
    memory: bytearray = field(default_factory=bytearray)
    sends: list = field(default_factory=list)
    receives: list = field(default_factory=list)
    frames: list = field(default_factory=list)
    """All that it has sent, lost or not."""
    losses: list = field(default_factory=list)
    """The PSN of each request that is yet to be lost."""

    def allocate(self, length, rng):
        offset = len(self.memory) + _GUARD_BYTES + rng.randrange(64)
        self.memory += bytes(offset + length + _GUARD_BYTES - len(self.memory))
        assert len(self.memory) <= MEMORY_BYTES
        return offset

    def transmits(self, frame):
        """Whether the frame arrives."""
        self.frames.append(frame)
        is_request = rig.opcode_of(frame) not in (None, rig.ACKNOWLEDGE)
        if is_request and rig.psn_of(frame) in self.losses:
            self.losses.remove(rig.psn_of(frame))
            return False
        return True


def _pattern(length, state):
    """What agent.c's `fill` writes."""
    return bytes((state := (state * 1664525 + 1013904223) % 2**32) >> 24 for _ in range(length))


class Link:
    """`ours` is the NIC's end, and `theirs` is Linux's."""

    def __init__(self, nic):
        self.nic = nic
        self.ours, self.theirs = End(rig.REGION, rig.RKEY), End()
        self._guest = _booted()
        self._quiet_at = 0
        nic.tx.on_frame = self._from_nic
        nic.memory.write(rig.REGION, bytes(MEMORY_BYTES))

    async def connect(self, *, mtu, our_psn=0, their_psn=0, **settings):
        nic, theirs = self.nic, self.theirs
        qpn, theirs.address, theirs.rkey = map(int, await self._ask("open"))
        self._guest.frames.clear()  # those of the connection before
        await nic.connect(
            _QP,
            peer_mac=guest.MAC,
            peer_ipv4=guest.IPV4,
            peer_qpn=qpn,
            send_psn=our_psn,
            receive_psn=their_psn,
            mtu=mtu,
            **{"timeout": 0} | settings,
        )
        address, mtu_code = IPv4Address(nic.ipv4), (mtu // 128).bit_length() - 1
        peer = address, nic.qpn_base + _QP
        await self._ask("connect", *peer, their_psn, our_psn, mtu_code, _RNR_TIMER_CODE)
        return self

    async def transfer(self, sender, verb, length, *, late=False):
        """Posts a message, and its receive. With `late`, returns the posting of that instead."""
        rng, receiver = self.nic.bench.random, self._other(sender)
        source, target = await self._fill(sender, length), receiver.allocate(length, rng)
        receiver.memory[target : target + length] = sender.memory[source : source + length]
        immediate = rng.getrandbits(32)

        async def post_receive():
            room = 0 if verb == Verb.WRITE_IMM else length + rng.randrange(_GUARD_BYTES)
            carried = None if verb == Verb.SEND else immediate
            tag = await self._post(receiver, Verb.RECV, target, room)
            receiver.receives.append((tag, length, carried))

        if verb != Verb.WRITE and not late:
            await post_receive()
        remote = receiver.address + target, receiver.rkey, immediate
        sender.sends.append(
            (await self._post(sender, verb, source, length, *remote), Status.SUCCESS)
        )
        return post_receive if late else None

    async def write_and_signal(self, length):
        """Has the NIC post a WRITE that signals, which Linux must take as two plain ones."""
        rng, theirs = self.nic.bench.random, self.theirs
        source, value = await self._fill(self.ours, length), rng.getrandbits(32)
        target, flag = theirs.allocate(length, rng), theirs.allocate(4, rng)
        theirs.memory[target : target + length] = self.ours.memory[source : source + length]
        theirs.memory[flag : flag + 4] = value.to_bytes(4, "little")
        remote = theirs.address + target, theirs.rkey, value
        signal = {"signals": 1, "flag_address": theirs.address + flag, "flag_rkey": theirs.rkey}
        tag = await self._post(self.ours, Verb.WRITE, source, length, *remote, **signal)
        self.ours.sends.append((tag, Status.SUCCESS))

    async def write_with_wrong_key(self, sender, length):
        receiver = self._other(sender)
        source = await self._fill(sender, length)
        target = receiver.address + receiver.allocate(length, self.nic.bench.random)
        tag = await self._post(sender, Verb.WRITE, source, length, target, receiver.rkey ^ 0x80)
        sender.sends.append((tag, Status.REMOTE_ACCESS_ERROR))

    async def request_unsupported(self, verb, length):
        """Has Linux post a request that the NIC must refuse."""
        offset = await self._fill(self.theirs, length)
        tag = await self._post(self.theirs, verb, offset, length, self.ours.address, self.ours.rkey)
        self.theirs.sends.append((tag, Status.REMOTE_INVALID_REQUEST))

    async def check(self):
        """Every request completes as expected and in order, and both memories are as expected."""
        ours, theirs, done = self.ours, self.theirs, self.nic.completions.received
        await self.until(lambda: len(done) >= len(ours.sends) + len(ours.receives))
        polled = [
            [*map(int, await self._ask("poll")), None] for _ in theirs.sends + theirs.receives
        ]

        received = [c for c in done if c.verb == Verb.RECV and c.status == Status.SUCCESS]
        assert [(c.tag.entry, c.status) for c in done if c.verb != Verb.RECV] == ours.sends
        assert ours.receives == [
            (c.tag.entry, c.length, c.immediate if c.has_immediate else None) for c in received
        ]
        assert [(tag, status) for tag, status, *_ in polled if tag % 2] == theirs.sends
        assert theirs.receives == [
            (tag, *rest[:2]) for tag, status, *rest in polled if not tag % 2 and not status
        ]
        assert self.nic.memory.read(ours.address, len(ours.memory)) == ours.memory
        assert bytes.fromhex(*await self._ask("dump", 0, len(theirs.memory))) == theirs.memory
        assert not ours.losses + theirs.losses

    async def until(self, condition):
        """Carries frames both ways until `condition()` is true."""
        nic, waiting = self.nic, self._guest.frames
        await self._settle()
        while not condition():
            if not waiting:
                self._guest.wait()
            elif self.theirs.transmits(frame := waiting.popleft()):
                nic.rx.send(frame.ljust(MIN_FRAME_BYTES, b"\0"))
                await nic.bench.cycles(_SLOWDOWN * len(frame) // nic.config.width + 16)
                is_rnr_nak = syndrome_of(frame) == rig.RNR_NAK | _RNR_TIMER_CODE
                self._keep_running(rig.cycles(nic.bench, _RNR_WAIT_US) if is_rnr_nak else 0)
            if not waiting:
                await self._settle()
        await self._settle()

    async def _settle(self):
        """Runs the NIC until it has nothing more to do."""
        bench = self.nic.bench
        await bench.until(lambda: bench.cycle > self._quiet_at)

    def _keep_running(self, cycles=0):
        self._quiet_at = max(self._quiet_at, self.nic.bench.cycle + cycles + _QUIET_CYCLES)

    def _from_nic(self, frame, _cycle):
        self._keep_running()
        if self.ours.transmits(frame):
            self._guest.send(frame.ljust(MIN_FRAME_BYTES, b"\0"))

    async def _ask(self, name, *numbers):
        self._guest.command(name, *numbers)
        await self.until(lambda: self._guest.answers)
        return self._guest.answers.popleft()

    def _other(self, end):
        return self.theirs if end is self.ours else self.ours

    async def _fill(self, end, length):
        rng = self.nic.bench.random
        offset, seed = end.allocate(length, rng), rng.getrandbits(32)
        end.memory[offset : offset + length] = data = _pattern(length, seed)
        if end is self.ours:
            self.nic.memory.write(end.address + offset, data)
        else:
            await self._ask("fill", offset, length, seed)
        return offset

    async def _post(self, end, verb, offset, length, address=0, rkey=0, immediate=0, **signal):
        """Gives the tag of the request. On Linux, those of receives are even."""
        if end is self.ours:
            self._keep_running()
            fields = {"remote_address": address, "rkey": rkey, "immediate": immediate}
            tag = self.nic.post(verb, _QP, end.address + offset, length, **fields, **signal)
            await self.nic.posted()
        elif verb == Verb.RECV:
            await self._ask("receive", tag := 2 * len(end.receives), offset, length)
        else:
            tag, opcode = 2 * len(end.sends) + 1, _VERBS_OPCODES[verb]
            await self._ask("send", tag, offset, length, opcode, address, rkey, immediate)
        return tag
