// Writes frames to a pcap file with nanosecond stamps, in the order in which they left.
// A failed write does not stop the run: `finish` reports it.
#pragma once

#include <cerrno>
#include <cmath>
#include <fstream>
#include <map>

#include "mac.h"

class Pcap {
public:
    Pcap(const char* path, double clock_hz) : ns_per_cycle_{1e9 / clock_hz} {
        constexpr uint32_t NANOSECOND_MAGIC = 0xA1B23C4D, VERSION_2_4 = 0x0004'0002, ETHERNET = 1;
        file_.open(path, std::ios::binary);
        write_words({NANOSECOND_MAGIC, VERSION_2_4, 0, 0, 0xFFFF, ETHERNET});
        flush();
    }

    void add(const Frame& frame) { waiting_.emplace(frame.time, frame.bytes); }

    // No frame that is added later may have left before `cycle`.
    void flush_until(double cycle) {
        for (; !waiting_.empty() && waiting_.begin()->first < cycle; waiting_.erase(waiting_.begin())) {
            const auto& [time, bytes] = *waiting_.begin();
            const uint64_t ns = std::llround(time * ns_per_cycle_);
            const uint32_t size = bytes.size();
            write_words({uint32_t(ns / 1'000'000'000), uint32_t(ns % 1'000'000'000), size, size});
            file_.write(reinterpret_cast<const char*>(bytes.data()), size);
        }
        flush();
    }

    // Writes the rest, and gives the errno of the first failure, or 0.
    int finish() {
        flush_until(INFINITY);
        return error_;
    }

private:
    void flush() {
        if (!file_.flush() && !error_) error_ = errno ? errno : EIO;
    }

    void write_words(std::initializer_list<uint32_t> words) {
        file_.write(reinterpret_cast<const char*>(words.begin()), 4 * words.size());
    }

    double ns_per_cycle_;
    std::ofstream file_;
    int error_ = 0;
    std::multimap<double, std::vector<uint8_t>> waiting_;
};
