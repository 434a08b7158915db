"""The graph that is mapped does what the RTL does, and what cannot be timed is refused."""

import gc
import random

import pytest
from amaranth import ClockDomain, Module
from amaranth.sim import Simulator

from rtl.common.streams import Arbiter, Fifo
from rtl.export.ports import standard_ports
from sim.make._timing.assumptions import handover_ps
from sim.make._timing.blocks import BLOCKS
from sim.make._timing.extraction import extract
from sim.make._timing.logic import Kind
from sim.make._timing.synthesis import synthesize
from sim.tools.process import ToolError
from sim.tools.sources import verilog_files


def logic_of(body, *, others=""):
    text = f"module top(input clk, input [15:0] a, b, output [15:0] y);\n{body}\nendmodule\n"
    return extract(synthesize({"top.v": text + others}, "top", ()), ())


def bit_names(port):
    width = len(port.value)
    return [port.name] if width == 1 else [f"{port.name}[{bit}]" for bit in range(width)]


def clock_once(logic, registers, inputs):
    """Gives the outputs before the edge, by name, and updates `registers`."""
    nodes = [0] * len(logic.nodes)
    for start in logic.starts[1:]:
        is_port = start.kind == Kind.PORT
        nodes[start.node] = inputs[start.name] if is_port else 1 - registers.get(start.node, 0)
    for node, literals in enumerate(logic.nodes):
        if literals:
            nodes[node] = all(nodes[literal >> 1] != literal & 1 for literal in literals)
    values = {end: nodes[end.literal >> 1] ^ end.literal & 1 for end in logic.ends}
    registers |= {end.start: value for end, value in values.items() if end.kind == Kind.REGISTER}
    return {end.name: value for end, value in values.items() if end.kind == Kind.PORT}


@pytest.mark.parametrize(
    "make",
    [BLOCKS["lane"].design, lambda: Arbiter(20, inputs=5), lambda: Fifo(20, depth=7)],
    ids=["lane", "arbiter", "queue"],
)
def test_the_graph_agrees_with_amaranths_simulator(make):
    logic = extract(synthesize(verilog_files(make(), "top", plain=True), "top", ()), ())
    top = Module()
    top.domains.sync = domain = ClockDomain()
    top.submodules.design = design = make()
    ports = list(standard_ports(design))
    generator, registers, seen = random.Random(1), {}, set()

    async def bench(context):
        for cycle in range(120):
            inputs = {"rst": int(cycle in (0, 90))}
            context.set(domain.rst, inputs["rst"])
            for port in (port for port in ports if port.is_input):
                value = generator.getrandbits(len(port.value)) | (port.name == "enable")
                context.set(port.value, value)
                inputs |= {name: value >> bit & 1 for bit, name in enumerate(bit_names(port))}
            outputs = clock_once(logic, registers, inputs)
            for port in (port for port in ports if not port.is_input and cycle):
                value = sum(outputs[name] << bit for bit, name in enumerate(bit_names(port)))
                assert value == context.get(port.value), f"{port.name} in cycle {cycle}"
                seen.add(value)
            await context.tick()

    simulator = Simulator(top)
    simulator.add_clock(1e-9)
    simulator.add_testbench(bench)
    simulator.run()
    assert len(seen) > 20


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("wire [15:0] x = a & ~(x ^ b); assign y = x;", "a combinational loop runs through"),
        ("reg [15:0] x; always @* if (b[0]) x = a; assign y = x;", "which cannot be timed"),
        ("reg [15:0] x; always @(posedge b[0]) x <= a; assign y = x;", "not clocked by the rising"),
        ("reg [15:0] x; always @(negedge clk) x <= a; assign y = x;", "not clocked by the rising"),
        ("wire [15:0] x; assign y = a ^ x;", r"nothing drives x\[0\]"),
        ("box inner(.a(a), .y(y));", "inner is a black box"),
    ],
)
def test_what_cannot_be_timed_is_refused(body, complaint):
    box = "(* blackbox *) module box(input [15:0] a, output [15:0] y); endmodule\n"
    with pytest.raises(ToolError, match=complaint):
        logic_of(body, others=box)


@pytest.mark.parametrize(
    ("words", "clocked_read", "flip_flops", "ram_bits"),
    [(64, True, 65 * 16, 0), (65, True, 0, 65 * 16), (65, False, 65 * 16, 0)],
)
def test_a_memory_is_a_ram_only_if_it_is_large_and_its_read_is_clocked(
    words, clocked_read, flip_flops, ram_bits
):
    logic = logic_of(f"""
        reg [15:0] words [0:{words - 1}];
        reg [15:0] x;
        always @(posedge clk) if (b[15]) words[b[6:0]] <= a;
        always @({"posedge clk" if clocked_read else "*"}) x <= words[b[13:7]];
        assign y = x;
    """)
    assert sum(end.kind == Kind.REGISTER for end in logic.ends) == flip_flops
    assert logic.ram_bits == ram_bits


@pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")
def test_only_an_engine_hands_over_early_and_only_to_those_that_count_on_it():
    """If one side of a port took a signal as early and the other did not, a path could hide."""
    early = {}
    for name, block in BLOCKS.items():
        for port in standard_ports(block.design()):
            if handover_ps(port.name) != handover_ps("any"):
                early.setdefault((name, port.is_input), set()).add(port.name)
    gc.collect()  # now, while the warning is ignored
    members = ("fault", "finished", "finished_stream")
    assert early == {
        ("engine", False): {"requests_valid", *(f"link_{member}" for member in members)},
        ("control", True): {f"engines{n}_{member}" for n in range(16) for member in members},
    }
    for in_chip in ("engine9.requests__valid", "engine9.link__fault", "control.engines__9__fault"):
        assert handover_ps(in_chip) == handover_ps("link_fault")


def test_a_late_input_may_not_pass_through_to_an_early_output():
    text = "module top(input clk, a, output link_fault); assign link_fault = a; endmodule"
    with pytest.raises(ToolError, match="link_fault is due before a"):
        extract(synthesize({"top.v": text}, "top", ()), ())
