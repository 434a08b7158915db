// AXI4 ports on a Memory, with the behaviour of sim/testbench/memory.py: a read takes its data
// when its address is accepted, and a write takes effect only with its response.
//
// Each cycle a port is served (draws on bandwidth), drives its pins, and then samples them. `serve`
// returns false if the port had a beat to move, but the memory had no bandwidth for it.
#pragma once

#include <stdexcept>
#include <string>

#include "memory.h"
#include "ring.h"

constexpr uint8_t AXI_OKAY = 0, AXI_DECERR = 3;
constexpr unsigned AXI_PAGE_BYTES = 4096, MAX_BEAT_BYTES = 128;
constexpr unsigned QUEUED_BEATS = 16, QUEUED_BURSTS = 256;

struct AddressPins {
    const uint64_t* addr;
    const uint8_t *len, *valid;
    uint8_t* ready;
};

struct ReadPins {
    unsigned width;
    AddressPins ar;
    void* data;
    uint8_t *resp, *last, *valid;
    const uint8_t* ready;
};

struct WritePins {
    unsigned width;
    AddressPins aw;
    const void *data, *strb;
    const uint8_t *last, *valid;
    uint8_t *ready, *bresp, *bvalid;
    const uint8_t* bready;
};

struct Burst {
    void accept(const AddressPins& pins, unsigned width, Memory& memory) {
        address = *pins.addr, bytes = (*pins.len + 1) * width, served = 0;
        if (address % width || address % AXI_PAGE_BYTES + bytes > AXI_PAGE_BYTES)
            throw std::runtime_error("an AXI burst is unaligned or crosses 4 KiB");
        tier = memory.tier_at(address);
    }

    uint8_t response() const { return tier ? AXI_OKAY : AXI_DECERR; }

    uint64_t address;
    unsigned bytes, served;
    Tier* tier;
    Cycle due;
    std::vector<uint8_t> data, strobes;
};

// Hands a finished burst's buffer to the next one, while it is still in the CPU's cache.
class Buffers {
public:
    void lend(std::vector<uint8_t>& to, size_t size) {
        if (!spare_.empty()) to.swap(spare_.back()), spare_.pop_back();
        if (to.size() < size) to.resize(size);
    }

    void reclaim(std::vector<uint8_t>& from) { spare_.emplace_back().swap(from); }

private:
    std::vector<std::vector<uint8_t>> spare_;
};

class ReadPort {
public:
    ReadPort(const ReadPins& pins, Memory& memory) : pins_{pins}, memory_{memory} {}

    bool serve(Cycle now) {
        *pins_.ar.ready = !bursts_.full();
        if (holding_) return true;
        *pins_.valid = 0;
        if (bursts_.empty() || now < bursts_[0].due) return true;
        Burst& burst = bursts_[0];
        if (burst.tier) {
            if (!burst.tier->reads.take(now, pins_.width)) return false;
            burst.tier->bytes_read += pins_.width;
        }
        std::memcpy(pins_.data, &burst.data[burst.served], pins_.width);
        burst.served += pins_.width;
        *pins_.resp = burst.response();
        *pins_.last = burst.served == burst.bytes;
        *pins_.valid = holding_ = true;
        if (*pins_.last) buffers_.reclaim(burst.data), bursts_.pop();
        return true;
    }

    void sample(Cycle now) {
        if (*pins_.ready) holding_ = false;
        if (!(*pins_.ar.valid && *pins_.ar.ready)) return;
        Burst& burst = bursts_.push();
        burst.accept(pins_.ar, pins_.width, memory_);
        burst.due = now + memory_.delay(burst.tier);
        buffers_.lend(burst.data, burst.bytes);
        if (burst.tier) std::memcpy(burst.data.data(), memory_.at(burst.address), burst.bytes);
    }

private:
    ReadPins pins_;
    Memory& memory_;
    bool holding_ = false;
    Buffers buffers_;
    Ring<Burst, QUEUED_BURSTS> bursts_;
};

class WritePort {
public:
    WritePort(const WritePins& pins, Memory& memory) : pins_{pins}, memory_{memory} {}

    bool serve(Cycle now) {
        const bool served = beats_.empty() || filled_ == bursts_.size() || fill(now);
        if (!responding_ && filled_ && now >= bursts_[0].due) land(now);
        *pins_.bvalid = responding_;
        *pins_.aw.ready = !bursts_.full();
        *pins_.ready = !beats_.full();
        return served;
    }

    void sample() {
        if (*pins_.bready) responding_ = false;
        if (*pins_.aw.valid && *pins_.aw.ready) {
            Burst& burst = bursts_.push();
            burst.accept(pins_.aw, pins_.width, memory_);
            data_buffers_.lend(burst.data, burst.bytes);
            strobe_buffers_.lend(burst.strobes, burst.bytes / 8);
        }
        if (*pins_.valid && *pins_.ready) {
            Beat& beat = beats_.push();
            std::memcpy(beat.data, pins_.data, pins_.width);
            std::memcpy(beat.strobes, pins_.strb, pins_.width / 8);
            beat.last = *pins_.last;
        }
    }

private:
    struct Beat {
        uint8_t data[MAX_BEAT_BYTES], strobes[MAX_BEAT_BYTES / 8];
        bool last;
    };

    bool fill(Cycle now) {
        Burst& burst = bursts_[filled_];
        if (burst.tier) {
            if (!burst.tier->writes().take(now, pins_.width)) return false;
            burst.tier->bytes_written += pins_.width;
        }
        const Beat& beat = beats_[0];
        std::memcpy(&burst.data[burst.served], beat.data, pins_.width);
        std::memcpy(&burst.strobes[burst.served / 8], beat.strobes, pins_.width / 8);
        burst.served += pins_.width;
        if (beat.last != (burst.served == burst.bytes))
            throw std::runtime_error("wlast is not on the last beat of an AXI burst");
        if (beat.last) burst.due = now + memory_.delay(burst.tier), filled_++;
        beats_.pop();
        return true;
    }

    void land(Cycle now) {
        Burst& burst = bursts_[0];
        if (burst.tier) store(burst);
        memory_.last_write = now;
        *pins_.bresp = burst.response();
        responding_ = true;
        data_buffers_.reclaim(burst.data), strobe_buffers_.reclaim(burst.strobes);
        bursts_.pop(), filled_--;
    }

    void store(const Burst& burst) {
        uint8_t* to = memory_.at(burst.address);
        const uint8_t* from = burst.data.data();
        for (unsigned word = 0; word < burst.bytes / 8; word++, to += 8, from += 8) {
            const uint8_t strobes = burst.strobes[word];
            if (strobes == 0xFF) {
                std::memcpy(to, from, 8);
                continue;
            }
            for (unsigned byte = 0; byte < 8; byte++)
                if (strobes >> byte & 1) to[byte] = from[byte];
        }
    }

    WritePins pins_;
    Memory& memory_;
    bool responding_ = false;
    size_t filled_ = 0;  // bursts that have all their data
    Buffers data_buffers_, strobe_buffers_;
    Ring<Beat, QUEUED_BEATS> beats_;
    Ring<Burst, QUEUED_BURSTS> bursts_;
};
