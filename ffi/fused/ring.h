// The copy-engine transport. Chunks of host arrays pass through a small ring of device buffers, so
// PCIe is kept busy without taking multiprocessors from the model's matrix products.
#pragma once

#include <memory>

#include "cuda/device.h"

namespace jo::cuda {

class Ring {
 public:
  explicit Ring(Device& device);

  // Queues the pass over `leaf.blocks`, which are done when `device.to_host` gets that far. The
  // host cannot see what a step will do, so it moves all that a step which applies would need.
  void launch(Pass pass, const Leaf& leaf, const Operands& operands);

 private:
  static constexpr int kSlots = 4;
  static constexpr int64_t kSlotBytes = 33 << 20;  // both moments of 4 M weights, and their padding

  Device& device_;
  std::mutex mutex_;
  std::unique_ptr<void, cudaError_t (*)(void*)> memory_{nullptr, cudaFree};
  Event emptied_[kSlots];
  int next_ = 0;
};

}  // namespace jo::cuda
