// Bytes to move between host and device memory.
#pragma once

#include <cstdint>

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
};

}  // namespace jo
