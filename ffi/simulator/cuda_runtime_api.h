// A stand-in for as much of CUDA's runtime as ffi/cuda, ffi/memory and ffi/fused use.
//
// Each stream is a thread, and work is ordered by streams and events alone. So a missing wait gives
// a wrong result, or a report from ThreadSanitizer. The null stream runs its work at once.
// There are several devices. Streams and events belong to the one that was current when they were
// made, and as in CUDA it is an error to mix them.
#pragma once

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>

#include "cpu/pool.h"

#define CUDART_VERSION 13000

// A namespace of its own, since the real runtime may be in the same module.
inline namespace simulated_runtime {

enum cudaError_t { cudaSuccess, cudaErrorInsufficientDriver, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice = 3, cudaMemcpyDefault };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming, cudaEventBlockingSync = 4 };
enum { cudaMemoryTypeHost = 1, cudaHostRegisterPortable = 1, cudaHostRegisterMapped };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped };
enum { cudaDevAttrCanUseHostPointerForRegisteredMem };
struct cudaPointerAttributes {
  int type;
};

inline constexpr int kSimulatedDevices = 4;
inline char contexts[kSimulatedDevices];
inline thread_local char* context = nullptr;
inline int current_device() { return context ? context - contexts : 0; }

// Of memory, streams and kernels: the calls that on a GPU may wait for every device.
inline std::atomic<int> allocations;

struct SimulatedStream {
  const int device = current_device();
  std::atomic<int> delay_us{0};  // before each kernel and copy
  jo::Worker thread;
};
using cudaStream_t = SimulatedStream*;

struct SimulatedEvent {
  const int device = current_device();
  std::shared_future<void> reached;
};
using cudaEvent_t = SimulatedEvent*;

inline cudaError_t enqueue(cudaStream_t stream, std::function<void()> task) {
  stream ? stream->thread.submit(std::move(task)) : task();
  return cudaSuccess;
}

// A kernel or a copy, which unlike an event takes time.
inline cudaError_t enqueue_work(cudaStream_t stream, std::function<void()> work) {
  const std::chrono::microseconds delay(stream ? stream->delay_us.load() : 0);
  return enqueue(stream, [=] { std::this_thread::sleep_for(delay), work(); });
}

template <class T, class Value>
cudaError_t give(T* place, Value value) {
  *place = value;
  return cudaSuccess;
}

inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (stream && stream->device != event->device) return cudaErrorInvalidValue;
  const auto reached = std::make_shared<std::promise<void>>();
  event->reached = reached->get_future().share();
  return enqueue(stream, [reached] { reached->set_value(); });
}

inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  return enqueue(stream, [recorded = event->reached] { recorded.wait(); });
}

inline cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return cudaStreamWaitEvent(nullptr, event);
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  SimulatedEvent event{stream ? stream->device : current_device()};
  cudaEventRecord(&event, stream);
  return cudaEventSynchronize(&event);
}

inline cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                                     size_t bytes, size_t rows, cudaMemcpyKind kind,
                                     cudaStream_t stream) {
  if (kind > cudaMemcpyDefault) return cudaErrorInvalidValue;
  return enqueue_work(stream, [=] {
    for (size_t i = 0; i < rows; ++i) {
      std::memcpy(static_cast<char*>(to) + i * to_pitch,
                  static_cast<const char*>(from) + i * from_pitch, bytes);
    }
  });
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream) {
  return enqueue_work(stream, [=] { std::memset(data, byte, bytes); });
}

inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int, int) {
  return ++allocations, give(stream, new SimulatedStream);
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return give(event, new SimulatedEvent);
}
inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return give(&attributes->type, cudaMemoryTypeHost);
}
inline cudaError_t cudaMalloc(void** data, size_t bytes) {
  return ++allocations, give(data, std::malloc(bytes));
}
inline cudaError_t cudaHostAlloc(void** data, size_t bytes, int) {
  return ++allocations, give(data, std::memset(std::malloc(bytes), 0xFF, bytes));
}
inline cudaError_t cudaFree(void* data) { return std::free(data), cudaSuccess; }
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return give(value, 1); }
inline cudaError_t cudaDeviceGetStreamPriorityRange(int*, int* highest) { return give(highest, 0); }
inline cudaError_t cudaGetDevice(int* ordinal) { return give(ordinal, current_device()); }
inline cudaError_t cudaSetDevice(int ordinal) { return give(&context, contexts + ordinal); }
inline cudaError_t cudaDeviceGetPCIBusId(char*, int, int) { return cudaSuccess; }
inline cudaError_t cudaHostRegister(void*, size_t, int) { return ++allocations, cudaSuccess; }
inline cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

}  // namespace simulated_runtime
