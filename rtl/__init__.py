"""The message engines, near-memory compute and NICs, as synthesizable Amaranth."""
