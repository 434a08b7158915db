// Seeded randomness that is the same with every compiler, which std's distributions are not.
#pragma once

#include <cstdint>
#include <random>

class Random {
public:
    explicit Random(uint64_t seed) : generator_{seed} {}

    uint64_t below(uint64_t limit) { return generator_() % limit; }

    bool chance(double probability) {
        return probability > 0 && (generator_() >> 11) * 0x1p-53 < probability;
    }

private:
    std::mt19937_64 generator_;
};
