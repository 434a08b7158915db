// A chip's memory: sparse storage, and the latency and bandwidth of each tier.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

#include "random.h"

using Cycle = uint64_t;

// A budget of bytes that ports draw on, a beat at a time.
class Bandwidth {
public:
    explicit Bandwidth(double bytes_per_cycle) : cycles_per_byte_{1 / bytes_per_cycle} {}

    bool take(Cycle now, unsigned bytes) {
        if (spent(now)) return false;
        spend(now, bytes);
        return true;
    }

    bool spent(Cycle now) const { return spent_until_ >= now + 1; }

    void spend(Cycle now, double bytes) {
        spent_until_ = std::max<double>(spent_until_, now) + bytes * cycles_per_byte_;
    }

private:
    double cycles_per_byte_;
    double spent_until_ = 0;
};

struct TierSpec {
    uint64_t base, bytes, latency, duplex;
    double bytes_per_cycle;
};

struct Tier {
    explicit Tier(const TierSpec& spec)
        : spec{spec}, reads{spec.bytes_per_cycle}, own_writes{spec.bytes_per_cycle} {}

    Bandwidth& writes() { return spec.duplex ? own_writes : reads; }

    TierSpec spec;
    Bandwidth reads, own_writes;
    double bytes_read = 0, bytes_written = 0;  // a kernel's beat may hold part of a byte
};

class Memory {
public:
    static constexpr uint8_t UNWRITTEN = 0xA5;

    Memory(const TierSpec* specs, size_t count, unsigned jitter, uint64_t seed)
        : tiers(specs, specs + count), jitter_{jitter}, random_{seed} {}

    Tier* tier_at(uint64_t address) {
        for (Tier& tier : tiers)
            if (address - tier.spec.base < tier.spec.bytes) return &tier;
        return nullptr;
    }

    Cycle delay(const Tier* tier) {
        return (tier ? tier->spec.latency : 1) + (jitter_ ? random_.below(jitter_ + 1) : 0);
    }

    // Valid up to the next multiple of the page size, so for the whole of any AXI burst.
    uint8_t* at(uint64_t address) {
        auto& page = pages_[address / PAGE_BYTES];
        if (!page) {
            page.reset(new uint8_t[PAGE_BYTES]);
            std::memset(page.get(), UNWRITTEN, PAGE_BYTES);
        }
        return page.get() + address % PAGE_BYTES;
    }

    void copy(uint64_t address, uint8_t* host, uint64_t length, bool to_host) {
        while (length) {
            const uint64_t count = std::min(length, PAGE_BYTES - address % PAGE_BYTES);
            to_host ? std::memcpy(host, at(address), count) : std::memcpy(at(address), host, count);
            address += count, host += count, length -= count;
        }
    }

    // Frees the pages that lie wholly in the range, which then read as if never written.
    void discard(uint64_t address, uint64_t length) {
        const uint64_t first = (address + PAGE_BYTES - 1) / PAGE_BYTES, end = (address + length) / PAGE_BYTES;
        for (auto page = pages_.begin(); page != pages_.end();)
            page = page->first >= first && page->first < end ? pages_.erase(page) : std::next(page);
    }

    std::vector<Tier> tiers;
    Cycle last_write = 0;

private:
    static constexpr uint64_t PAGE_BYTES = 64 * 1024;

    std::unordered_map<uint64_t, std::unique_ptr<uint8_t[]>> pages_;
    unsigned jitter_;
    Random random_;
};
