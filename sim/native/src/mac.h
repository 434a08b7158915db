// The MAC of one NIC: paces what it sends to the wire's rate, and delivers what arrives.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <vector>

#include "memory.h"
#include "wire.h"  // generated from rtl/spec/wire.py

struct Frame {
    size_t wire_bytes() const { return std::max(bytes.size(), MIN_FRAME_BYTES) + FRAMING_BYTES; }

    double time;  // the cycle in which its last bit leaves, or arrives
    std::vector<uint8_t> bytes;
};

struct FramePins {
    void *data, *keep;
    uint8_t *last, *valid;
};

struct MacPins {
    unsigned width;
    FramePins tx, rx;
    uint8_t* tx_ready;
};

class Mac {
public:
    Mac(const MacPins& pins, double bytes_per_cycle) : pins_{pins}, rate_{bytes_per_cycle} {}

    void drive(Cycle now) {
        *pins_.tx_ready = (busy_until_ - now) * rate_ < FIFO_BYTES;
        *pins_.rx.valid = 0;
        if (arriving.empty()) return;
        const Frame& frame = arriving.front();
        const size_t left = frame.bytes.size() - delivered_;
        const size_t later_beats = (left - 1) / pins_.width;
        if (now + later_beats < frame.time) return;

        const size_t count = std::min<size_t>(left, pins_.width);
        const uint64_t keep = ~0ull >> (64 - count);
        std::memcpy(pins_.rx.data, &frame.bytes[delivered_], count);
        std::memcpy(pins_.rx.keep, &keep, pins_.width / 8);
        *pins_.rx.valid = 1;
        *pins_.rx.last = count == left;
        delivered_ += count;
        if (count == left) arriving.pop_front(), delivered_ = 0;
    }

    void sample(Cycle now) {
        if (!*pins_.tx.valid) {
            if (!partial_.empty()) throw std::runtime_error("a NIC left a gap inside a frame");
            return;
        }
        if (!*pins_.tx_ready) return;
        uint64_t keep = 0;
        std::memcpy(&keep, pins_.tx.keep, pins_.width / 8);
        size_t count = __builtin_popcountll(keep);
        if (!count || keep != ~0ull >> (64 - (*pins_.tx.last ? count : pins_.width)))
            throw std::runtime_error("a NIC sent a beat with a wrong tkeep");
        const auto* data = static_cast<const uint8_t*>(pins_.tx.data);
        partial_.insert(partial_.end(), data, data + count);

        busy_until_ = std::max<double>(busy_until_, now) + count / rate_;
        if (!*pins_.tx.last) return;
        Frame& frame = leaving.emplace_back(Frame{0, partial_});
        frame.time = busy_until_ += (frame.wire_bytes() - partial_.size()) / rate_;
        partial_.clear();
    }

    std::vector<Frame> leaving;
    std::deque<Frame> arriving;

private:
    static constexpr double FIFO_BYTES = 256;

    MacPins pins_;
    double rate_;
    double busy_until_ = 0;
    std::vector<uint8_t> partial_;
    size_t delivered_ = 0;
};
