// One rank: a Verilated chip with its host, memory, grid and MACs.
#pragma once

#include <verilated.h>
#if VM_TRACE
#include <verilated_fst_c.h>
#endif

#include "chip.h"

struct ProbeEvent {
    uint64_t cycle, probe, payload[2];
};

class Node {
public:
    static constexpr Cycle NEVER = ~Cycle{0};

    Node(Memory own_memory, double link_bytes_per_cycle, bool open_gates)
        : memory{std::move(own_memory)} {
        context_.threads(1);
        context_.traceEverOn(VM_TRACE);
        Verilated::threadContextp(&context_);
        chip_ = std::make_unique<Chip>(context_, open_gates);
        pins_ = chip_->find_pins();
        reads_.reserve(pins_.reads.size()), writes_.reserve(pins_.writes.size());
        for (auto& pins : pins_.reads) reads_.emplace_back(pins, memory);
        for (auto& pins : pins_.writes) writes_.emplace_back(pins, memory);
        for (auto& pins : pins_.macs) macs.emplace_back(pins, link_bytes_per_cycle);
        chip_->reset();
    }

    ~Node() {
        Verilated::threadContextp(&context_);
        chip_->each_part([](auto& part) { part.final(); });
    }

    // Stops short of `until` if the host is to act first, or a task ends.
    void run(Cycle until) {
        Verilated::threadContextp(&context_);
        for (Cycle& now = cycle; now < until && !wakes_host() && !grid.has_ended(now); now++) {
            drive(now);
            chip_->settle();
            dump_waves(now, 0);
            sample(now);
            chip_->rise();
            dump_waves(now, 1);
        }
    }

    bool wakes_host() const {
        const bool due = cycle >= wake_at || (wake_on_interrupt && interrupted_at != NEVER);
        return due && host.queue.empty();
    }

    void record_waves(const char* path, Cycle from, Cycle until, double clock_hz) {
#if VM_TRACE
        Verilated::threadContextp(&context_);
        waves_ = std::make_unique<VerilatedFstC>();
        chip_->each_part([&](auto& part) { part.trace(waves_.get(), 99); });
        waves_->open(path);
        waves_from_ = from, waves_until_ = until, ps_per_edge_ = 1e12 / clock_hz / 2;
#else
        throw std::runtime_error("this build cannot record waves");
#endif
    }

    Memory memory;
    Host host;
    Grid grid;
    std::vector<Mac> macs;
    Cycle cycle = 0;  // the next to simulate
    Cycle wake_at = NEVER;
    bool wake_on_interrupt = false;
    Cycle interrupted_at = NEVER;  // when the interrupt rose, while it is high
    bool probing = false;
    std::vector<ProbeEvent> probe_events;

private:
    void drive(Cycle now) {
        host.drive(pins_.host);
        grid.drive(pins_.grid);
        for (Mac& mac : macs) mac.drive(now);
        // The first port to go without bandwidth is the first to be served next time.
        bool refused = false;
        const size_t reads = reads_.size(), own = reads + writes_.size(), ports = own + grid.ports();
        if (first_port_ >= ports) first_port_ = 0;
        for (size_t turn = 0, index = first_port_; turn < ports; turn++) {
            const bool served = index < reads ? reads_[index].serve(now)
                                : index < own ? writes_[index - reads].serve(now)
                                              : grid.serve(index - own, now, memory);
            if (!served && !refused) refused = true, first_port_ = index;
            if (++index == ports) index = 0;
        }
    }

    void sample(Cycle now) {
        host.sample(pins_.host);
        if (grid.is_running()) memory.last_write = now;  // a run is not stuck while a task runs
        grid.sample(pins_.grid);
        for (Mac& mac : macs) mac.sample(now);
        for (ReadPort& port : reads_) port.sample(now);
        for (WritePort& port : writes_) port.sample();
        interrupted_at = chip_->interrupt() ? std::min(interrupted_at, now) : NEVER;
        for (size_t index = 0; probing && index < pins_.probes.size(); index++) {
            const ProbePins& probe = pins_.probes[index];
            if (!(*static_cast<const uint8_t*>(probe.payload) & 1)) continue;
            ProbeEvent& event = probe_events.emplace_back(ProbeEvent{now, index, {}});
            std::memcpy(&event.payload, probe.payload, probe.bytes);
        }
    }

    void dump_waves([[maybe_unused]] Cycle now, [[maybe_unused]] int level) {
#if VM_TRACE
        if (waves_ && now >= waves_from_ && now < waves_until_)
            waves_->dump(uint64_t((2 * now + level) * ps_per_edge_));
#endif
    }

    VerilatedContext context_;
    std::unique_ptr<Chip> chip_;
    Pins pins_;
    std::vector<ReadPort> reads_;
    std::vector<WritePort> writes_;
    size_t first_port_ = 0;
#if VM_TRACE
    std::unique_ptr<VerilatedFstC> waves_;
    Cycle waves_from_, waves_until_;
    double ps_per_edge_;
#endif
};
