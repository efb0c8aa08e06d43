// CUDA's errors as exceptions, and its streams and events as owned values.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/stats.h"

namespace jo::cuda {

inline void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  std::string message = std::string("CUDA failed to ") + doing + ": " + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver) {
    message += ". This build needs a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
               "; update the driver, or rebuild with CUDACXX set to an older nvcc";
  }
  throw std::runtime_error(message);
}

// The driver's context of this thread, which is null until it has chosen a device. The runtime
// then reports device 0, and going "back" to that would open a context there.
void* current_context();
void make_current(void* context);

// Makes a device this thread's current one for a while.
class OnDevice {
 public:
  explicit OnDevice(int ordinal) { check(cudaSetDevice(ordinal), "select the device"); }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() { make_current(before_); }

 private:
  void* const before_ = current_context();
};

// Does not synchronise with the legacy default stream, and goes ahead of XLA's kernels.
class Stream {
 public:
  Stream() {
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read stream priorities");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "make a stream");
  }
  Stream(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(stream_); }
  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_;
};

class EventPool {
 public:
  explicit EventPool(unsigned flags) : flags_(flags | cudaEventDisableTiming) {}

  cudaEvent_t take() {
    std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      cudaEvent_t event;
      check(cudaEventCreateWithFlags(&event, flags_), "make an event");
      ++counters[kEvents];
      return event;
    }
    const cudaEvent_t event = idle_.back();
    idle_.pop_back();
    return event;
  }

  void give(cudaEvent_t event) {
    std::lock_guard lock(mutex_);
    idle_.push_back(event);
  }

 private:
  const unsigned flags_;
  std::mutex mutex_;
  std::vector<cudaEvent_t> idle_;
};

// A point in a stream. It may be dropped as soon as the waits for it are queued. The default
// value stands for a point that has long passed.
class Event {
 public:
  Event() = default;
  Event(EventPool& pool, cudaStream_t stream) : Event(pool) {
    check(cudaEventRecord(event_, stream), "record an event");
  }
  Event(Event&& other) noexcept { *this = std::move(other); }
  Event& operator=(Event&& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~Event() {
    if (event_) pool_->give(event_);
  }

  void hold(cudaStream_t stream) const {
    if (event_) check(cudaStreamWaitEvent(stream, event_), "order two streams");
  }
  void await() const {
    if (event_) check(cudaEventSynchronize(event_), "wait for the device");
  }

 private:
  explicit Event(EventPool& pool) : pool_(&pool), event_(pool.take()) {}

  EventPool* pool_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace jo::cuda
