// Device memory and pinned memory. Both are host memory, with a record of who has used each block.
#pragma once

#include <c10/core/Allocator.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "streams.h"

namespace simulated {

struct Block {
  size_t size;
  int stream;                    // The one that was current when the block was allocated.
  std::vector<Access> accesses;  // Those that may still be running.
  std::set<int> recorded;        // Streams named by `record_stream`.
};

using Blocks = std::map<const char*, Block>;
// Never destroyed, because tensors are freed until the process ends.
static Blocks &device_blocks = *new Blocks, &pinned_blocks = *new Blocks;
// For each stream, what other streams may still be doing to the blocks that it has freed.
static auto* leftovers = new std::vector<Access>[kStreams];

static Block* block_at(Blocks& blocks, const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.size ? &block : nullptr;
}

static bool is_pinned(const void* address) {
  Lock lock(mutex);
  return block_at(pinned_blocks, address);
}

// Notes that the current stream uses this memory, and reports a race with any other stream.
static void note_access(const void* address, size_t size, bool writes, const std::string& operation) {
  std::string race;
  {
    Lock lock(mutex);
    if (settings.count_only) {
      // The clock still runs, or every event would seem finished and nobody would wait for one.
      ++stream_clocks[current_stream][current_stream];
      return;
    }
    Block* block = block_at(device_blocks, address);
    if (!block && !(block = block_at(pinned_blocks, address))) return;
    auto* begin = static_cast<const char*>(address);
    int64_t tick = ++stream_clocks[current_stream][current_stream];
    Access now{begin, begin + size, writes, operation, current_stream, tick};
    for (const Access& earlier : block->accesses)
      if (earlier.races_with(now)) race = now.describe() + " while " + earlier.describe();
    std::erase_if(block->accesses, [&](const Access& old) { return old.has_finished() || old.is_covered_by(now); });
    block->accesses.push_back(now);
  }
  if (!race.empty()) settings.on_race(race.c_str());
}

static void record_stream(const void* address, int stream) {
  Lock lock(mutex);
  if (Block* block = block_at(device_blocks, address)) block->recorded.insert(stream);
}

// From this size on, memory is mapped, so that the host gives only the pages that are written.
constexpr size_t kMapped = 1 << 18;
// These bytes are NaN in every float type, so a read of memory that nothing has written shows in the result.
constexpr char kUnwritten = '\xff';

static char* take(size_t size) {
  void* memory = size < kMapped
                     ? aligned_alloc(512, size)
                     : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(memory && memory != MAP_FAILED, "The host can't allocate memory for the simulated GPU.");
  if (!settings.count_only) memset(memory, kUnwritten, size);
  else if (size < kMapped) memset(memory, 0, size);
  return static_cast<char*>(memory);
}

static size_t give_back(Blocks& blocks, void* memory) {
  size_t size = blocks.extract(static_cast<char*>(memory)).mapped().size;
  if (size < kMapped) free(memory);
  else munmap(memory, size);
  return size;
}

// torch's caching allocator rounds in the same way.
static size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct DeviceAllocator : HostBacked {
  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, nullptr, &release, this_device()};
    Lock lock(mutex);
    size_t size = rounded(wanted), left = settings.capacity - totals.device_bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, size <= left, "CUDA out of memory. Tried to allocate ", size,
                     " bytes. The simulated GPU has ", settings.capacity, " bytes, of which ", left, " are free.");
    char* memory = take(size);
    Block& block = device_blocks[memory] = {size, current_stream};
    // On a GPU this could be any block that the stream has freed, so it inherits what may still be running there.
    std::erase_if(leftovers[current_stream], [](const Access& old) { return old.comes_before(current_stream); });
    block.accesses = leftovers[current_stream];
    for (Access& old : block.accesses) old.begin = memory, old.end = memory + size, old.inherited = true;
    totals.peak_bytes = std::max(totals.peak_bytes, totals.device_bytes += size);
    return {memory, memory, &release, this_device()};
  }

  static void release(void* memory) {
    if (!memory) return;
    Lock lock(mutex);
    Block& block = device_blocks.at(static_cast<char*>(memory));
    for (const Access& access : block.accesses)
      if (!access.inherited && !block.recorded.count(access.stream) && !access.comes_before(block.stream))
        leftovers[block.stream].push_back(access);
    totals.device_bytes -= give_back(device_blocks, memory);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
};

struct PinnedAllocator : HostBacked {
  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, nullptr, &release, c10::kCPU};
    Lock lock(mutex);
    size_t size = rounded(wanted);
    char* memory = take(size);
    pinned_blocks[memory] = {size};
    totals.peak_pinned_bytes = std::max(totals.peak_pinned_bytes, totals.pinned_bytes += size);
    return {memory, memory, &release, c10::kCPU};
  }

  static void release(void* memory) {
    Lock lock(mutex);
    if (memory) totals.pinned_bytes -= give_back(pinned_blocks, memory);
  }
};

static DeviceAllocator& device_allocator = *new DeviceAllocator;
static PinnedAllocator& pinned_allocator = *new PinnedAllocator;

// `cudaHostRegister` and `cudaHostUnregister`: they pin memory that the caller owns.
extern "C" void register_host_memory(const char* memory, size_t size) {
  Lock lock(mutex);
  pinned_blocks[memory] = {size};
  totals.peak_pinned_bytes = std::max(totals.peak_pinned_bytes, totals.pinned_bytes += size);
}

extern "C" void unregister_host_memory(const char* memory) {
  Lock lock(mutex);
  if (auto entry = pinned_blocks.extract(memory)) totals.pinned_bytes -= entry.mapped().size;
}

}  // namespace simulated
