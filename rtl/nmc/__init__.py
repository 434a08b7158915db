"""Near-memory compute: reduces and copies buffers in memory."""
