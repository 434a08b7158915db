"""The network addresses that the driver gives each NIC."""

from ipaddress import IPv4Address, IPv4Interface

from hccl_compiler._addresses import NicAddresses
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System


def mac_address(rank: int, nic: int) -> int:
    """02:00:00:NIC:RANK, which is locally administered."""
    return 0x02 << 40 | nic << 16 | rank


def ip_address(rank: int, nic: int) -> IPv4Address:
    """Host RANK + 1 of 10.NIC.0.0/16, so that each switch plane is a subnet."""
    return IPv4Address(10 << 24 | nic << 16 | rank + 1)


class _AddressBook:
    """The addresses that a system sets, and the two defaults above for all others."""

    def __init__(self, system: System) -> None:
        self._name = system.name
        self._given = {(row.rank, row.nic): row for row in system.network.addresses}

    def mac(self, rank: int, nic: int) -> int:
        text = self._row(rank, nic).mac
        return mac_address(rank, nic) if text is None else _mac_number(text)

    def ipv4(self, rank: int, nic: int) -> IPv4Address:
        text = self._row(rank, nic).ipv4
        return ip_address(rank, nic) if text is None else IPv4Interface(text).ip

    def gateway_to(self, rank: int, nic: int, peer: IPv4Address) -> int | None:
        """The MAC address of the router through which this NIC reaches `peer`, if it needs one.

        With no prefix, that is all peers if it has a gateway, and none if it has not.
        """
        row = self._row(rank, nic)
        has_subnet = "/" in (row.ipv4 or "")
        if has_subnet and peer in IPv4Interface(row.ipv4).network:
            return None
        if has_subnet and row.gateway_mac is None:
            raise HcclError(
                f"system {self._name}: NIC {nic} of rank {rank} is {row.ipv4}, so it needs a "
                f"gateway_mac in network.addresses to reach {peer}"
            )
        return None if row.gateway_mac is None else _mac_number(row.gateway_mac)

    def require_distinct(self, ranks: int, nics: int) -> None:
        """An address that the system sets may be the default of another NIC."""
        if not self._given:
            return
        owners: dict[object, tuple[int, int]] = {}
        for rank in range(ranks):
            for nic in range(nics):
                for address in (_mac_text(self.mac(rank, nic)), self.ipv4(rank, nic)):
                    if (other := owners.setdefault(address, (rank, nic))) != (rank, nic):
                        raise HcclError(
                            f"system {self._name}: NIC {other[1]} of rank {other[0]} and NIC {nic} "
                            f"of rank {rank} both have {address}; set both in network.addresses"
                        )

    def _row(self, rank: int, nic: int) -> NicAddresses:
        return self._given.get((rank, nic), _DEFAULTS)


_DEFAULTS = NicAddresses(rank=0)


def _mac_number(text: str) -> int:
    return int(text.replace(":", ""), 16)


def _mac_text(number: int) -> str:
    return number.to_bytes(6, "big").hex(":")
