"""The addresses that a system gives its NICs on a real network."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from ipaddress import IPv4Interface
from typing import Any, cast

from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted

_MAC_FORMS = (
    r"[0-9a-f]{2}(:[0-9a-f]{2}){5}|[0-9a-f]{2}(-[0-9a-f]{2}){5}|[0-9a-f]{4}(\.[0-9a-f]{4}){2}"
)


@dataclass(frozen=True, kw_only=True)
class NicAddresses:
    """One table of `network.addresses`. What it leaves out keeps its default."""

    rank: int
    nic: int = 0
    mac: str | None = None
    ipv4: str | None = None
    """With the length of its subnet's prefix, as in 192.0.2.1/24, if peers lie beyond that."""
    gateway_mac: str | None = None
    """Of the router to peers outside that subnet. The NIC sends no ARP request to find it."""

    def __post_init__(self) -> None:
        for name in ("rank", "nic"):
            if type(number := getattr(self, name)) is not int or number < 0:
                raise ValueError(f"{name} must be a whole number from 0, not {quoted(number)}")
        for name, parse in (("mac", parse_mac), ("ipv4", parse_ipv4), ("gateway_mac", parse_mac)):
            if (text := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse(name, text))


def parse_mac(name: str, text: object) -> str:
    """In lower case, with colons. Raises a ValueError that starts with `name`."""
    if not (isinstance(text, str) and re.fullmatch(_MAC_FORMS, text.strip().lower())):
        raise ValueError(f'{name} must be like "02:00:00:00:00:01", not {quoted(text)}')
    octets = bytes.fromhex(re.sub("[:.-]", "", text))
    if octets[0] & 1 or not any(octets):
        raise ValueError(f"{name} must be the address of one station, which {text} is not")
    return octets.hex(":")


def parse_ipv4(name: str, text: object) -> str:
    """With its prefix, if it has one. Raises a ValueError that starts with `name`."""
    try:
        interface = IPv4Interface(text.strip() if isinstance(text, str) else "")
    except ValueError:
        raise ValueError(
            f'{name} must be like "192.0.2.1" or "192.0.2.1/24", not {quoted(text)}'
        ) from None
    ip, subnet = interface.ip, interface.network
    is_edge = subnet.num_addresses > 2 and ip in (subnet[0], subnet[-1])
    if is_edge or ip.is_multicast or ip.is_unspecified or ip.is_loopback or ip.is_reserved:
        raise ValueError(f"{name} must be the address of one host, which {text} is not")
    return str(interface if "/" in str(text) else ip)


def parse_addresses(name: str, rows: object) -> tuple[NicAddresses, ...]:
    """`rows` are `NicAddresses` or tables of their fields. Gives them in order of rank and NIC."""
    if not isinstance(rows, list | tuple):
        raise ValueError(f"{name} must be a list of tables, each under a line [[{name}]]")
    parsed: list[NicAddresses] = []
    for number, row in enumerate(cast(list[Any], rows), 1):
        try:
            parsed.append(_parse_row(row))
        except ValueError as error:
            raise ValueError(f"{name} has a fault in its table {number}: {error}") from None
    claims = Counter(f"NIC {row.nic} of rank {row.rank}" for row in parsed)
    claims.update(row.mac for row in parsed if row.mac)
    claims.update(row.ipv4.partition("/")[0] for row in parsed if row.ipv4)
    if repeated := [claim for claim, count in claims.items() if count > 1]:
        raise ValueError(f"{name} has {repeated[0]} more than once")
    return tuple(sorted(parsed, key=lambda row: (row.rank, row.nic)))


def _parse_row(row: Any) -> NicAddresses:
    if isinstance(row, NicAddresses):
        return row
    keys = [field.name for field in fields(NicAddresses)]
    if not isinstance(row, Mapping):
        raise ValueError(f"it must be a table with the keys {', '.join(keys)}, not {quoted(row)}")
    table = cast(Mapping[str, Any], row)
    for key in table:
        if key not in keys:
            raise ValueError(f"unknown key {quoted(key)}{suggestion(str(key), keys)}")
    if "rank" not in table:
        raise ValueError("it needs a rank")
    return NicAddresses(**table)
