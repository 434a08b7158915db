"""The message engine: an RV32I core whose firmware runs subgraphs, and its hardware help."""
