"""The right answer: an untimed engine for programs, and plain NumPy for collectives."""
