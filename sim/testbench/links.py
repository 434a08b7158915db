"""Measures a link from the frames that it carried."""

import numpy as np

from rtl.spec import wire
from sim.testbench.ethernet import FrameSink

__all__ = ["payload_bytes", "steady_gb_per_s"]

_ETHERTYPE, _IP_LENGTH, _OPCODE, _PAD = slice(12, 14), slice(16, 18), 42, 43
_IPV4 = b"\x08\x00"
_FIXED_BYTES = wire.IPV4_BYTES + wire.UDP_BYTES + wire.BTH_BYTES + wire.ICRC_BYTES
_WITH_RETH, _WITH_IMMEDIATE, _LAST_REQUEST = {0x06, 0x0A, 0x0B}, {0x03, 0x05, 0x09, 0x0B}, 0x0B


def payload_bytes(frame: bytes) -> int:
    """The data in a SEND or WRITE packet, and zero for any other frame."""
    if frame[_ETHERTYPE] != _IPV4 or (opcode := frame[_OPCODE]) > _LAST_REQUEST:
        return 0
    headers = _FIXED_BYTES + wire.RETH_BYTES * (opcode in _WITH_RETH)
    headers += wire.IMMEDIATE_BYTES * (opcode in _WITH_IMMEDIATE)
    return int.from_bytes(frame[_IP_LENGTH], "big") - headers - (frame[_PAD] >> 4 & 3)


def steady_gb_per_s(link: FrameSink, clock_hz: int) -> float | None:
    """The payload rate from 25% to 75% of the link's bytes; None if one frame spans all that."""
    sent = np.cumsum([payload_bytes(frame) for frame in link.frames])
    if not len(sent):
        return None
    first, last = np.searchsorted(sent, [0.25 * sent[-1], 0.75 * sent[-1]])
    if first == last:
        return None
    seconds = (link.cycles[last] - link.cycles[first]) / clock_hz
    return float(sent[last] - sent[first]) / seconds / 1e9
