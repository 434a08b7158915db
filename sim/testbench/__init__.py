"""The cocotb harness: a launcher, and models of all that surrounds a block or a chip."""
