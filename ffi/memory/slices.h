// A transfer copies arrays between host and device memory: each whole, or one slice of a stack.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/copy.h"
#include "core/stats.h"

namespace jo {

enum class Direction { kToDevice, kToHost };

// The stack is `rows` x `layers` x `bytes`. A whole array is the one slice of a stack of one.
struct Slice {
  char* stack;  // in host memory
  char* layer;  // in device memory
  int64_t bytes;
  int64_t layers;
  int64_t rows = 1;

  bool operator==(const Slice&) const = default;
};

struct Transfer {
  Direction direction;
  std::vector<Slice> slices;
  const void* token;
  const int32_t* index;  // in device memory; null if the layer is `fixed_index`
  int64_t fixed_index;
  std::string_view tag;  // under which stats() counts the stacks, if they are XLA's own
  // It is a store, or the fetch that follows it into the same device buffers.
  bool is_exchange = false;

  // The copies to make, which are counted. A loop's first or last layer has no neighbour to move,
  // so an index outside the stack gives none.
  std::vector<Copy> copies(int64_t at) const {
    std::vector<Copy> all;
    for (const Slice& slice : slices) {
      if (at < 0 || at >= slice.layers) continue;
      char* const host = slice.stack + at * slice.bytes;
      const int64_t bytes = slice.bytes, pitch = bytes * slice.layers;
      all.push_back(direction == Direction::kToDevice
                        ? Copy{slice.layer, host, bytes, slice.rows, bytes, pitch}
                        : Copy{host, slice.layer, bytes, slice.rows, pitch, bytes});
      if (tag == "activations") counters[kParkedBytes] += bytes * slice.rows;
    }
    return all;
  }
};

}  // namespace jo
