"""What surrounds the chip on a board: frame FIFOs, the host link and the board's registers."""
