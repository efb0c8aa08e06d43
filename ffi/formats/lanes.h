// A tile: the few consecutive elements that one thread holds at a time.
#pragma once

#include "core/portable.h"

namespace jo {

// Elements that share a scale in the grouped formats. There a host thread's tile is whole groups;
// on the device, eight neighbouring threads hold one between them.
inline constexpr int kGroup = 32;

template <class T, int N>
struct alignas(sizeof(T) * N < 64 ? sizeof(T) * N : 64) Lanes {
  T lane[N];

  JO_HOST_DEVICE T& operator[](int i) { return lane[i]; }
  JO_HOST_DEVICE const T& operator[](int i) const { return lane[i]; }
};

template <int N>
using Tile = Lanes<float, N>;

// Calls each stage for every lane. A host has more turns of a short loop under way at once than of
// a long one, so it takes a loop for each stage. On the device that would only cost registers.
template <int N, class Stage, class... Later>
JO_HOST_DEVICE void in_stages(Stage stage, Later... later) {
#ifdef __CUDA_ARCH__
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) stage(i), (later(i), ...);
#else
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) stage(i);
  if constexpr (sizeof...(later) > 0) in_stages<N>(later...);
#endif
}

// Where a tile lies in its leaf.
struct Place {
  int64_t element;       // in this device's shard
  int64_t group;         // likewise
  int64_t index;         // in the whole leaf
  int count;             // of lanes that hold an element
  bool aligned = false;  // known to be full and aligned in every array
};

// Whether the tile can move in one access.
template <class Raw>
JO_HOST_DEVICE bool is_wide(const void* data, const Place& at, int lanes) {
  return at.aligned || (at.count == lanes && reinterpret_cast<uintptr_t>(data) % sizeof(Raw) == 0);
}

// Reads the tile's elements, each through `convert`. The other lanes get what zero bits mean.
template <class T, class U, int N, class Convert>
JO_HOST_DEVICE void read_lanes(const char* array, const Place& at, Lanes<U, N>& to,
                               Convert convert) {
  const T* const from = reinterpret_cast<const T*>(array) + at.element;
  const int count = at.count;
#ifdef __CUDA_ARCH__
  Lanes<T, N> raw;
  if (is_wide<Lanes<T, N>>(from, at, N)) {
    raw = *reinterpret_cast<const Lanes<T, N>*>(from);
  } else {
    JO_EACH_LANE
    for (int i = 0; i < N; ++i) raw[i] = i < count ? from[i] : T{};
  }
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) to[i] = convert(raw[i]);
#else
  JO_EACH_LANE
  for (int i = 0; i < count; ++i) to[i] = convert(from[i]);
  for (int i = count; i < N; ++i) to[i] = convert(T{});
#endif
}

// Writes `value(i)` for each lane that holds an element.
template <class T, int N, class Value>
JO_HOST_DEVICE void write_lanes(char* array, const Place& at, Value value) {
  T* const to = reinterpret_cast<T*>(array) + at.element;
  const int count = at.count;
#ifdef __CUDA_ARCH__
  Lanes<T, N> raw;
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) raw[i] = static_cast<T>(value(i));
  if (is_wide<Lanes<T, N>>(to, at, N)) {
    *reinterpret_cast<Lanes<T, N>*>(to) = raw;
  } else {
    JO_EACH_LANE
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i] = raw[i];
    }
  }
#else
  JO_EACH_LANE
  for (int i = 0; i < count; ++i) to[i] = static_cast<T>(value(i));
#endif
}

template <int N>
JO_HOST_DEVICE void clear(Tile<N>& tile) {
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) tile[i] = 0.0f;
}

// The largest magnitude in the group of these N. Compared as integers, a NaN wins, so it is kept.
// On the device the whole warp must call this.
template <int N>
JO_HOST_DEVICE float group_max(const float* lanes) {
  int32_t most = 0;
  for (int i = 0; i < N; ++i) most = at_least(most, bit_cast<int32_t>(lanes[i]) & 0x7FFFFFFF);
#ifdef __CUDA_ARCH__
  for (int other = 1; other < kGroup / N; other *= 2) {
    most = at_least(most, __shfl_xor_sync(~0u, most, other));
  }
#endif
  return bit_cast<float>(most);
}

}  // namespace jo
