// Models of the ECP5's cells that make up the PLL and the two PHYs.
//
// They have the cells' gearing, and no delays. Their latencies are the ones that LiteDRAM's PHY
// assumes. A "beat" is half a cycle of ECLK, and so a quarter of a cycle of SCLK.

// The harness drives the oscillator's pin at the frequency of CLKOP, which is passed on.
module EHXPLLL #(
    parameter CLKI_DIV = 1, CLKFB_DIV = 1, FEEDBK_PATH = "",
    parameter CLKOP_ENABLE = "", CLKOP_DIV = 1, CLKOP_CPHASE = 0, CLKOP_FPHASE = 0,
    parameter CLKOS_ENABLE = "", CLKOS_DIV = 1, CLKOS_CPHASE = 0, CLKOS_FPHASE = 0,
    parameter CLKOS2_ENABLE = "", CLKOS2_DIV = 1, CLKOS2_CPHASE = 0, CLKOS2_FPHASE = 0
) (
    input CLKI, RST, STDBY,
    output CLKOP, CLKOS2, LOCK,
    output reg CLKOS = 0
);
  localparam integer HALF_PERIOD = (32'(CLKOS_DIV) + 32'(CLKOP_DIV)) / (2 * 32'(CLKOP_DIV));
  reg running = 0;
  reg [7:0] age = 0, count = 0;
  always @(negedge CLKI) running <= !RST;
  assign {CLKOP, CLKOS2, LOCK} = {CLKI & running, 1'b0, &age};
  always @(posedge CLKOP) begin
    if (!LOCK) age <= age + 1;
    count <= count == HALF_PERIOD - 1 ? 0 : count + 1;
    if (count == 0) CLKOS <= !CLKOS;
  end
endmodule

module ECLKSYNCB (input ECLKI, STOP, output ECLKO);
  reg stopped = 0;
  always @(negedge ECLKI) stopped <= STOP;
  assign ECLKO = ECLKI & !stopped;
endmodule

module CLKDIVF #(parameter DIV = "2.0") (input CLKI, RST, ALIGNWD, output reg CDIVX = 0);
  always @(posedge CLKI or posedge RST) CDIVX <= RST ? 0 : !CDIVX;
endmodule

module DDRDLLA (input CLK, RST, UDDCNTLN, FREEZE, output DDRDEL, LOCK);
  reg [5:0] age = 0;
  always @(posedge CLK) age <= RST ? 0 : age + !LOCK;
  assign {DDRDEL, LOCK} = {1'b0, &age};
endmodule

module FD1S3BX (input CK, PD, D, output reg Q = 1);
  always @(posedge CK or posedge PD) Q <= PD ? 1 : D;
endmodule

module BB (inout B, input I, T, output O);
  assign B = T ? 1'bz : I;
  assign O = B;
endmodule

module DELAYG #(parameter DEL_MODE = "", DEL_VALUE = 0) (input A, output Z);
  assign Z = A;
endmodule

module ODDRX1F (input SCLK, D0, D1, output Q);
  reg first = 0, second = 0;
  always @(posedge SCLK) {first, second} <= {D0, D1};
  assign Q = SCLK ? first : second;
endmodule

module IDDRX1F (input SCLK, D, output reg Q0 = 0, output reg Q1 = 0);
  reg first = 0, second = 0;
  always @(posedge SCLK) {first, Q0, Q1} <= {D, first, second};
  always @(negedge SCLK) second <= D;
endmodule

// Sends a word's four bits on the four beats of the next cycle of SCLK.
module gear_out (input SCLK, ECLK, input [3:0] word, output Q);
  reg [3:0] held = 0;
  always @(posedge SCLK) held <= word;
  assign Q = held[{!SCLK, !ECLK}];
endmodule

module ODDRX2F (input SCLK, ECLK, RST, D0, D1, D2, D3, output Q);
  reg [3:0] early = 0;  // commands take a cycle longer than data
  always @(posedge SCLK) early <= RST ? 0 : {D3, D2, D1, D0};
  gear_out gear (SCLK, ECLK, early, Q);
endmodule

module ODDRX2DQA (input SCLK, ECLK, RST, DQSW270, D0, D1, D2, D3, output Q);
  gear_out gear (SCLK, ECLK, {D3, D2, D1, D0}, Q);
endmodule

module ODDRX2DQSB (input SCLK, ECLK, RST, DQSW, D0, D1, D2, D3, output Q);
  gear_out gear (SCLK, ECLK, {D3, D2, D1, D0}, Q);
endmodule

module TSHX2DQA (input SCLK, ECLK, RST, DQSW270, T0, T1, output Q);
  gear_out gear (SCLK, ECLK, {T1, T1, T0, T0}, Q);
endmodule

module TSHX2DQSA (input SCLK, ECLK, RST, DQSW, T0, T1, output Q);
  gear_out gear (SCLK, ECLK, {T1, T1, T0, T0}, Q);
endmodule

// READ opens a gate for 10 beats, which each step of READCLKSEL makes a beat later. Only what
// arrives through the gate is captured, so 3 of the 8 delays catch the whole of a burst.
module DQSBUFM #(
    parameter DQS_LI_DEL_ADJ = "", DQS_LI_DEL_VAL = 0, DQS_LO_DEL_ADJ = "", DQS_LO_DEL_VAL = 0
) (
    input SCLK, ECLK, RST, DDRDEL, PAUSE, DQSI, READ0, READ1,
    input READCLKSEL0, READCLKSEL1, READCLKSEL2,
    input RDLOADN, RDMOVE, RDDIRECTION, WRLOADN, WRMOVE, WRDIRECTION,
    output DQSR90, DQSW, DQSW270, BURSTDET, DATAVALID,
    output RDPNTR0, RDPNTR1, RDPNTR2, WRPNTR0, WRPNTR1, WRPNTR2
);
  reg [9:0] reads = 0;
  reg [2:0] strobes = 0;
  reg is_open = 0, was_open = 0;
  always @(posedge ECLK or negedge ECLK) begin
    reads <= {reads[8:0], READ0};
    is_open <= |reads[{1'b0, READCLKSEL2, READCLKSEL1, READCLKSEL0}+:3] && !PAUSE;
    was_open <= is_open;
    if (is_open) strobes <= (was_open ? strobes : 0) + DQSI;
  end
  assign {DQSR90, BURSTDET} = {is_open, strobes == 4};
  assign {DQSW, DQSW270, DATAVALID, RDPNTR0, RDPNTR1, RDPNTR2, WRPNTR0, WRPNTR1, WRPNTR2} = 0;
endmodule

module IDDRX2DQA (
    input SCLK, ECLK, RST, DQSR90, D, RDPNTR0, RDPNTR1, RDPNTR2, WRPNTR0, WRPNTR1, WRPNTR2,
    output reg Q0 = 0, output reg Q1 = 0, output reg Q2 = 0, output reg Q3 = 0
);
  reg [18:0] beats = 0;
  always @(posedge ECLK or negedge ECLK) beats <= {beats[17:0], D & DQSR90};
  always @(posedge SCLK) {Q0, Q1, Q2, Q3} <= beats[18:15];
endmodule
