// The switches: store and forward, with a queue for each link and a finite buffer for each port.
//
// A plane is one switch, or a leaf for each rack with an uplink to each spine. All of the latency
// is in the NICs' cables, so frames, pauses and credits cross an uplink with no further delay.
// docs/fabric.md describes both routings.
#pragma once

#include <cmath>
#include <tuple>

#include "port.h"
#include "random.h"
#include "routes.h"

struct FabricSpec {
    double uplink_bytes_per_cycle;
    uint64_t sprays, credit_bytes;
    uint64_t hash_seed, qpn_base;  // for ECMP
};

struct Impairments {
    double loss, duplication, reordering, corruption;
};

class Fabric {
public:
    Fabric(const FabricSpec& spec, double bytes_per_cycle, uint64_t seed)
        : spec_{spec}, rate_{bytes_per_cycle}, random_{seed} {}

    // All NICs come before the first uplink.
    void attach(const PortSpec& spec, Mac& mac) {
        by_address_[spec.mac_address] = nics_++;
        ports_.push_back({Port::Faces::NIC, spec, rate_, &mac});
        lookahead_ = std::min(lookahead_, 2 * spec.cable_cycles);
    }

    // A leaf's uplinks come in the order of their spines.
    void attach(const UplinkSpec& uplink) {
        if (spec_.sprays && !planes_.count(uplink.nic))
            for (size_t index = 0; index < nics_; index++)
                if (ports_[index].spec.nic == uplink.nic)
                    ports_[index].admission.emplace(spec_.credit_bytes);
        Plane& plane = planes_[uplink.nic];
        const size_t lower = ports_.size(), upper = lower + 1;
        plane.routes.add_uplink(uplink.rack, uplink.works);
        plane.uplinks[uplink.rack].push_back(lower);
        const PortSpec like = ports_.at(uplink.nic).spec;  // rank 0's port on this plane
        ports_.push_back({Port::Faces::SPINE, like, spec_.uplink_bytes_per_cycle, nullptr, upper});
        ports_.push_back({Port::Faces::LEAF, like, spec_.uplink_bytes_per_cycle, nullptr, lower});
    }

    // No frame reaches another NIC sooner than this, so chips can run this long on their own.
    double lookahead() const { return lookahead_; }

    // Takes what the NICs sent before `now`, and gives them all that arrives within the lookahead.
    void exchange(Cycle now) {
        for (size_t index = 0; index < nics_; index++) {
            Port& port = ports_[index];
            for (Frame& frame : port.mac->leaving) transmit(index, std::move(frame));
            port.mac->leaving.clear();
        }
        horizon_ = now + lookahead_ / 2;
        while (!events_.empty() && std::get<0>(events_.begin()->first) < horizon_) {
            auto event = events_.extract(events_.begin());
            handle(std::get<0>(event.key()), std::get<1>(event.key()), event.mapped());
        }
    }

    // What each cable has carried since the last call: upwards, and then downwards.
    void take_use(LinkUse* out) {
        for (Port& port : ports_) {
            if (port.mac) *out++ = port.from_nic.take_use(horizon_);
            *out++ = port.out.take_use(horizon_);
        }
    }

    void set_link(size_t port, bool up) { ports_.at(port).spec.works = up; }
    const PortCounters& counters(size_t port) const { return ports_.at(port).counters; }

    Impairments impairments{};

private:
    static constexpr size_t ADDRESS_BYTES = 6, DESTINATION_QP = 47, QP_BYTES = 3;

    enum class Kind { ARRIVED, DELIVERED, CROSSED, PFC_SENT, RESUMED, REFRESH };

    struct Event {
        Kind kind;
        Packet packet{};
    };

    struct Plane {
        Routes routes;
        std::map<size_t, std::vector<size_t>> uplinks;  // the leaves' ports, by rack and spine
    };

    static uint64_t field(const Frame& frame, size_t offset, size_t bytes) {
        uint64_t value = 0;
        while (bytes--) value = value << 8 | frame.bytes[offset++];
        return value;
    }

    void schedule(double time, size_t index, Event event) {
        events_.emplace(std::tuple{time, index, ports_[index].events++}, std::move(event));
    }

    void transmit(size_t index, Frame frame) {
        Port& port = ports_[index];
        port.counters.frames++;
        port.counters.wire_bytes += frame.wire_bytes();
        port.from_nic.bytes += frame.wire_bytes();
        frame.bytes.resize(std::max(frame.bytes.size(), MIN_FRAME_BYTES));
        double arrival = frame.time + port.spec.cable_cycles;
        if (!pfc::is_pause(frame)) {
            const auto happens = [&](double probability) {
                return random_.chance(probability) && ++port.counters.impaired;
            };
            if (happens(impairments.loss)) return;
            if (happens(impairments.duplication)) schedule(arrival, index, {Kind::ARRIVED, {frame}});
            if (happens(impairments.reordering))
                arrival += random_.below(1 + uint64_t(port.spec.cable_cycles));
            if (happens(impairments.corruption)) {
                const uint64_t bit = random_.below(8 * frame.bytes.size());
                frame.bytes[bit / 8] ^= 1 << bit % 8;
            }
        }
        schedule(arrival, index, {Kind::ARRIVED, {std::move(frame)}});
    }

    void handle(double now, size_t index, Event& event) {
        Port& port = ports_[index];
        Packet& packet = event.packet;
        switch (event.kind) {
        case Kind::ARRIVED:
            if (!port.spec.works) break;
            if (pfc::is_pause(packet.frame)) obey(now, index, pfc::quanta_of(packet.frame));
            else accept(now, index, std::move(packet.frame));
            break;
        case Kind::DELIVERED:
            port.sending = false;
            release(now, packet);
            if (!port.admission) break;
            port.admission->return_credit(packet.frame.wire_bytes());
            admit(now, index);
            break;
        case Kind::CROSSED:
            port.sending = false;
            release(now, packet);
            cross(now, index, std::move(packet));
            break;
        case Kind::PFC_SENT: port.sending = false; break;
        case Kind::RESUMED: break;
        case Kind::REFRESH:
            if (port.pausing && now == port.refresh_at) set_pausing(now, index, true);
        }
        send_next(now, index);
    }

    void obey(double now, size_t index, unsigned quanta) {
        Port& port = ports_[index];
        const double until = now + quanta * pfc::QUANTUM_BYTES / rate_;
        port.counters.pauses_received += quanta > 0;
        port.out.timer.pause(now, until);
        schedule(until, index, {Kind::RESUMED});
    }

    // Takes a frame from a NIC. This is the only place where a switch drops one.
    void accept(double now, size_t index, Frame frame) {
        Port& port = ports_[index];
        const auto found = by_address_.find(field(frame, 0, ADDRESS_BYTES));
        if (found == by_address_.end() || !reaches(port.spec, ports_[found->second].spec)) {
            port.counters.unroutable++;
            return;
        }
        if (port.held_bytes + frame.bytes.size() > port.spec.buffer_bytes) {
            port.counters.overflows++;
            return;
        }
        Packet packet{std::move(frame), index, found->second, index};
        hold(now, packet);
        auto& admission = ports_[packet.receiver].admission;
        if (!admission) return forward(now, std::move(packet));
        admission->ask(std::move(packet));
        admit(now, found->second);
    }

    void admit(double now, size_t receiver) {
        while (auto packet = ports_[receiver].admission->admit()) forward(now, std::move(*packet));
        ports_[receiver].note_queue();
    }

    // Null if one switch joins the two NICs.
    Route* route(const PortSpec& from, const PortSpec& to) {
        const auto plane = planes_.find(from.nic);
        if (plane == planes_.end() || from.rack == to.rack) return nullptr;
        return &plane->second.routes.between(from.rack, to.rack);
    }

    bool reaches(const PortSpec& from, const PortSpec& to) {
        if (from.switch_id != to.switch_id) return false;
        const Route* way = route(from, to);
        return !way || way->exists();
    }

    // Sends a packet on from its first switch.
    void forward(double now, Packet packet) {
        const PortSpec &from = ports_[packet.sender].spec, &to = ports_[packet.receiver].spec;
        Route* way = route(from, to);
        if (!way) return enqueue(now, packet.receiver, std::move(packet));
        const uint64_t qp = field(packet.frame, DESTINATION_QP, QP_BYTES) - spec_.qpn_base;
        packet.spine = spec_.sprays ? way->sprayed(packet.frame.wire_bytes())
                                    : way->hashed(spec_.hash_seed, {from.rank, to.rank, from.nic, qp});
        enqueue(now, uplink(from, packet.spine), std::move(packet));
    }

    // The port at which the uplink to `spine` leaves the leaf of a NIC.
    size_t uplink(const PortSpec& nic, size_t spine) const {
        return planes_.at(nic.nic).uplinks.at(nic.rack)[spine];
    }

    // Takes a packet that has left by port `index` into the switch at the cable's other end.
    void cross(double now, size_t index, Packet packet) {
        packet.entered_by = ports_[index].peer;
        hold(now, packet);
        Port& receiver = ports_[packet.receiver];
        const auto deliver = [&](Packet&& next) { enqueue(now, next.receiver, std::move(next)); };
        if (ports_[index].faces == Port::Faces::SPINE)
            enqueue(now, ports_[uplink(receiver.spec, packet.spine)].peer, std::move(packet));
        else if (receiver.admission) receiver.admission->reorder(std::move(packet), deliver);
        else deliver(std::move(packet));
    }

    void hold(double now, const Packet& packet) {
        Port& port = ports_[packet.entered_by];
        port.held_bytes += packet.frame.bytes.size();
        port.counters.peak_buffer_bytes = std::max(port.counters.peak_buffer_bytes, port.held_bytes);
        const bool has_pfc = port.mac || !spec_.sprays;  // credits keep a sprayed fabric lossless
        if (has_pfc && !port.pausing && port.held_bytes > port.spec.pause_above)
            set_pausing(now, packet.entered_by, true);
    }

    void release(double now, const Packet& packet) {
        Port& port = ports_[packet.entered_by];
        port.held_bytes -= packet.frame.bytes.size();
        if (port.pausing && port.held_bytes <= port.spec.resume_below)
            set_pausing(now, packet.entered_by, false);
    }

    void set_pausing(double now, size_t index, bool pausing) {
        Port& port = ports_[index];
        port.pausing = pausing;
        (port.mac ? port.from_nic : ports_[port.peer].out).timer.pause(now, pausing ? INFINITY : now);
        if (!port.mac) return send_next(now, port.peer);
        port.owes_pfc = true;
        if (pausing) {
            port.counters.pauses_sent++;
            port.refresh_at = now + pfc::LONGEST_PAUSE / 2 * pfc::QUANTUM_BYTES / rate_;
            schedule(port.refresh_at, index, {Kind::REFRESH});
        }
        send_next(now, index);
    }

    void enqueue(double now, size_t index, Packet&& packet) {
        Port& port = ports_[index];
        port.queued_bytes += packet.frame.wire_bytes();
        port.queue.push_back(std::move(packet));
        send_next(now, index);
        port.note_queue();
    }

    void send_next(double now, size_t index) {
        Port& port = ports_[index];
        if (port.sending) return;
        Event sent{port.mac ? Kind::DELIVERED : Kind::CROSSED};
        if (std::exchange(port.owes_pfc, false)) {
            sent = {Kind::PFC_SENT, {pfc::frame(port.pausing)}};
        } else if (!port.queue.empty() && !port.out.timer.is_paused(now)) {
            sent.packet = std::move(port.queue.front());
            port.queue.pop_front();
            port.queued_bytes -= sent.packet.frame.wire_bytes();
        } else {
            return;
        }
        const Frame& frame = sent.packet.frame;
        const double done = now + frame.wire_bytes() / port.bytes_per_cycle;
        port.sending = true;
        port.out.bytes += frame.wire_bytes();
        port.counters.wire_bytes_received += frame.wire_bytes();
        if (port.mac && port.spec.works)
            port.mac->arriving.push_back({done + port.spec.cable_cycles, frame.bytes});
        schedule(done, index, std::move(sent));
    }

    FabricSpec spec_;
    double rate_, lookahead_ = INFINITY, horizon_ = 0;
    Random random_;
    std::vector<Port> ports_;  // those of the NICs, and then the two ends of each uplink
    size_t nics_ = 0;
    std::map<uint64_t, Plane> planes_;  // those with spines, by NIC
    std::unordered_map<uint64_t, size_t> by_address_;
    std::map<std::tuple<double, size_t, uint64_t>, Event> events_;
};
