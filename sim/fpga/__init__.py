"""Files for FPGA teams: the Verilog, images of programs, and what synthesis makes of it."""
