// How each kernel is laid on the device. Each row is the fastest of a search on Hopper; no result
// depends on it.
#pragma once

#include "tile/kind.h"

namespace jo::cuda {

struct Tuning {
  int occupancy;     // on a multiprocessor: more hide latency, but make registers spill
  int run_bits;      // a warp takes 2^run_bits blocks in a row, which share one accumulator's cost
  int passes_ahead;  // of the prefetch; too many push one another out of the L2 cache
  int pcie_grid;     // that fill the link: the less a kernel has in flight, the more it needs
};

template <class P>
constexpr Tuning tuning_of(Kind kind) {
  if (kind == Kind::kAny) return {5, 1, 1, 264};
  if (has_codes(kind)) return {5, 2, 1, 396};
  if (kind == Kind::kBfloat16) return {4, 2, 1, 96};
  if (std::is_same_v<P, FinishPass>) return {8, 0, 1, 48};
  if (!kAppliesRule<P>) return {8, 3, 2, 48};
  return {5, P::kSums > 1 ? 1 : 0, 1, 48};
}

template <class P, Kind K>
inline constexpr int kOccupancy = tuning_of<P>(K).occupancy;

}  // namespace jo::cuda
