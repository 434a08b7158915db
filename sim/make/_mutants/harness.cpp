// cocotb's own main program, which can also record what a test does at the pins, and replay that.
//
// A test is deterministic, so it can fail on a mutant only if it reads some other value than it
// did in its passing run, or if an assertion fails. A replay finds that out with no Python.
//
//   +mutant=N        the fault to switch on
//   +record=FILE     under cocotb, write each input that is driven and each output that is read
//   +cycle_limit=N   stop a test that goes on for longer
//   +replay=FILE     drive the recorded inputs, and stop at the first output that differs
//
// The last line of output says how the run ended.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "Vtop.h"
#include "Vtop__Dpi.h"
#include "verilated.h"
#include "verilated_syms.h"
#include "verilated_vpi.h"

namespace {

enum class Action : uint8_t { drive, evaluate, read };

struct Event {
    Action action;
    uint8_t pin;  // whose value follows, unless the action is to evaluate
};

struct Pin {
    std::string name;
    bool is_input;
    void* value;
    size_t bytes;
    std::string driven;   // an input's last recorded value
    bool awaited = false;  // the test has waited for an edge of it, and so sees every change
};

std::vector<Pin> pins;
Vtop* design = nullptr;
FILE* recording = nullptr;
uint64_t cycle_limit = UINT64_MAX;

[[noreturn]] void end(const char* how, uint64_t number = 0) {
    std::printf("\n%s %llu\n", how, static_cast<unsigned long long>(number));
    std::fflush(nullptr);
    _exit(0);  // tidying up Python would take longer than many a test
}

std::string plusarg(const std::string& name) {
    const std::string match = Verilated::commandArgsPlusMatch((name + "=").c_str());
    return match.empty() ? match : match.substr(name.size() + 2);
}

uint64_t number_plusarg(const std::string& name) { return std::atoll(plusarg(name).c_str()); }

FILE* open_or_end(const std::string& file, const char* mode) {
    FILE* opened = std::fopen(file.c_str(), mode);
    if (!opened) end("cannot_open");
    return opened;
}

void set_up() {
    design->mutant = number_plusarg("mutant");
    if (const uint64_t limit = number_plusarg("cycle_limit")) cycle_limit = limit;
    if (const std::string file = plusarg("record"); !file.empty())
        recording = open_or_end(file, "wb");
    for (const auto& [name, port] : *Verilated::threadContextp()->scopeFind("TOP")->varsp())
        if (port.datap() != &design->mutant)
            pins.push_back({name, port.vldir() == VLVD_IN, port.datap(), port.totalSize()});
    if (pins.size() > UINT8_MAX) end("too_many_pins", pins.size());
}

void record(Action action, const Pin& pin) {
    const Event event{action, static_cast<uint8_t>(&pin - pins.data())};
    std::fwrite(&event, sizeof event, 1, recording);
    if (action != Action::evaluate) std::fwrite(pin.value, pin.bytes, 1, recording);
}

Pin* output_of(vpiHandle handle) {
    const char* name = vpi_get_str(vpiName, handle);
    for (Pin& pin : pins)
        if (!pin.is_input && name && pin.name == name) return &pin;
    return nullptr;
}

void record_inputs() {
    for (Pin& pin : pins) {
        const std::string_view value(static_cast<char*>(pin.value), pin.bytes);
        if (pin.is_input && value != pin.driven) {
            pin.driven = value;
            record(Action::drive, pin);
        }
    }
    record(Action::evaluate, pins.front());
}

[[noreturn]] void replay(FILE* file) {
    std::vector<char> expected;
    for (Event event; std::fread(&event, sizeof event, 1, file);) {
        if (event.action == Action::evaluate) {
            design->eval();
            continue;
        }
        const Pin& pin = pins.at(event.pin);
        expected.resize(pin.bytes);
        if (!std::fread(pin.is_input ? pin.value : expected.data(), pin.bytes, 1, file))
            end("cut_short");
        if (!pin.is_input && std::memcmp(pin.value, expected.data(), pin.bytes)) {
            std::printf("%s differs", pin.name.c_str());
            end("differs");
        }
    }
    end("same");
}

class ObservedTop : public Vtop {
  public:
    explicit ObservedTop(const char* name) : Vtop(name) { design = this; }

    void eval_step() {
        cycles_ += clk && !was_high_;
        was_high_ = clk;
        if (cycles_ > cycle_limit) end("overran", cycle_limit);
        if (recording) record_inputs();
        Vtop::eval_step();
        if (recording)
            for (const Pin& pin : pins)
                if (pin.awaited) record(Action::read, pin);
    }

    void final() {
        if (recording && (std::fflush(recording) || std::ferror(recording))) end("cannot_write");
        end("ended", cycles_);
    }

  private:
    uint64_t cycles_ = 0;
    bool was_high_ = false;
};

}  // namespace

void assertion_failed(int number) { end("assertion", number); }

// Python calls this in a process that it has forked for one test, before the test starts.
extern "C" void begin_test(int count, const char** plusargs) {
    Verilated::commandArgsAdd(count, plusargs);
    set_up();
}

#undef vpi_get_value
extern "C" void vpi_get_value(vpiHandle handle, p_vpi_value value) {
    static std::unordered_map<vpiHandle, const Pin*> outputs;  // cocotb never frees a handle
    if (recording) {
        const auto [entry, is_new] = outputs.try_emplace(handle);
        if (is_new) entry->second = output_of(handle);
        if (entry->second) record(Action::read, *entry->second);
    }
    real_get_value(handle, value);
}

#undef vpi_register_cb
extern "C" vpiHandle vpi_register_cb(p_cb_data callback) {
    if (recording && callback->reason == cbValueChange)
        if (Pin* pin = output_of(callback->obj)) pin->awaited = true;
    return real_register_cb(callback);
}

#define Vtop ObservedTop
#define main cocotb_main
#include "cocotb_main.h"
#undef main

int main(int count, char** arguments) {
    Verilated::commandArgs(count, arguments);
    const std::string file = plusarg("replay");
    if (file.empty()) return cocotb_main(count, arguments);
    ObservedTop top("");
    set_up();
    replay(open_or_end(file, "rb"));
}
