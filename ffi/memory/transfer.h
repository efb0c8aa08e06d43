// Copies arrays between host and device while the device computes.
//
// copy_start only marks a point in XLA's stream. copy_done, which XLA calls once it has queued the
// kernels between the two, queues the copies on a side stream as of that point. So they run beside
// those kernels, and yet nothing is written if the program fails in between, or if XLA removes a
// copy_done as dead code. And by then the host can learn a loop's index without idling the device.
#pragma once

#include <map>
#include <string>

#include "memory/bounce_buffer.h"
#include "memory/pending.h"
#include "memory/slices.h"

namespace jo::cuda {

// What a start needs, for as long as its program runs: in a loop, for one layer after the other.
struct TransferResources {
  explicit TransferResources(const Transfer& transfer);

  std::shared_ptr<BounceBuffer> index;  // if that is on the device
};

void copy_start(const Transfer& transfer, const TransferResources& resources, AbortGuard& guard,
                cudaStream_t stream);

// Takes some or all of the start's slices. If the index is on the device, this blocks until the
// device has reached the start, which leaves it a whole layer of queued work.
void copy_done(const Transfer& transfer, cudaStream_t stream);

// The bytes of XLA's pinned pool that transfers have written to, by tag. The pool never shrinks.
std::map<std::string, int64_t> borrowed_bytes();

}  // namespace jo::cuda
