"""The driver refuses what the NIC cannot do, and names the cause."""

import asyncio

import pytest

from rtl.spec.config import SLICE
from rtl.spec.nic_registers import NicRegisters
from sim.host import nic
from sim.host.bus import Block

PORT = {"clock_hz": SLICE.clock_hz, "mac": "02:00:00:00:00:01", "ipv4": "192.0.2.1"}
PEER = {"peer_mac": 2, "peer_ipv4": "192.0.2.2", "peer_qpn": 0x100}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mac": "02:00:00"}, "not a MAC address"),
        ({"ipv4": "192.0.2"}, "192.0.2"),
        ({"qpn_base": 1}, "qpn_base"),
        ({"qpn_base": 2**24 - 1}, "qpn_base"),
        ({"priority": 8}, "priority"),
        ({"dscp": 64}, "dscp"),
        ({"link_gbit_per_s": 0}, "link_gbit_per_s"),
        ({"pause_round_trip_ns": 2500}, "rx_buffer_bytes of at least"),
    ],
)
def test_bad_port_settings_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        nic.configure_port(SLICE.nic, **PORT | settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"mtu": 1500}, "mtu"), ({"retries": 8}, "retries"), ({"send_psn": 2**24}, "SEND_PSN")],
)
def test_bad_qp_settings_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        nic.connect_qp(0, **PEER | settings)


def test_a_region_may_not_wrap():
    with pytest.raises(ValueError, match="outside memory"):
        nic.register_region(1, 2**64 - 4, 8)


def test_a_counter_that_carries_between_its_two_words_is_read_again():
    class Running:
        count = 2**32 - 2

        async def read(self, address):
            if address not in NicRegisters.TX_PAYLOAD_BYTES.addresses:
                return 0
            self.count += 1
            return self.count >> 8 * (address - NicRegisters.TX_PAYLOAD_BYTES.offset) & 2**32 - 1

    counters = asyncio.run(nic.read_counters(Block(Running())))
    assert counters["tx_payload_bytes"] == 2**32 + 1
