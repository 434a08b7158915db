// A queue of fixed capacity, whose slots are filled in place and keep their allocations.
#pragma once

#include <cstddef>
#include <memory>

template <typename Item, size_t Capacity>
class Ring {
public:
    bool empty() const { return head_ == tail_; }
    bool full() const { return size() == Capacity; }
    size_t size() const { return tail_ - head_; }
    Item& operator[](size_t index) { return items_[(head_ + index) % Capacity]; }
    Item& push() { return items_[tail_++ % Capacity]; }

    void pop() {
        // Starting again from the first slot keeps a lightly used queue in the CPU's cache.
        if (++head_ == tail_) head_ = tail_ = 0;
    }

private:
    // Kept apart, so that the ports, which are visited in every cycle, lie close together.
    std::unique_ptr<Item[]> items_{new Item[Capacity]};
    size_t head_ = 0, tail_ = 0;
};
