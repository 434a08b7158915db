// Under spraying, what the leaves do for one NIC: they admit its frames to the fabric by credits,
// and put those of each sender back in order.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "mac.h"

// A frame inside the switches.
struct Packet {
    Frame frame;
    size_t sender = 0, receiver = 0;  // the ports of the two NICs
    size_t entered_by = 0;            // a port of the switch that holds it
    size_t spine = 0;
    uint64_t sequence = 0;  // among the sprayed ones of this sender and receiver
};

class Admission {
public:
    explicit Admission(uint64_t credit_bytes) : credit_{credit_bytes} {}

    // The packet stays in its first leaf until `admit` gives it back.
    void ask(Packet packet) {
        packet.sequence = senders_[packet.sender].asked++;
        waiting_bytes_ += packet.frame.wire_bytes();
        waiting_.push_back(std::move(packet));
    }

    // The packet that has waited longest, if there is credit for it.
    std::optional<Packet> admit() {
        if (waiting_.empty() || waiting_.front().frame.wire_bytes() > credit_) return {};
        Packet packet = std::move(waiting_.front());
        waiting_.pop_front();
        credit_ -= packet.frame.wire_bytes(), waiting_bytes_ -= packet.frame.wire_bytes();
        return packet;
    }

    // Takes a packet that has reached the last leaf, and delivers all that are now in order.
    template <typename Deliver>
    void reorder(Packet packet, Deliver deliver) {
        Sender& sender = senders_[packet.sender];
        sender.early.emplace(packet.sequence, std::move(packet));
        while (auto next = sender.early.extract(sender.delivered))
            sender.delivered++, deliver(std::move(next.mapped()));
    }

    void return_credit(uint64_t wire_bytes) { credit_ += wire_bytes; }
    uint64_t waiting_bytes() const { return waiting_bytes_; }

private:
    struct Sender {
        uint64_t asked = 0, delivered = 0;
        std::map<uint64_t, Packet> early;
    };

    uint64_t credit_, waiting_bytes_ = 0;
    std::deque<Packet> waiting_;
    std::unordered_map<size_t, Sender> senders_;
};
