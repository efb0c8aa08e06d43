// What we keep for each GPU: side streams with one job each, and pools of events.
#pragma once

#include <map>
#include <span>

#include "core/copy.h"
#include "cpu/pool.h"
#include "cuda/join.h"

namespace jo::cuda {

// Queue counted copies between pinned and device memory.
void queue_uploads(std::span<const Copy> copies, cudaStream_t stream);
void queue_downloads(std::span<const Copy> copies, cudaStream_t stream);

class Device {
  EventPool events_{0}, sleeping_events_{cudaEventBlockingSync};

 public:
  // The calling thread's device, with its streams made and its kernels loaded. Devices are never
  // destroyed: at exit the driver may be gone.
  static Device& current();
  static std::vector<Device*> all();

  // An event for streams to wait on, and one on which a host thread sleeps.
  Event mark(cudaStream_t stream) { return Event(events_, stream); }
  Event mark_for_host(cudaStream_t stream) { return Event(sleeping_events_, stream); }

  // What is queued on `later` from now on follows what has been queued on `earlier`. For XLA's
  // stream to follow one of ours, take a JoinPoint.
  void order(const SideStream& earlier, const SideStream& later) { mark(earlier).hold(later); }

  void upload(std::span<const Copy> copies) { queue_uploads(copies, to_device); }
  void download(std::span<const Copy> copies) { queue_downloads(copies, to_host); }

  // Blocks until the side streams have done what is queued on them, so that buffers can be freed.
  void drain() noexcept;

  const int ordinal;
  SideStream to_device{events_, 0}, to_host{events_, 1}, update{events_, 2};
  // On the optimizer's streams, a layer would queue behind a whole update.
  SideStream layers_to_device{events_, 3}, layers_to_host{events_, 4};
  Worker feeder;  // of "cpu" mode

 private:
  explicit Device(int ordinal) : ordinal(ordinal) { load_kernels(); }
};

// For a program on so many devices.
Locality locality_of_device(int ordinal, int devices);

// One T for each device, which is never destroyed. Making one holds up no other device.
template <class T, class Make>
T& per_ordinal(int ordinal, Make make) {
  struct Slot {
    std::mutex mutex;
    T* value = nullptr;
  };
  static std::mutex mutex;
  static auto& slots = *new std::map<int, Slot>;
  Slot& slot = (std::lock_guard(mutex), slots[ordinal]);
  std::lock_guard lock(slot.mutex);
  return *(slot.value ? slot.value : slot.value = make());
}

// The same, made from the device.
template <class T>
T& per_device(Device& device) {
  return per_ordinal<T>(device.ordinal, [&] { return new T(device); });
}

}  // namespace jo::cuda
