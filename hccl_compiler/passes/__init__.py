"""The compiler's passes, which are not public API. `lowering.py` lists them in order."""
