// Copies between the device and pinned memory that the host has not yet waited for.
//
// The host's own reads and writes pass no check. So until the host waits, the destination of such a copy holds NaN,
// and when it does wait, the memory is checked for writes.
#pragma once

#include <c10/core/Storage.h>

#include <list>

#include "memory.h"

namespace simulated {

struct Transfer {
  Access access;
  c10::Storage owner;
  std::string values;

  char* memory() const { return const_cast<char*>(access.begin); }

  bool is_untouched() const {
    if (access.writes) return std::all_of(access.begin, access.end, [](char byte) { return byte == kUnwritten; });
    return std::equal(access.begin, access.end, values.begin());
  }
};

static std::list<Transfer>& transfers = *new std::list<Transfer>;

// After the values have been copied.
static void start_transfer(const c10::Storage& owner, const char* memory, size_t size, bool to_host) {
  Lock lock(mutex);
  int64_t tick = stream_clocks[current_stream][current_stream];
  Access access{memory, memory + size, to_host, "a non-blocking copy", current_stream, tick};
  transfers.push_back({access, owner, std::string(memory, size)});
  if (to_host) memset(transfers.back().memory(), kUnwritten, size);
}

template <class Condition>
static void finish_transfers_if(Condition condition) {
  std::list<Transfer> finished;
  {
    Lock lock(mutex);
    for (auto next = transfers.begin(); next != transfers.end();)
      if (condition(next->access)) finished.splice(finished.end(), transfers, next++);
      else ++next;
  }
  for (const Transfer& copy : finished) {
    if (!is_pinned(copy.memory())) continue;
    if (!copy.is_untouched())
      settings.on_race(("the host wrote to pinned memory while " + copy.access.describe()).c_str());
    memcpy(copy.memory(), copy.values.data(), copy.values.size());
  }
}

// Before another copy uses this memory. `note_access` checks the order of the two.
static void finish_transfers_at(const char* memory, size_t size) {
  finish_transfers_if([&](const Access& access) { return access.begin < memory + size && memory < access.end; });
}

static void host_waits_for(const Clock& clock, const std::string& operation) {
  advance(host_clock, clock);
  finish_transfers_if([](const Access& access) { return access.has_finished(); });
  settings.on_wait(operation.c_str());
}

}  // namespace simulated
