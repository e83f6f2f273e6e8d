// Streams and events, as vector clocks.
//
// Every operation runs at once. The clocks record which operations a GPU would be certain to have finished by then,
// so a missing wait shows in every run, and not only when the timing is unlucky.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "state.h"

namespace simulated {

// The default stream, and a pool that is handed out in turn, as torch's is.
constexpr int kStreams = 1 + 32;

// For each stream, the last of its operations that is known to have finished.
using Clock = std::array<int64_t, kStreams>;

static Clock stream_clocks[kStreams], host_clock;
static thread_local int current_stream = 0;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

static int next_stream() {
  Lock lock(mutex);
  static int handed_out = 0;
  return 1 + handed_out++ % (kStreams - 1);
}

static void advance(Clock& clock, const Clock& to) {
  Lock lock(mutex);
  for (int stream = 0; stream < kStreams; stream++) clock[stream] = std::max(clock[stream], to[stream]);
}

static bool host_has_seen(const Clock& clock) {
  Lock lock(mutex);
  return std::equal(clock.begin(), clock.end(), host_clock.begin(), std::less_equal<>());
}

// One operation's access to a range of memory.
struct Access {
  const char *begin, *end;
  bool writes;
  std::string operation;
  int stream;
  int64_t tick;
  bool inherited = false;  // It was to a tensor that has been freed, and whose memory this may be.

  bool has_finished() const { return tick <= host_clock[stream]; }
  bool comes_before(int other) const { return has_finished() || tick <= stream_clocks[other][stream]; }

  bool races_with(const Access& later) const {
    return (writes || later.writes) && begin < later.end && later.begin < end && !comes_before(later.stream);
  }

  // Whatever would race with this one would also race with `later`.
  bool is_covered_by(const Access& later) const {
    return stream == later.stream && later.begin <= begin && end <= later.end && (later.writes || !writes);
  }

  std::string describe() const {
    std::string what = inherited ? " a freed tensor that may have had this memory" : "";
    return operation + (writes ? " writes" : " reads") + what + " on stream " + std::to_string(stream);
  }
};

}  // namespace simulated
