"""Makes Amaranth's own simulator stop at a guarantee or an expectation that fails."""

from amaranth.hdl import Assert, Fragment

from rtl.common._checks import Kind


class _Platform:
    def add_check(self, m, check):
        if check.kind is not Kind.COVER:
            m.d.sync += Assert(check.condition, f"{check.kind.value}: {check.text}")


def checked(design):
    """What to simulate in place of `design`."""
    return Fragment.get(design, _Platform())
