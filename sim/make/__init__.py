"""One module for each make target that runs Python: benchmarks, calibration and synthesis."""
