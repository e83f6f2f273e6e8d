// What the device shares with Python. `native.py` has the same two structs.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace simulated {

struct Settings {
  int64_t index;  // A process has one device.
  int64_t device_count;
  int64_t capacity;
  int64_t count_only;
  // These take Python's lock, so never call them while holding `mutex`.
  void (*on_wait)(const char* operation);
  void (*on_race)(const char* description);
};

struct Totals {
  int64_t device_bytes, peak_bytes;
  int64_t pinned_bytes, peak_pinned_bytes;
  int64_t operations, matmul_flops;
  int64_t bytes_to_device, bytes_to_host;
};

extern "C" {
Settings settings;
Totals totals;
}

// Autograd runs the backward pass on a thread of its own.
static std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

static c10::Device this_device() { return {c10::kCUDA, static_cast<c10::DeviceIndex>(settings.index)}; }

}  // namespace simulated
