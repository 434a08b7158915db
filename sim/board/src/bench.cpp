// Boards on a bench. Only the pins of each board's top module are touched.

#include <cstring>
#include <memory>

#include "Vtop.h"
#include "cable.h"
#include "dram.h"
#include "uart.h"

namespace {

constexpr int64_t RGMII_HALF_CYCLE_FS = 4'000'000;
constexpr unsigned LINK_UP_GIGABIT_FULL_DUPLEX = 0b1101;  // RGMII's status, between frames

class Board {
public:
    Dram dram;
    Uart uart;
    Cable outward, inward;  // `inward` serves only a peer outside
    Peer peer;
    int sent = IDLE;

    Board(double clock_hz, unsigned cycles_per_bit, uint64_t seed)
        : dram(2 * clock_hz), uart(cycles_per_bit), outward(2 * seed), inward(2 * seed + 1),
          clock_hz_(clock_hz), beat_fs_(1e15 / (4 * clock_hz)) {
        context_.threads(1);
        load();
    }

    // As when the bitstream is loaded. The DRAM loses its clock, and so what it held.
    void load() {
        top_ = std::make_unique<Vtop>(&context_);
        top_->serial_rx = 1;
        top_->eval();
        dram = Dram(2 * clock_hz_);
        uart.to_board.clear();
    }

    unsigned lit_leds() const { return ~unsigned(top_->leds); }

    // One cycle of RGMII's clock, and whatever edges of the PLL's fall within it.
    void cycle(int arriving) {
        const int low = half_cycle(true, arriving), high = half_cycle(false, arriving >> 4);
        sent = low == IDLE ? IDLE : high << 4 | low;
    }

private:
    int half_cycle(bool level, int arriving) {
        for (due_fs_ -= RGMII_HALF_CYCLE_FS; due_fs_ < 0; due_fs_ += beat_fs_) beat();
        Vtop& top = *top_;
        top.eth_rx_ctl = arriving != IDLE;
        top.eth_rx_data = arriving == IDLE ? LINK_UP_GIGABIT_FULL_DUPLEX : arriving & 0xF;
        top.eth_clocks_rx = level;
        top.eval();
        const bool sends = top.eth_rst_n && top.eth_tx_ctl && top.eth_clocks_tx == level;
        return sends ? top.eth_tx_data & 0xF : IDLE;
    }

    void beat() {
        Vtop& top = *top_;
        if (++beats_ % 4 == 0) top.serial_rx = uart.cycle(top.serial_tx);
        top.oscillator = !top.oscillator;
        top.eval();
        dram.beat({bool(top.ddram_clk_p), bool(top.ddram_cke), bool(top.ddram_ras_n),
                   bool(top.ddram_cas_n), bool(top.ddram_we_n), top.ddram_ba, top.ddram_a,
                   top.ddram_dm, top.ddram_dq__out, top.ddram_dq__en, top.ddram_dqs_p__out,
                   top.ddram_dqs_p__en});
        top.ddram_dq = dram.data;
        top.ddram_dqs_p = dram.strobe;
    }

    double clock_hz_;
    int64_t beat_fs_, due_fs_ = 0;
    uint64_t beats_ = 0;
    VerilatedContext context_;
    std::unique_ptr<Vtop> top_;
};

struct Bench {
    std::deque<Board> boards;
    bool cabled = false;
    std::string error;

    void cycle() {
        if (cabled) {
            Board &a = boards[0], &b = boards[1];
            const int to_a = b.outward.cycle(b.sent), to_b = a.outward.cycle(a.sent);
            a.cycle(to_a), b.cycle(to_b);
            return;
        }
        for (Board& board : boards)
            board.cycle(board.inward.cycle(board.peer.cycle(board.outward.cycle(board.sent))));
    }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Bench* bench_create(bool cabled) { return new Bench{{}, cabled, {}}; }
void bench_destroy(Bench* bench) { delete bench; }
const char* bench_error(Bench* bench) { return bench->error.c_str(); }

Board* bench_add(Bench* bench, double clock_hz, uint64_t cycles_per_bit, uint64_t seed) {
    return &bench->boards.emplace_back(clock_hz, cycles_per_bit, seed);
}

// Stops early once `watched`, if any, has sent its host `bytes`. Gives the cycles run, or -1.
int64_t bench_run(Bench* bench, uint64_t cycles, Board* watched, uint64_t bytes) try {
    uint64_t done = 0;
    for (; done < cycles && !(watched && watched->uart.from_board.size() >= bytes); ++done)
        bench->cycle();
    return done;
} catch (const std::runtime_error& error) {
    bench->error = error.what();
    return -1;
}

void board_load(Board* board) { board->load(); }
uint64_t board_leds(Board* board) { return board->lit_leds(); }
uint64_t board_waiting(Board* board) { return board->uart.from_board.size(); }

void board_write(Board* board, const uint8_t* bytes, uint64_t length) {
    board->uart.to_board.insert(board->uart.to_board.end(), bytes, bytes + length);
}

void board_read(Board* board, uint8_t* bytes, uint64_t length) {
    auto& queue = board->uart.from_board;
    std::copy_n(queue.begin(), length, bytes);
    queue.erase(queue.begin(), queue.begin() + length);
}

// False if the range is not all in the DRAM.
bool board_copy(Board* board, uint64_t address, uint8_t* bytes, uint64_t length, bool stores) {
    if (address > Dram::BYTES || length > Dram::BYTES - address) return false;
    for (uint64_t at = 0; at < length; ++at) {
        uint8_t& held = board->dram.byte(address + at);
        stores ? held = bytes[at] : bytes[at] = held;
    }
    return true;
}

void board_spoil(Board* board, double probability) {
    board->outward.spoil_probability = board->inward.spoil_probability = probability;
}

uint64_t board_spoilt(Board* board) { return board->outward.spoilt_frames; }

void board_send(Board* board, const uint8_t* frame, uint64_t length) {
    board->peer.send(frame, length);
}

// Gives the length of the oldest frame that the peer has received, or 0.
uint64_t board_take(Board* board, uint8_t* frame, uint64_t room) {
    auto& frames = board->peer.received;
    if (frames.empty()) return 0;
    const uint64_t length = std::min<uint64_t>(room, frames.front().size());
    std::memcpy(frame, frames.front().data(), length);
    frames.pop_front();
    return length;
}
}
#pragma GCC visibility pop
