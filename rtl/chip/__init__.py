"""The chip: control, engines and network chiplets, and the on-chip network between them."""
