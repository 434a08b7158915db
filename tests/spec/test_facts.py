"""The facts that rtl/spec states once, against what they describe."""

from scapy.contrib.roce import AETH, BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from rtl.nic import headers
from rtl.spec import wire
from rtl.spec.layout import size_in_bytes


def test_wire_sizes_are_those_of_scapys_frames():
    empty = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP() / UDP() / BTH()
    assert len(empty) + wire.FRAMING_BYTES == wire.PACKET_OVERHEAD_BYTES == 82
    assert len(empty / AETH()) + wire.FRAMING_BYTES == wire.ACK_BYTES


def test_wire_sizes_are_those_of_the_nics_layouts():
    for name in ("ETHERNET", "IPV4", "UDP", "BTH", "RETH"):
        assert size_in_bytes(getattr(headers, name)) == getattr(wire, f"{name}_BYTES")
    assert size_in_bytes(headers.ROCE_FRAME) == wire.MAX_HEADER_BYTES
