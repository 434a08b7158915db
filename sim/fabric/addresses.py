"""The network addresses that the driver gives each NIC."""

from ipaddress import IPv4Address


def mac_address(rank: int, nic: int) -> int:
    """02:00:00:NIC:RANK, which is locally administered."""
    return 0x02 << 40 | nic << 16 | rank


def ip_address(rank: int, nic: int) -> IPv4Address:
    """Host RANK + 1 of 10.NIC.0.0/16, so that each switch plane is a subnet."""
    return IPv4Address(10 << 24 | nic << 16 | rank + 1)
