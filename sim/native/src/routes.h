// Chooses the spine by which a frame goes from one leaf to another.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

// The spines that reach both of two leaves.
class Route {
public:
    // Spraying begins at the share `phase` of them, so that routes do not all begin at one spine.
    Route(std::vector<size_t> spines, double phase)
        : spines_{std::move(spines)}, sprayed_(spines_.size()), first_(phase * spines_.size()) {}

    bool exists() const { return !spines_.empty(); }

    // As `Topology.ecmp_spine` does. A flow is a sender's rank, its peer, its NIC and the peer's QP.
    size_t hashed(uint64_t seed, const std::array<uint64_t, 4>& flow) const {
        uint64_t hash = mixed(seed);
        for (const uint64_t field : flow) hash = mixed(hash ^ field);
        return spines_[hash % spines_.size()];
    }

    // The spine that has had the fewest bytes. Taking turns would put data on every other spine if
    // it alternated with ACKs.
    size_t sprayed(uint64_t bytes) {
        size_t least = first_;
        for (size_t step = 1; step < spines_.size(); step++) {
            const size_t index = (first_ + step) % spines_.size();
            if (sprayed_[index] < sprayed_[least]) least = index;
        }
        sprayed_[least] += bytes;
        return spines_[least];
    }

private:
    static uint64_t mixed(uint64_t value) {  // one step of SplitMix64
        value += 0x9E37'79B9'7F4A'7C15;
        value = (value ^ value >> 30) * 0xBF58'476D'1CE4'E5B9;
        value = (value ^ value >> 27) * 0x94D0'49BB'1331'11EB;
        return value ^ value >> 31;
    }

    std::vector<size_t> spines_;
    std::vector<uint64_t> sprayed_;
    size_t first_;
};

// The routes of one plane, whose leaves are numbered by rack.
class Routes {
public:
    // Call it for each spine of a rack, in order.
    void add_uplink(size_t rack, bool works) {
        works_.resize(std::max(works_.size(), rack + 1));
        works_[rack].push_back(works);
    }

    Route& between(size_t from, size_t to) {
        const auto found = routes_.find({from, to});
        if (found != routes_.end()) return found->second;
        std::vector<size_t> spines;
        for (size_t spine = 0; spine < works_[from].size(); spine++)
            if (works_[from][spine] && works_[to][spine]) spines.push_back(spine);
        const double phase = double((from + to) % works_.size()) / works_.size();
        return routes_.try_emplace({from, to}, std::move(spines), phase).first->second;
    }

private:
    std::vector<std::vector<bool>> works_;  // by rack and spine
    std::map<std::pair<size_t, size_t>, Route> routes_;
};
