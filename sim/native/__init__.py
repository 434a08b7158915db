"""The native harness: one Verilated chip for each rank, with memory and switches in C++."""
