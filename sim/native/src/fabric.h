// The switches: store and forward, with a finite buffer for each port, and PFC in both directions.
//
// A frame counts against the buffer of the port that it came in on, until it has left.
#pragma once

#include <cmath>
#include <map>
#include <tuple>
#include <unordered_map>

#include "mac.h"
#include "random.h"

struct PortSpec {
    uint64_t rank, nic, mac_address;
    uint64_t switch_id;  // ports reach only those of the same switch
    uint64_t buffer_bytes, pause_above, resume_below;
    double cable_cycles;  // one way, between NIC and switch
};

struct Impairments {
    double loss, duplication, reordering, corruption;
};

struct PortCounters {
    uint64_t frames, wire_bytes, impaired, overflows, unroutable, pauses_sent, pauses_received;
    uint64_t peak_buffer_bytes, wire_bytes_received;
};

class Fabric {
public:
    Fabric(double bytes_per_cycle, uint64_t seed) : rate_{bytes_per_cycle}, random_{seed} {}

    void attach(const PortSpec& spec, Mac& mac) {
        by_address_[spec.mac_address] = ports_.size();
        ports_.push_back({spec, &mac});
    }

    // No frame reaches another NIC sooner than this, so chips can run this long on their own.
    double lookahead() const {
        double shortest = INFINITY;
        for (const Port& port : ports_) shortest = std::min(shortest, 2 * port.spec.cable_cycles);
        return shortest;
    }

    // Takes what the NICs sent before `now`, and gives them all that arrives within the lookahead.
    void exchange(Cycle now) {
        for (size_t index = 0; index < ports_.size(); index++) {
            Port& port = ports_[index];
            for (Frame& frame : port.mac->leaving) transmit(index, std::move(frame));
            port.mac->leaving.clear();
        }
        const double horizon = now + lookahead() / 2;
        while (!events_.empty() && std::get<0>(events_.begin()->first) < horizon) {
            auto event = events_.extract(events_.begin());
            handle(std::get<0>(event.key()), std::get<1>(event.key()), event.mapped());
        }
    }

    void set_link(size_t port, bool up) { ports_.at(port).up = up; }
    const PortCounters& counters(size_t port) const { return ports_.at(port).counters; }

    Impairments impairments{};

private:
    static constexpr unsigned QUANTUM_BYTES = 64, LONGEST_PAUSE = 0xFFFF, PRIORITIES = 8;
    static constexpr uint8_t PFC_HEADER[] = {0x01, 0x80, 0xC2, 0, 0, 0x01, 0x02, 0,
                                             0,    0,    0,    0, 0x88, 0x08, 0x01, 0x01};
    static constexpr size_t PFC_ENABLE = 17, PFC_TIMES = 18, ETHERTYPE = 12;

    enum class Kind { ARRIVED, SENT, RESUMED, REFRESH };

    struct Event {
        Kind kind;
        Frame frame{};
        size_t source = 0, bytes = 0;  // for SENT: the buffer space to give back
    };

    struct Port {
        PortSpec spec;
        Mac* mac;
        bool up = true, sending = false, pausing = false, owes_pfc = false;
        double paused_until = 0, refresh_at = 0;
        uint64_t held_bytes = 0, events = 0;
        std::deque<std::pair<size_t, Frame>> queue{};  // with the port that each came in on
        PortCounters counters{};
    };

    static bool is_pfc(const Frame& frame) {
        return std::equal(PFC_HEADER + ETHERTYPE, std::end(PFC_HEADER), &frame.bytes[ETHERTYPE]);
    }

    void schedule(double time, size_t index, Event event) {
        events_.emplace(std::tuple{time, index, ports_[index].events++}, std::move(event));
    }

    void transmit(size_t index, Frame frame) {
        Port& port = ports_[index];
        port.counters.frames++;
        port.counters.wire_bytes += frame.wire_bytes();
        frame.bytes.resize(std::max(frame.bytes.size(), MIN_FRAME_BYTES));
        double arrival = frame.time + port.spec.cable_cycles;
        if (!is_pfc(frame)) {
            const auto happens = [&](double probability) {
                return random_.chance(probability) && ++port.counters.impaired;
            };
            if (happens(impairments.loss)) return;
            if (happens(impairments.duplication)) schedule(arrival, index, {Kind::ARRIVED, frame});
            if (happens(impairments.reordering))
                arrival += random_.below(1 + uint64_t(port.spec.cable_cycles));
            if (happens(impairments.corruption)) {
                const uint64_t bit = random_.below(8 * frame.bytes.size());
                frame.bytes[bit / 8] ^= 1 << bit % 8;
            }
        }
        schedule(arrival, index, {Kind::ARRIVED, std::move(frame)});
    }

    void handle(double now, size_t index, Event& event) {
        Port& port = ports_[index];
        if (event.kind == Kind::ARRIVED && port.up) {
            is_pfc(event.frame) ? obey(now, index, event.frame)
                                : forward(now, index, std::move(event.frame));
        } else if (event.kind == Kind::SENT) {
            port.sending = false;
            Port& source = ports_[event.source];
            source.held_bytes -= event.bytes;
            if (source.pausing && source.held_bytes <= source.spec.resume_below)
                set_pausing(now, event.source, false);
        } else if (event.kind == Kind::REFRESH && port.pausing && now == port.refresh_at) {
            set_pausing(now, index, true);
        }
        send_next(now, index);
    }

    void obey(double now, size_t index, const Frame& frame) {
        Port& port = ports_[index];
        unsigned quanta = 0;  // all traffic is of one class, whichever the NIC names
        for (unsigned priority = 0; priority < PRIORITIES; priority++) {
            const uint8_t* time = &frame.bytes[PFC_TIMES + 2 * priority];
            if (frame.bytes[PFC_ENABLE] >> priority & 1)
                quanta = std::max<unsigned>(quanta, time[0] << 8 | time[1]);
        }
        port.counters.pauses_received += quanta > 0;
        port.paused_until = now + quanta * QUANTUM_BYTES / rate_;
        schedule(port.paused_until, index, {Kind::RESUMED});
    }

    void forward(double now, size_t index, Frame frame) {
        Port& port = ports_[index];
        uint64_t address = 0;
        for (size_t byte = 0; byte < 6; byte++) address = address << 8 | frame.bytes[byte];
        const auto found = by_address_.find(address);
        if (found == by_address_.end() || ports_[found->second].spec.switch_id != port.spec.switch_id) {
            port.counters.unroutable++;
            return;
        }
        if (port.held_bytes + frame.bytes.size() > port.spec.buffer_bytes) {
            port.counters.overflows++;
            return;
        }
        port.held_bytes += frame.bytes.size();
        port.counters.peak_buffer_bytes = std::max(port.counters.peak_buffer_bytes, port.held_bytes);
        if (!port.pausing && port.held_bytes > port.spec.pause_above) set_pausing(now, index, true);
        ports_[found->second].queue.emplace_back(index, std::move(frame));
        send_next(now, found->second);
    }

    void set_pausing(double now, size_t index, bool pausing) {
        Port& port = ports_[index];
        port.pausing = pausing;
        port.owes_pfc = true;
        if (pausing) {
            port.counters.pauses_sent++;
            port.refresh_at = now + LONGEST_PAUSE / 2 * QUANTUM_BYTES / rate_;
            schedule(port.refresh_at, index, {Kind::REFRESH});
        }
        send_next(now, index);
    }

    void send_next(double now, size_t index) {
        Port& port = ports_[index];
        if (port.sending) return;
        Frame frame;
        Event sent{Kind::SENT, {}, index, 0};
        if (port.owes_pfc) {
            port.owes_pfc = false;
            frame.bytes.assign(std::begin(PFC_HEADER), std::end(PFC_HEADER));
            frame.bytes.resize(MIN_FRAME_BYTES);
            frame.bytes[PFC_ENABLE] = 0xFF;
            std::memset(&frame.bytes[PFC_TIMES], port.pausing ? 0xFF : 0, 2 * PRIORITIES);
        } else if (!port.queue.empty() && now >= port.paused_until) {
            std::tie(sent.source, frame) = std::move(port.queue.front());
            sent.bytes = frame.bytes.size();
            port.queue.pop_front();
        } else {
            return;
        }
        const double done = now + frame.wire_bytes() / rate_;
        port.sending = true;
        port.counters.wire_bytes_received += frame.wire_bytes();
        schedule(done, index, std::move(sent));
        frame.time = done + port.spec.cable_cycles;
        if (port.up) port.mac->arriving.push_back(std::move(frame));
    }

    double rate_;
    Random random_;
    std::vector<Port> ports_;
    std::unordered_map<uint64_t, size_t> by_address_;
    std::map<std::tuple<double, size_t, uint64_t>, Event> events_;
};
