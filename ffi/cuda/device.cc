#include "cuda/device.h"

#include <algorithm>

#include "core/faults.h"
#include "cpu/cores.h"
#include "cuda/kernels.h"

namespace jo::cuda {
namespace {

constexpr auto kNoSuchKind = static_cast<cudaMemcpyKind>(7);
constexpr int64_t kLargestPitch = INT32_MAX;  // of CUDA's strided copies

std::mutex devices_mutex;
auto& devices = *new std::vector<Device*>;

void copy(std::span<const Copy> copies, cudaStream_t stream, Counter bytes, Counter count) {
  inject_delay(stream);
  for (const Copy& copy : copies) {
    const auto kind = Faults::is_due(faults.failing_copy) ? kNoSuchKind : cudaMemcpyDefault;
    if (copy.rows > 1 && std::max(copy.to_pitch, copy.from_pitch) <= kLargestPitch) {
      check(cudaMemcpy2DAsync(copy.to, copy.to_pitch, copy.from, copy.from_pitch, copy.bytes,
                              copy.rows, kind, stream),
            "copy");
    } else {
      for (int64_t i = 0; i < copy.rows; ++i) {
        const Copy row = copy.row(i);
        check(cudaMemcpyAsync(row.to, row.from, row.bytes, kind, stream), "copy");
      }
    }
    counters[bytes] += copy.bytes * copy.rows;
    ++counters[count];
  }
}

}  // namespace

void queue_uploads(std::span<const Copy> copies, cudaStream_t stream) {
  copy(copies, stream, kBytesToDevice, kCopiesToDevice);
}

void queue_downloads(std::span<const Copy> copies, cudaStream_t stream) {
  copy(copies, stream, kBytesToHost, kCopiesToHost);
}

Device& Device::current() {
  int ordinal;
  check(cudaGetDevice(&ordinal), "find the device");
  return per_ordinal<Device>(ordinal, [&] {
    Device* const device = new Device(ordinal);
    std::lock_guard lock(devices_mutex);
    return devices.emplace_back(device);
  });
}

Locality locality_of_device(int ordinal, int devices) {
  char bus[16] = {};
  check(cudaDeviceGetPCIBusId(bus, sizeof(bus), ordinal), "find the device's bus");
  return locality_of(bus, devices, allowed_cores());
}

std::vector<Device*> Device::all() {
  std::lock_guard lock(devices_mutex);
  return devices;
}

void Device::drain() noexcept {
  for (const Stream* stream : {&to_device, &update, &to_host, &layers_to_device, &layers_to_host}) {
    cudaStreamSynchronize(*stream);
  }
}

}  // namespace jo::cuda
