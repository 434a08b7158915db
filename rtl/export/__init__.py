"""Turns Amaranth components into Verilog with standard port names."""
