// Runs the ranks side by side, and gives Python a C interface to them.
//
// Chips touch each other only through the fabric, between spans no longer than its lookahead. So
// they can run on any number of threads with the same result.
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "fabric.h"
#include "node.h"
#include "pcap.h"

double sc_time_stamp() { return 0; }  // Verilator's runtime asks for it; nothing here uses $time

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds LONGEST_CALL{200};

struct ClusterSpec {
    uint64_t ranks, threads, seed, memory_jitter, open_gates;
    double clock_hz, link_bytes_per_cycle;
    TierSpec tiers[2];
    FabricSpec fabric;
};

struct Cluster {
    explicit Cluster(const ClusterSpec& spec)
        : spec{spec}, fabric{spec.fabric, spec.link_bytes_per_cycle, spec.seed} {
        for (uint64_t rank = 0; rank < spec.ranks; rank++) {
            Memory memory{spec.tiers, std::size(spec.tiers), unsigned(spec.memory_jitter),
                          spec.seed + 1 + rank};
            nodes.push_back(
                std::make_unique<Node>(std::move(memory), spec.link_bytes_per_cycle, spec.open_gates));
        }
    }

    // Runs towards `end`, but returns early after a while, so that Python can act on Ctrl-C. The
    // next call takes up the same span again, so results do not depend on when that happens.
    // It also returns once every rank has either ended the span or stopped for its host or grid.
    void advance(Cycle end) {
        const auto deadline = Clock::now() + LONGEST_CALL;
        while (now < end && Clock::now() < deadline) {
            if (span_end == now) span_end += Cycle(std::clamp<double>(fabric.lookahead(), 1, end - now));
            run_nodes(now, span_end, deadline);
            if (next_rank < nodes.size()) return;
            next_rank = 0;
            for (const auto& node : nodes)
                if (node->cycle < span_end) return;
            now = span_end;
            if (pcap) capture();
            fabric.exchange(now);
        }
    }

    void run_nodes(Cycle from, Cycle until, Clock::time_point deadline) {
        std::vector<std::string> failures(nodes.size());
        const auto work = [&] {
            for (size_t rank; (rank = next_rank++) < nodes.size();) {
                try {
                    nodes[rank]->run(until);
                } catch (const std::exception& failure) {
                    failures[rank] = "rank " + std::to_string(rank) + ": " + failure.what();
                }
                if (Clock::now() >= deadline) return;
            }
        };
        std::vector<std::thread> helpers;
        const bool worth_threads = (until - from) * nodes[0]->macs.size() >= 64;
        for (uint64_t n = 1; worth_threads && n < std::min(spec.threads, spec.ranks); n++)
            helpers.emplace_back(work);
        work();
        for (std::thread& helper : helpers) helper.join();
        for (const std::string& failure : failures)
            if (!failure.empty()) throw std::runtime_error(failure);
    }

    // Not before all ranks have had their turn, so that which hosts wake together is repeatable.
    bool waits_for_host(const Node& node) const {
        return next_rank == 0 && node.cycle < span_end && node.wakes_host();
    }

    void capture() {
        for (const auto& node : nodes)
            for (const Mac& mac : node->macs)
                for (const Frame& frame : mac.leaving) pcap->add(frame);
        pcap->flush_until(now);
    }

    ClusterSpec spec;
    std::vector<std::unique_ptr<Node>> nodes;
    Fabric fabric;
    std::unique_ptr<Pcap> pcap;
    Cycle now = 0, span_end = 0;
    std::atomic<size_t> next_rank{0};  // the first that has not begun the span
};

namespace {

thread_local std::string last_error;

// An exception must not reach Python. A failed call returns -1, and `mtia_error` says why.
template <typename Action>
int64_t guarded(Action action) {
    try {
        action();
        return 0;
    } catch (const std::exception& error) {
        last_error = error.what();
        return -1;
    }
}

// Pages are too small for glibc to give back by itself, and NumPy's arrays would not reuse them.
void return_free_memory() {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* mtia_error() { return last_error.c_str(); }

int64_t mtia_create(const ClusterSpec* spec, const PortSpec* ports, uint64_t count, Cluster** out) {
    return guarded([&] {
        auto cluster = std::make_unique<Cluster>(*spec);
        for (const PortSpec* port = ports; port < ports + count; port++)
            cluster->fabric.attach(*port, cluster->nodes.at(port->rank)->macs.at(port->nic));
        *out = cluster.release();
    });
}

int64_t mtia_add_uplinks(Cluster* cluster, const UplinkSpec* uplinks, uint64_t count) {
    return guarded([&] {
        for (uint64_t index = 0; index < count; index++) cluster->fabric.attach(uplinks[index]);
    });
}

// Gives the errno of the first failed write to the pcap file, or 0.
int64_t mtia_destroy(Cluster* cluster, int64_t* pcap_errno) {
    return guarded([&] {
        std::unique_ptr<Cluster> owned{cluster};
        *pcap_errno = owned->pcap ? owned->pcap->finish() : 0;
        owned.reset();
        return_free_memory();
    });
}

int64_t mtia_advance(Cluster* cluster, uint64_t end, uint64_t* reached) {
    return guarded([&] { cluster->advance(end), *reached = cluster->now; });
}

int64_t mtia_copy(Cluster* cluster, uint64_t rank, uint64_t address, uint8_t* host, uint64_t length,
                  uint64_t to_host) {
    return guarded([&] { cluster->nodes.at(rank)->memory.copy(address, host, length, to_host); });
}

int64_t mtia_discard(Cluster* cluster, uint64_t address, uint64_t length) {
    for (const auto& node : cluster->nodes) node->memory.discard(address, length);
    return_free_memory();
    return 0;
}

int64_t mtia_access(Cluster* cluster, uint64_t rank, uint64_t address, uint64_t data, uint64_t write) {
    return guarded([&] {
        cluster->nodes.at(rank)->host.queue.push_back({uint32_t(address), uint32_t(data), write != 0});
    });
}

int64_t mtia_wake_host(Cluster* cluster, uint64_t rank, uint64_t at, uint64_t on_interrupt) {
    return guarded([&] {
        Node& node = *cluster->nodes.at(rank);
        node.wake_at = at, node.wake_on_interrupt = on_interrupt;
    });
}

int64_t mtia_load_tasks(Cluster* cluster, const TaskSpec* tasks, uint64_t count) {
    return guarded([&] {
        for (const auto& node : cluster->nodes) node->grid.specs.assign(tasks, tasks + count);
    });
}

struct EndedTask {
    int64_t rank, number, start, end;
};

// Gives the first chip that waits for `mtia_end_task`, or the rank -1. It gives none before all
// ranks have had their turn, so that the order in which functions are applied is repeatable.
int64_t mtia_find_ended_task(Cluster* cluster, EndedTask* out) {
    out->rank = -1;
    for (size_t rank = 0; cluster->next_rank == 0 && rank < cluster->nodes.size(); rank++) {
        Node& node = *cluster->nodes[rank];
        if (!node.grid.has_ended(node.cycle)) continue;
        *out = {int64_t(rank), node.grid.number(), int64_t(node.grid.started_at), int64_t(node.cycle)};
        break;
    }
    return 0;
}

int64_t mtia_end_task(Cluster* cluster, uint64_t rank, uint64_t failed) {
    return guarded([&] { cluster->nodes.at(rank)->grid.end_task(failed); });
}

struct NodeStatus {
    int64_t pending_accesses, last_read, refused, interrupted_at, last_write, probe_events, woken_at;
    int64_t bytes_read[2], bytes_written[2];
};

// Fills one status for each rank. A refused access is reported once.
int64_t mtia_status(Cluster* cluster, NodeStatus* status) {
    for (const auto& node : cluster->nodes) {
        const auto& tiers = node->memory.tiers;
        *status++ = {int64_t(node->host.queue.size()),
                     node->host.last_read,
                     node->host.refused,
                     int64_t(node->interrupted_at),
                     int64_t(node->memory.last_write),
                     int64_t(node->probe_events.size()),
                     cluster->waits_for_host(*node) ? int64_t(node->cycle) : -1,
                     {int64_t(tiers[0].bytes_read), int64_t(tiers[1].bytes_read)},
                     {int64_t(tiers[0].bytes_written), int64_t(tiers[1].bytes_written)}};
        node->host.refused = -1;
    }
    return 0;
}

int64_t mtia_impair(Cluster* cluster, const Impairments* impairments) {
    cluster->fabric.impairments = *impairments;
    return 0;
}

int64_t mtia_set_link(Cluster* cluster, uint64_t port, uint64_t up) {
    return guarded([&] { cluster->fabric.set_link(port, up); });
}

int64_t mtia_port_counters(Cluster* cluster, uint64_t port, PortCounters* out) {
    return guarded([&] { *out = cluster->fabric.counters(port); });
}

int64_t mtia_take_link_use(Cluster* cluster, LinkUse* out) {
    cluster->fabric.take_use(out);
    return 0;
}

int64_t mtia_record_frames(Cluster* cluster, const char* path) {
    return guarded([&] { cluster->pcap = std::make_unique<Pcap>(path, cluster->spec.clock_hz); });
}

int64_t mtia_record_waves(Cluster* cluster, uint64_t rank, const char* path, uint64_t from,
                          uint64_t until) {
    return guarded(
        [&] { cluster->nodes.at(rank)->record_waves(path, from, until, cluster->spec.clock_hz); });
}

int64_t mtia_record_probes(Cluster* cluster) {
    for (const auto& node : cluster->nodes) node->probing = true;
    return 0;
}

// Moves all of a rank's probe events to `out`.
int64_t mtia_take_probe_events(Cluster* cluster, uint64_t rank, ProbeEvent* out) {
    return guarded([&] {
        auto& events = cluster->nodes.at(rank)->probe_events;
        std::copy(events.begin(), events.end(), out);
        events.clear();
    });
}

}  // extern "C"
#pragma GCC visibility pop
