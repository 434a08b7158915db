// The compute grid, with the behaviour of sim/testbench/grid.py. It takes every task at once, and
// runs them one at a time. A kernel's processing elements are ports of the memory that move no data.
#pragma once

#include <array>
#include <cmath>
#include <deque>

#include "memory.h"
#include "task.h"  // generated: the layouts of the port, and the number of processing elements

struct GridPins {
    const void* task;
    const uint8_t* task_valid;
    uint8_t *task_ready, *done, *done_valid;
    const uint8_t* cancel;
};

// With no `steps` it takes exactly `cycles`. Otherwise a tile moves in `beats` equal beats.
struct TaskSpec {
    uint64_t cycles, steps, beats, latency;
    double compute_cycles;
    double read[2], written[2];  // by tier, the bytes of one beat
};

// A processing element. It has two buffers, so it moves a tile while it computes on the one before.
class Element {
public:
    // False if it had a beat to move, but the memory had no bandwidth for it.
    bool serve(Cycle now, const TaskSpec& task, Memory& memory) {
        if (steps == task.steps || now < free_at_) return true;
        for (size_t index = 0; index < memory.tiers.size(); index++) {
            Tier& tier = memory.tiers[index];
            if (task.read[index] && tier.reads.spent(now)) return false;
            if (task.written[index] && tier.writes().spent(now)) return false;
        }
        for (size_t index = 0; index < memory.tiers.size(); index++) {
            Tier& tier = memory.tiers[index];
            tier.reads.spend(now, task.read[index]), tier.bytes_read += task.read[index];
            tier.writes().spend(now, task.written[index]), tier.bytes_written += task.written[index];
        }
        if (++beats_ == task.beats) {
            free_at_ = computed_at;  // the next tile goes where the one before this lies
            computed_at = std::max<double>(now + 1 + task.latency, computed_at) + task.compute_cycles;
            beats_ = 0, steps++;
        }
        return true;
    }

    uint64_t steps = 0;      // whose tiles have moved
    double computed_at = 0;  // when it has computed on the latest of those

private:
    uint64_t beats_ = 0;
    double free_at_ = 0;
};

class Grid {
public:
    struct Task {
        uint32_t number, stream;
    };

    // Whether a task has run its time. The chip must then stand still until `end_task`, so that
    // Python can apply the task's function in this very cycle.
    bool has_ended(Cycle now) {
        if (tasks_.empty()) return false;
        if (!running_) start(now);
        return !moving_ && now >= ends_at_;
    }

    void end_task(bool failed) {
        done_.push_back(tasks_.at(0).stream << DONE_STREAM_OFFSET | failed << DONE_FAILED_OFFSET);
        tasks_.pop_front();
        running_ = false, moving_ = 0;
    }

    void drive(const GridPins& pins) {
        *pins.task_ready = 1;
        *pins.done_valid = !done_.empty();
        if (!done_.empty()) *pins.done = done_.front(), done_.pop_front();
    }

    void sample(const GridPins& pins) {
        if (*pins.task_valid) {
            uint64_t bits;
            std::memcpy(&bits, pins.task, sizeof bits);
            static_assert(TASK_NUMBER_OFFSET <= 32 && TASK_STREAM_OFFSET + TASK_STREAM_WIDTH <= 64);
            const uint32_t stream = bits >> TASK_STREAM_OFFSET & (1 << TASK_STREAM_WIDTH) - 1;
            tasks_.push_back({uint32_t(bits >> TASK_NUMBER_OFFSET), stream});
        }
        while (*pins.cancel && !tasks_.empty()) end_task(false);
    }

    // How many ports of the memory the grid has at present.
    size_t ports() const { return moving_ ? PES : 0; }

    bool serve(size_t port, Cycle now, Memory& memory) {
        Element& element = elements_[port];
        if (element.steps == spec_.steps) return true;
        const bool served = element.serve(now, spec_, memory);
        if (element.steps == spec_.steps) moving_--, ends_at_ = std::max(ends_at_, element.computed_at);
        return served;
    }

    bool is_running() const { return running_; }
    uint32_t number() const { return tasks_.front().number; }

    std::vector<TaskSpec> specs;
    Cycle started_at = 0;

private:
    void start(Cycle now) {
        spec_ = number() < specs.size() ? specs[number()] : TaskSpec{};  // Python fails it
        running_ = true, started_at = now, ends_at_ = now + spec_.cycles;
        moving_ = spec_.steps ? PES : 0;
        elements_.fill({});
    }

    std::deque<Task> tasks_;  // the first is the one that runs
    std::deque<uint8_t> done_;
    bool running_ = false;
    TaskSpec spec_{};
    size_t moving_ = 0;  // elements that have tiles left to move
    double ends_at_ = 0;
    std::array<Element, PES> elements_;
};
