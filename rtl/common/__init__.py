"""Parts that several blocks share."""
