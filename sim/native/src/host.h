// The host's AXI4-Lite master: makes queued accesses one at a time.
#pragma once

#include <cstdint>
#include <deque>

struct HostPins {
    uint32_t* awaddr;
    uint8_t *awvalid, *awready;
    uint32_t* wdata;
    uint8_t *wstrb, *wvalid, *wready, *bresp, *bvalid, *bready;
    uint32_t* araddr;
    uint8_t *arvalid, *arready;
    uint32_t* rdata;
    uint8_t *rresp, *rvalid, *rready;
};

class Host {
public:
    struct Access {
        uint32_t address, data;
        bool write;
    };

    void drive(const HostPins& pins) {
        if (queue.empty()) return;
        const Access& access = queue.front();
        *pins.awaddr = *pins.araddr = access.address;
        *pins.wdata = access.data;
        *pins.wstrb = 0b1111;
        *pins.awvalid = access.write && !address_taken_;
        *pins.wvalid = access.write && !data_taken_;
        *pins.arvalid = !access.write && !address_taken_;
        *pins.bready = *pins.rready = 1;
    }

    void sample(const HostPins& pins) {
        if (queue.empty()) return;
        address_taken_ |= (*pins.awvalid && *pins.awready) || (*pins.arvalid && *pins.arready);
        data_taken_ |= *pins.wvalid && *pins.wready;
        if (!*pins.bvalid && !*pins.rvalid) return;
        if (*pins.rvalid) last_read = *pins.rdata;
        if (*pins.rvalid ? *pins.rresp : *pins.bresp) refused = queue.front().address;
        queue.pop_front();
        address_taken_ = data_taken_ = false;
    }

    std::deque<Access> queue;
    uint32_t last_read = 0;
    int64_t refused = -1;  // the address of the latest access that got an error

private:
    bool address_taken_ = false, data_taken_ = false;
};
