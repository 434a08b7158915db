"""`make timing`: maps each block of `mtia300` to ASAP7 and times it. See docs/timing.md."""
