"""The released names of `rtl.nic._round_robin`."""

from rtl.nic._round_robin import RoundRobin, Visit

__all__ = ["Rota", "Visit"]

Rota = RoundRobin
