// The transport of "cpu" mode and of host weights: connects the host pipeline to a GPU's streams.
#pragma once

#include "cpu/pipeline.h"
#include "memory/bounce_buffer.h"

namespace jo::cuda {

struct HostSettings {
  int threads;  // zero fits the machine
  int64_t chunk_bytes;
  int devices = 1;  // of the program, which share the machine's cores

  auto operator<=>(const HostSettings&) const = default;
};

class Channel;

// The threads and pinned buffers for the workers' `leaves` of a call.
struct HostResources {
  HostResources(Device& device, const Call& call, std::span<const Leaf> leaves,
                HostSettings settings);

  // Whether any gradient is on the device. If not, the update uses no side stream, on which it
  // would queue behind other updates.
  const bool copies;
  const std::shared_ptr<Channel> channel;
  BounceBuffer operands;
};

// The workers' part of one call, from its start until it has been joined.
class HostUpdate {
 public:
  // The workers begin once `stream` has got to this point.
  HostUpdate(Device& device, const Call& call, std::vector<Leaf> leaves,
             std::shared_ptr<HostResources> resources, cudaStream_t stream);
  ~HostUpdate();

  // Blocks until the workers are done, and throws their error if they had one. Then queues on
  // `stream` what is left of their part, and the call's stats.
  void join(const Call& call, cudaStream_t stream);

 private:
  Device& device_;
  const std::shared_ptr<HostResources> resources_;
  Event ready_;
  HostJob job_;
};

}  // namespace jo::cuda
