// One of a design's assertions. As in the export, it is armed by the first reset.
module mutant_assertion (input clk, input rst, input [31:0] number, input condition);
  import "DPI-C" function void assertion_failed(input int number);

  reg was_reset = 0;
  always @(posedge clk)
    if (rst) was_reset <= 1;
    else if (was_reset && !condition) assertion_failed(number);
endmodule
