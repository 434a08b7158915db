"""The cycle-approximate model of the encoded programs. docs/model.md is its manual."""
