// The host's end of a UART with 8 data bits, no parity and one stop bit.
#pragma once

#include <cstdint>
#include <deque>

class Uart {
public:
    std::deque<uint8_t> to_board, from_board;

    explicit Uart(unsigned cycles_per_bit) : bit_(cycles_per_bit) {}

    // Call it in every cycle, with the board's pin. It gives the level of the host's.
    bool cycle(bool level) {
        receive(level);
        if (to_board.empty()) return true;
        const unsigned frame = 1 << 9 | to_board.front() << 1;
        const bool sent = frame >> sending_ / bit_ & 1;
        if (++sending_ == BITS * bit_) sending_ = 0, to_board.pop_front();
        return sent;
    }

private:
    static constexpr unsigned BITS = 10;

    void receive(bool level) {
        if (receiving_ == 0 && level) return;
        if (receiving_++ % bit_ != bit_ / 2) return;
        frame_ = frame_ >> 1 | level << (BITS - 1);
        if (receiving_ <= (BITS - 1) * bit_) return;
        if (level) from_board.push_back(frame_ >> 1);
        receiving_ = 0;
    }

    unsigned bit_, sending_ = 0, receiving_ = 0, frame_ = 0;
};
