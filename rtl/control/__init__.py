"""The control block, which runs work packets on the message engines."""
