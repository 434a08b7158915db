// Priority flow control: its frames, and the time for which it holds a link.
#pragma once

#include <utility>

#include "mac.h"

namespace pfc {

constexpr unsigned QUANTUM_BYTES = 64, LONGEST_PAUSE = 0xFFFF, PRIORITIES = 8;
constexpr uint8_t HEADER[] = {0x01, 0x80, 0xC2, 0, 0, 0x01, 0x02, 0,
                              0,    0,    0,    0, 0x88, 0x08, 0x01, 0x01};
constexpr size_t ETHERTYPE = 12, ENABLE = 17, TIMES = 18;

inline bool is_pause(const Frame& frame) {
    return std::equal(HEADER + ETHERTYPE, std::end(HEADER), &frame.bytes[ETHERTYPE]);
}

// All traffic is of one class, whichever the NIC names.
inline unsigned quanta_of(const Frame& frame) {
    unsigned quanta = 0;
    for (unsigned priority = 0; priority < PRIORITIES; priority++) {
        const uint8_t* time = &frame.bytes[TIMES + 2 * priority];
        if (frame.bytes[ENABLE] >> priority & 1)
            quanta = std::max<unsigned>(quanta, time[0] << 8 | time[1]);
    }
    return quanta;
}

// The longest pause of every priority, or its end.
inline Frame frame(bool pauses) {
    Frame frame{0, {std::begin(HEADER), std::end(HEADER)}};
    frame.bytes.resize(MIN_FRAME_BYTES);
    frame.bytes[ENABLE] = 0xFF;
    std::memset(&frame.bytes[TIMES], pauses ? 0xFF : 0, 2 * PRIORITIES);
    return frame;
}

class Timer {
public:
    // Replaces any pause that is under way.
    void pause(double now, double until) {
        total_ += std::max(0.0, std::min(now, until_) - since_);
        since_ = now, until_ = until;
    }

    bool is_paused(double now) const { return now < until_; }

    // The time paused since the last call.
    double take_total(double now) {
        pause(now, until_);
        return std::exchange(total_, 0);
    }

private:
    double since_ = 0, until_ = 0, total_ = 0;
};

}  // namespace pfc
