// A port of a switch. Its cable leads to a NIC, or is an uplink between a leaf and a spine.
#pragma once

#include "admission.h"
#include "pfc.h"

struct PortSpec {
    uint64_t rank, nic, mac_address;
    uint64_t switch_id;  // ports reach only those with the same number
    uint64_t buffer_bytes, pause_above, resume_below;
    double cable_cycles;  // one way, between NIC and switch
    uint64_t rack, works;
};

struct UplinkSpec {
    uint64_t rack, nic, works;  // `nic` names the plane
};

struct PortCounters {
    uint64_t frames, wire_bytes, impaired, overflows, unroutable, pauses_sent, pauses_received;
    uint64_t peak_buffer_bytes, wire_bytes_received;
};

// One direction of a cable, as `LINK_DTYPE` in sim/results/_network_use.py.
struct LinkUse {
    double bytes, peak_queue_bytes, paused_cycles;
};

struct Link {
    LinkUse take_use(double now) {
        return {double(std::exchange(bytes, 0)), double(std::exchange(peak_queue_bytes, 0)),
                timer.take_total(now)};
    }

    uint64_t bytes = 0, peak_queue_bytes = 0;
    pfc::Timer timer;
};

struct Port {
    enum class Faces { NIC, SPINE, LEAF };

    void note_queue() {
        const uint64_t bytes = queued_bytes + (admission ? admission->waiting_bytes() : 0);
        out.peak_queue_bytes = std::max(out.peak_queue_bytes, bytes);
    }

    Faces faces;
    PortSpec spec;  // between switches, only the thresholds count
    double bytes_per_cycle;
    Mac* mac = nullptr;  // if it faces a NIC
    size_t peer = 0;     // and if not, the port at the cable's other end
    uint64_t events = 0;

    // The way in. A frame counts against this port until it has left the switch.
    Link from_nic{};
    uint64_t held_bytes = 0;
    bool pausing = false, owes_pfc = false;
    double refresh_at = 0;

    // The way out.
    Link out{};
    std::deque<Packet> queue{};
    uint64_t queued_bytes = 0;
    bool sending = false;
    std::optional<Admission> admission{};  // if it faces a NIC, and its plane sprays

    PortCounters counters{};
};
