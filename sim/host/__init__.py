"""The host driver: what a CPU beside the chip does. It is the same under every simulator."""
