// A DDR3 chip of 4 Gb and 16 bits, at its pins. It throws at a command that JESD79-3 forbids.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <unordered_map>

// What the FPGA drives. Bit n of `mask`, `strobe` and `drives_strobe` is for lane n.
struct DramPins {
    bool clock, clock_enable, ras_n, cas_n, we_n;
    unsigned bank, address, mask, data, drives_data, strobe, drives_strobe;
};

class Dram {
public:
    static constexpr uint64_t BYTES = 512 << 20;
    unsigned data = 0, strobe = 0;  // what the chip drives

    explicit Dram(double clock_hz) : clock_hz_(clock_hz) {}

    // A row is 2 KiB, and consecutive rows are in consecutive banks, as LiteDRAM lays them out.
    uint8_t& byte(uint64_t address) {
        auto [row, is_new] = rows_.try_emplace(address / ROW_BYTES);
        if (is_new) row->second.fill(UNWRITTEN);
        return row->second[address % ROW_BYTES];
    }

    // Call it after each edge of the clock that the FPGA's pins follow.
    void beat(const DramPins& pins) {
        ++now_;
        Slot& slot = slots_[now_ % slots_.size()];
        if (slot.target) store(slot, pins);
        if (slot.drives & (pins.drives_strobe | (pins.drives_data ? 3 : 0)))
            fail("the FPGA drives the data pins during a read");
        data = slot.data, strobe = slot.strobe;
        slot = {};
        if (pins.clock && !before_.clock && pins.clock_enable) command(pins);
        before_ = pins;
    }

private:
    static constexpr unsigned ROW_BYTES = 2048, BANKS = 8, BURST = 8, LANES = 2;
    static constexpr unsigned ALL_BANKS = 1 << 10;  // A10, which also asks for an auto-precharge
    static constexpr uint8_t UNWRITTEN = 0xA5;
    // The beats that each lane's reads take to arrive, so that levelling has something to find.
    static constexpr std::array<unsigned, LANES> FLIGHT{1, 2};
    enum Command { MODE, REFRESH, PRECHARGE, ACTIVATE, WRITE, READ, CALIBRATE, NOTHING };

    struct Bank {
        bool is_open = false;
        unsigned row = 0;
        uint64_t may_activate = 0, may_access = 0, may_precharge = 0;
    };
    struct Slot {  // what happens on the data pins in one beat
        uint8_t* target = nullptr;
        bool rising = false;
        unsigned data = 0, strobe = 0, drives = 0;
    };

    [[noreturn]] static void fail(const std::string& what) {
        throw std::runtime_error("the DRAM was misused: " + what);
    }

    void require(uint64_t time, const char* rule) const {
        if (now_ < time) fail(std::string("a command came too soon for ") + rule);
    }

    // The beat at which both so many cycles and so many nanoseconds have passed.
    uint64_t after(unsigned cycles, double ns = 0) const {
        return now_ + 2 * std::max<uint64_t>(cycles, std::ceil(ns * clock_hz_ / 1e9));
    }

    unsigned read_latency() const { return 4 + (modes_[0] >> 4 & 7) + (modes_[0] & 4 ? 8 : 0); }
    unsigned write_latency() const { return 5 + (modes_[2] >> 3 & 7); }

    // The times are those of Micron's MT41K256M16 at its grade -125.
    void command(const DramPins& pins) {
        const auto kind = Command(pins.ras_n << 2 | pins.cas_n << 1 | pins.we_n);
        if (kind == NOTHING) return;
        // From its reset, the controller refreshes a chip that the host has yet to start.
        if (!is_started_ && kind != MODE && kind != CALIBRATE) return;
        require(may_command_, "tRFC, tMRD or tZQ");
        Bank& bank = banks_[pins.bank];
        if (kind == MODE || kind == REFRESH || kind == CALIBRATE) {
            for (const Bank& each : banks_) {
                if (each.is_open) fail("a command for the whole chip came while a row was open");
                require(each.may_activate, "tRP");
            }
        }
        switch (kind) {
        case MODE:
            modes_[pins.bank % 4] = pins.address;
            loaded_modes_ |= 1 << pins.bank;
            may_command_ = after(4);
            break;
        case CALIBRATE:
            is_started_ |= loaded_modes_ == 0b1111 && pins.address & ALL_BANKS;
            if (is_started_) may_command_ = after(pins.address & ALL_BANKS ? 512 : 64);
            break;
        case REFRESH: may_command_ = after(0, 260); break;
        case PRECHARGE:
            for (Bank& each : banks_) {
                if (!each.is_open || !(pins.address & ALL_BANKS || &each == &bank)) continue;
                require(each.may_precharge, "tRAS, tRTP or tWR");
                close(each);
            }
            break;
        case ACTIVATE:
            if (bank.is_open) fail("a bank that was open was activated");
            require(bank.may_activate, "tRP");
            require(may_activate_, "tRRD");
            bank = {true, pins.address, 0, after(0, 13.75), after(0, 35)};
            may_activate_ = after(4, 10);
            break;
        default: access(pins, bank, kind == WRITE);
        }
    }

    void close(Bank& bank) {
        bank.is_open = false;
        bank.may_activate = std::max(now_, bank.may_precharge) + (after(0, 13.75) - now_);
    }

    void access(const DramPins& pins, Bank& bank, bool writes) {
        if (!bank.is_open) fail("a bank that was closed was read or written");
        require(bank.may_access, "tRCD");
        require(writes ? may_write_ : may_read_, "tCCD or a turn of the data pins");
        const unsigned column = pins.address % (ROW_BYTES / LANES) / BURST * BURST;
        uint8_t* burst = &byte((uint64_t(bank.row) * BANKS + pins.bank) * ROW_BYTES + LANES * column);
        const uint64_t first = after(writes ? write_latency() : read_latency());
        for (unsigned beat = 0; beat < BURST; ++beat, burst += LANES) {
            if (writes) {
                Slot& slot = slots_[(first + beat) % slots_.size()];
                slot.target = burst, slot.rising = beat % 2 == 0;
                continue;
            }
            for (unsigned lane = 0; lane < LANES; ++lane) {
                Slot& slot = slots_[(first + beat + FLIGHT[lane]) % slots_.size()];
                slot.data |= burst[lane] << 8 * lane;
                slot.strobe |= (beat % 2 == 0) << lane;
                slot.drives |= 1 << lane;
            }
        }
        const uint64_t to_end = first + BURST - now_;
        may_read_ = writes ? after(4, 7.5) + to_end : after(4);
        may_write_ = writes ? after(4) : after(read_latency() + 6 - write_latency());
        bank.may_precharge = std::max(bank.may_precharge, writes ? after(0, 15) + to_end : after(4));
        if (pins.address & ALL_BANKS) close(bank);
    }

    // A strobe's edge takes the data that stood on the pins just before it.
    void store(const Slot& slot, const DramPins& pins) {
        if (pins.drives_strobe != 3 || pins.strobe != (slot.rising ? 3 : 0) ||
            before_.drives_data != 0xFFFF)
            fail("a write's data or strobes did not come when they were due");
        for (unsigned lane = 0; lane < LANES; ++lane)
            if (!(before_.mask >> lane & 1)) slot.target[lane] = before_.data >> 8 * lane;
    }

    double clock_hz_;
    std::unordered_map<uint64_t, std::array<uint8_t, ROW_BYTES>> rows_;
    std::array<Bank, BANKS> banks_{};
    std::array<Slot, 64> slots_{};
    std::array<unsigned, 4> modes_{};
    unsigned loaded_modes_ = 0;
    bool is_started_ = false;
    DramPins before_{};
    uint64_t now_ = 0, may_command_ = 0, may_activate_ = 0, may_read_ = 0, may_write_ = 0;
};
