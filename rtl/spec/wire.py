"""What a RoCEv2 packet costs on an Ethernet link, in bytes.

A packet is laid out as follows. `rtl.nic.headers` has the fields within each header.

    preamble | Ethernet | IPv4 | UDP | BTH | extensions | payload | pad | ICRC | FCS | gap
             |<------------- the frame, as it passes the NIC's port ---------->|

The extensions are a RETH on the first packet of a WRITE, an immediate on the last packet of a
message that has one, or an AETH on an ACK or NAK.
"""

PREAMBLE_BYTES = 8
ETHERNET_BYTES = 14
IPV4_BYTES = 20
UDP_BYTES = 8
BTH_BYTES = 12
RETH_BYTES = 16
IMMEDIATE_BYTES = 4
AETH_BYTES = 4
ICRC_BYTES = 4
FCS_BYTES = 4
GAP_BYTES = 12

PAYLOAD_ALIGNMENT = 4
"""The pad brings a payload up to a multiple of this."""

MIN_FRAME_BYTES = 60
"""A shorter frame is padded to this length, which does not count the FCS."""

FRAMING_BYTES = PREAMBLE_BYTES + FCS_BYTES + GAP_BYTES
"""What the MAC adds to every frame."""

MIN_HEADER_BYTES = ETHERNET_BYTES + IPV4_BYTES + UDP_BYTES + BTH_BYTES
MAX_HEADER_BYTES = MIN_HEADER_BYTES + RETH_BYTES + IMMEDIATE_BYTES
RESPONSE_HEADER_BYTES = MIN_HEADER_BYTES + AETH_BYTES

PACKET_OVERHEAD_BYTES = FRAMING_BYTES + MIN_HEADER_BYTES + ICRC_BYTES
"""What a packet with no extensions costs on the link beyond its payload."""

MAX_PACKET_OVERHEAD_BYTES = FRAMING_BYTES + MAX_HEADER_BYTES + ICRC_BYTES

ACK_BYTES = PACKET_OVERHEAD_BYTES + AETH_BYTES
"""What an ACK or a NAK costs on the link."""
