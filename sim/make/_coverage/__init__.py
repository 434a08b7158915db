"""`make coverage`: what the blocks' cocotb tests reach. docs/verification.md gives the method."""
