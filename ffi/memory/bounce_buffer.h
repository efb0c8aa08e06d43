// Pinned buffers that transfers pass through. Pinning is slow, so idle ones are kept, by size.
#pragma once

#include "cuda/device.h"
#include "memory/pinned.h"

namespace jo::cuda {

class BounceBuffer {
 public:
  // It may pin memory, so a running program must not make one.
  BounceBuffer(int64_t bytes, Device& device);
  BounceBuffer(const BounceBuffer&) = delete;
  ~BounceBuffer();  // gives it to the cache

  char* data() const { return memory_->data(); }

  // The device may use the buffer until this event, even after it has been given back.
  void busy_until(Event event) { busy_ = std::move(event); }
  void await_idle() const { busy_.await(); }

 private:
  std::unique_ptr<Pinned> memory_;
  Event busy_;
};

// The most bytes of idle buffers to keep. Zero frees them all.
void set_bounce_cache_limit(int64_t bytes);

}  // namespace jo::cuda
