// Bytes to move between host and device memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace jo {

struct Copy {
  void* to;
  const void* from;
  int64_t bytes;  // of a row
  int64_t rows = 1;
  int64_t to_pitch = 0, from_pitch = 0;  // between the rows, if there are several

  Copy row(int64_t i) const {
    return {static_cast<char*>(to) + i * to_pitch, static_cast<const char*>(from) + i * from_pitch,
            bytes};
  }

  // In pieces of whole rows, or of the one row, that have about `most` bytes.
  std::vector<Copy> chunks(int64_t most) const {
    std::vector<Copy> all;
    if (rows == 1) {
      for (int64_t at = 0; at < bytes; at += most) {
        all.push_back({static_cast<char*>(to) + at, static_cast<const char*>(from) + at,
                       std::min(most, bytes - at)});
      }
      return all;
    }
    for (int64_t at = 0, step = most / bytes + 1; at < rows; at += step) {
      const Copy first = row(at);
      all.push_back({first.to, first.from, bytes, std::min(step, rows - at), to_pitch, from_pitch});
    }
    return all;
  }
};

}  // namespace jo
