"""Firmware with what it takes to debug it: its ELF file, its source lines and a listing."""
