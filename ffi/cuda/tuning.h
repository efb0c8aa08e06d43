// How each kernel is laid on the device. The rows are chosen for Hopper; no result depends on them.
#pragma once

#include "tile/kind.h"

namespace jo::cuda {

struct Tuning {
  int lanes;         // of a thread's tile: 4 or 8, for accesses of up to 16 bytes
  int occupancy;     // on a multiprocessor: more hide latency, but make registers spill
  int run_bits;      // a warp takes up to 2^run_bits blocks in a row, which share its set-up
  int passes_ahead;  // of the prefetch; too many push one another out of the L2 cache
  int pcie_grid;     // that fill the link: the less a kernel has in flight, the more it needs
};

// Runs are shortened until there are this many for each warp that the device can hold.
inline constexpr int kLeastWaves = 3;

template <class P>
constexpr Tuning tuning_of(Kind kind) {
  if (kind == Kind::kAny) return {4, 5, 1, 1, 264};
  if (kind == Kind::kInt8) return {4, 5, 2, 1, 396};
  if (is_compact(kind)) return {8, 5, 3, 1, 396};
  if (kind == Kind::kBfloat16 && !kAppliesRule<P>) return {8, 8, 3, 3, 96};
  if (kind == Kind::kBfloat16) return {4, 4, 2, 1, 96};
  if (std::is_same_v<P, FinishPass>) return {4, 8, 0, 1, 48};
  if (!kAppliesRule<P>) return {4, 8, 3, 2, 48};
  return {4, 5, P::kSums > 1 ? 1 : 0, 1, 48};
}

template <class P, Kind K>
inline constexpr Tuning kTuning = tuning_of<P>(K);

}  // namespace jo::cuda
