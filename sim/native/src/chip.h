// A chip, put together from a Verilated shell and an instance of each engine and NIC.
#pragma once

#include <verilated.h>

#include "Vmtia_engine.h"
#include "Vmtia_nic.h"
#include "Vtop.h"
#include "axi.h"
#include "grid.h"
#include "host.h"
#include "mac.h"

// An output of the chip that is logged whenever its lowest bit is set.
struct ProbePins {
    const void* payload;
    size_t bytes;
};

struct Pins {
    HostPins host;
    GridPins grid;
    std::vector<ReadPins> reads;
    std::vector<WritePins> writes;
    std::vector<MacPins> macs;
    std::vector<ProbePins> probes;
};

class Chip {
public:
    Chip(VerilatedContext& context, bool open_gates)
        : shell{std::make_unique<Vtop>(&context, "chip")}, open_gates_{open_gates} {
        const auto make = [&](auto& blocks, int count, const std::string& name) {
            using Block = std::remove_reference_t<decltype(*blocks[0])>;
            for (int index = 0; index < count; index++)
                blocks.push_back(std::make_unique<Block>(&context, (name + std::to_string(index)).c_str()));
            for (auto& block : blocks) block->open_gates = open_gates, block->tick = 0;
        };
        make(engines, engine_count(), "engine");
        make(nics, nic_count(), "nic");
    }

    template <typename Action>
    void each_part(Action action) {
        action(*shell);
        each_block(action);
    }

    template <typename Action>
    void each_block(Action action) {
        for (auto& engine : engines) action(*engine);
        for (auto& nic : nics) action(*nic);
    }

    void reset() {
        constexpr int RESET_CYCLES = 4;
        each_part([](auto& part) { part.rst = 1, part.clk = 1, part.eval(); });
        for (int cycle = 0; cycle < RESET_CYCLES; cycle++) settle(), rise();
        each_part([](auto& part) { part.rst = 0, part.eval(); });
    }

    // The low half of a cycle. One pass is enough, as a block's outputs come from flip-flops.
    void settle() {
        copy_to_shell();
        shell->clk = 0;
        shell->eval();
        copy_to_blocks();
        if (!open_gates_) return;  // the blocks have both halves in `rise`
        each_block([](auto& block) { block.clk = 0, block.eval(); });
        if (!block_outputs_held()) throw std::runtime_error("a block's output follows its input");
    }

    void rise() {
        shell->clk = 1;
        shell->eval();
        each_block([&](auto& block) { block.clk = 1, block.tick ^= !open_gates_, block.eval(); });
    }

    bool interrupt() const { return shell->irq; }
    Pins find_pins();

private:
    static int engine_count();
    static int nic_count();
    void copy_to_shell();
    void copy_to_blocks();
    bool block_outputs_held() const;

    std::unique_ptr<Vtop> shell;
    std::vector<std::unique_ptr<Vmtia_engine>> engines;
    std::vector<std::unique_ptr<Vmtia_nic>> nics;
    bool open_gates_;  // the mode that takes no short cut
};

#include "wiring.h"  // generated: defines what is only declared above
