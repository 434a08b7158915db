// One direction of a gigabit link: both PHYs and the cable. It moves a byte in each cycle.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <random>
#include <vector>

constexpr int IDLE = -1;  // in place of a byte, between frames
constexpr unsigned PREAMBLE_BYTES = 8, GAP_BYTES = 12;

class Cable {
public:
    double spoil_probability = 0;
    uint64_t spoilt_frames = 0;

    explicit Cable(uint64_t seed) : random_(seed) { line_.fill(IDLE); }

    // Takes the sender's byte, and gives the receiver's.
    int cycle(int byte) {
        if (byte != IDLE && length_ == 0) {
            const bool spoils = (random_() >> 11) * 0x1p-53 < spoil_probability;
            victim_ = spoils ? PREAMBLE_BYTES + 1 + random_() % LONGEST_FRAME : 0;
        }
        // The last byte that entered is spoilt if it is the chosen one, or the frame ends short.
        if (victim_ && length_ && (length_ == victim_ || byte == IDLE)) {
            line_[(at_ + line_.size() - 1) % line_.size()] ^= 1 << random_() % 8;
            victim_ = 0, ++spoilt_frames;
        }
        length_ = byte == IDLE ? 0 : length_ + 1;
        const int arrived = line_[at_];
        line_[at_] = byte;
        at_ = (at_ + 1) % line_.size();
        return arrived;
    }

private:
    static constexpr unsigned LONGEST_FRAME = 1100;
    std::array<int, 64> line_;  // 512 ns: two PHYs, and a short cable
    std::mt19937_64 random_;
    unsigned at_ = 0, length_ = 0, victim_ = 0;
};

// The far end of a cable that leads out of the simulation. Frames have their preamble and FCS.
class Peer {
public:
    std::deque<std::vector<uint8_t>> received;

    void send(const uint8_t* frame, uint64_t length) {
        waiting_.insert(waiting_.end(), frame, frame + length);
        waiting_.insert(waiting_.end(), GAP_BYTES, IDLE);
    }

    int cycle(int byte) {
        if (byte != IDLE) frame_.push_back(byte);
        else if (!frame_.empty()) received.emplace_back().swap(frame_);
        if (waiting_.empty()) return IDLE;
        const int next = waiting_.front();
        waiting_.pop_front();
        return next;
    }

private:
    std::deque<int> waiting_;
    std::vector<uint8_t> frame_;
};
