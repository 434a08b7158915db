"""Keeps the released name of a member that has been renamed."""

from operator import attrgetter


def alias(present_name: str) -> property:
    return property(attrgetter(present_name), doc=f"The released name of `{present_name}`.")
