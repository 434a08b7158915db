"""Finds the modules in Yosys's Verilog, for the passes that rewrite them one at a time."""

import re

MODULE = re.compile(r"^module (?P<name>\S+?) ?\(.*?^endmodule\n", re.MULTILINE | re.DOTALL)
