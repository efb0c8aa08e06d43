#include <dlfcn.h>

#include "core/faults.h"
#include "cuda/kernels.h"
#include "cuda/resources.h"
#include "cuda/tuning.h"

namespace jo::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kLanes = kWarpPass / kWarp;  // of a thread's tile: one 16-byte access of floats
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

// A kernel's argument, which may be this large since CUDA 12.1.
struct Batch {
  static constexpr int kCapacity = 60;  // a whole bucket of jax_offload/_fused/buckets.py

  int count;
  int run_bits;  // a warp takes 2^run_bits consecutive blocks at a time
  int ahead;     // elements, to prefetch
  int multiprocessors;
  Pass pass;
  Operands operands;
  int runs[kCapacity];  // apart from the leaves, so that a warp finds its own in few cache lines
  Leaf leaves[kCapacity];
};
static_assert(sizeof(Batch) <= 32764 && Batch::kCapacity <= kThreads);

__device__ Word device_counters[kCounters];
__device__ uint32_t progress_counters[kProgressCounters];

__device__ Word nanoseconds() {
  Word now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Brings a warp's inputs into the L2 cache before their pass. Unlike loads, this takes no
// registers. Each of four lanes asks for a quarter of one array's pass.
class Prefetcher {
 public:
  __device__ Prefetcher(const Leaf& leaf, const StepScalars& step) {
    const int role = threadIdx.x % kWarp / 4;
    static_assert(kScales == kWarp / 4);
    const bool helps = step.action == Action::kApply && leaf.rows == 1 && !leaf.on_host;
    if (helps && role != kResult && role != kSum) width_ = bytes_of(leaf.format[role]);
    data_ = leaf.data[role] + threadIdx.x % 4 * (kWarpPass / 4) * width_;
  }

  __device__ void operator()(int64_t position) const {
    if (width_) asm volatile("prefetch.global.L2 [%0];" ::"l"(data_ + position * width_));
  }

 private:
  const char* data_;
  int width_ = 0;
};

// The first lane gets the sum.
__device__ __forceinline__ uint32_t sum_over_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (int half = kWarp / 2; half > 0; half /= 2) value += __shfl_down_sync(~0u, value, half);
  return value;
#endif
}

// A warp does one block, and adds what it learned to its own accumulator. Its run goes on to `end`.
template <class P, Kind K>
__device__ __forceinline__ void run_block(const Work& work, int64_t block, int64_t end, int ahead,
                                          const Prefetcher& prefetch, Accumulator& accumulator) {
  const int lane = threadIdx.x % kWarp;
  Partial<P::kSums, kLanes> partial = {};
#pragma unroll 1
  for (int first = 0; first < kBlock; first += kWarpPass) {
    const int64_t offset = block * kBlock + first, position = offset + lane * kLanes;
    if (ahead && offset + ahead + kWarpPass <= end) prefetch(offset + ahead);
    if (K == Kind::kAny) {
      P::tile(work, work.leaf.place(position, kLanes), partial);
    } else if (position < work.leaf.width) {
      P::tile(work, Place{position, position / kGroup, position, kLanes, true}, partial);
    }
  }
#pragma unroll
  for (int k = 0; k < P::kSums; ++k) {
#pragma unroll
    for (int half = kWarp / 2; half > 0; half /= 2) {
      JO_EACH_LANE
      for (int i = 0; i < kLanes; ++i) {
        partial.sums[k][i] += __shfl_down_sync(~0u, partial.sums[k][i], half);
      }
    }
    if (lane == 0) accumulator.sums[k].add(partial.fold(k));
  }
#pragma unroll
  for (int k = 0; has_checksums(K) && k < kChecksums; ++k) {
    const uint32_t checksum = sum_over_warp(partial.checksum(k));
    if (lane == 0) accumulator.checksums[k] += checksum;
  }
  if (lane == 0 && block == 0) accumulator.elements += work.leaf.rows * work.leaf.width;
}

// Only the device knows what a step does, and so which arrays cross the link.
__device__ __forceinline__ void count_traffic(const Batch& batch, const Leaf& leaf) {
  if (!leaf.on_host) return;
  const StepScalars& step = batch.operands.steps[leaf.step];
#pragma unroll 1
  for (int role = 0; role < kRoles; ++role) {
    if (!leaf.is_on_host(role)) continue;
    const Word bytes = leaf.bytes(role, leaf.blocks).size();
    if (batch.pass.reads(role, step)) atomicAdd(device_counters + kBytesToDevice, bytes);
    if (batch.pass.writes(role, step)) atomicAdd(device_counters + kBytesToHost, bytes);
  }
}

// The runs of all the batch's leaves are dealt to the warps in turn.
template <class P, Kind K>
__global__ __launch_bounds__(kThreads, (kOccupancy<P, K>)) void pass_kernel(
    const __grid_constant__ Batch batch) {
  __shared__ Accumulator accumulators[kWarps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  __shared__ Word started;
  if (threadIdx.x == 0) started = nanoseconds();
  Accumulator& accumulator = accumulators[warp];

  int next = blockIdx.x * kWarps + warp;
  for (int l = 0; l < batch.count; next -= batch.runs[l++]) {
    if (next >= batch.runs[l]) continue;
    const Leaf& leaf = batch.leaves[l];
    for (int i = lane; i < Accumulator::kWords; i += kWarp) accumulator.words()[i] = 0;
    __syncwarp();

    const Leaf known = as_kind<K>(leaf);
    const Work work{K == Kind::kAny ? leaf : known, batch.operands.steps[leaf.step],
                    batch.operands.scalars[leaf.row]};
    const Prefetcher prefetch(leaf, work.step);
    for (; next < batch.runs[l]; next += gridDim.x * kWarps) {
      int64_t block = leaf.blocks.begin + (next << batch.run_bits);
      const int64_t last = at_most(block + (1 << batch.run_bits), leaf.blocks.end);
      const int64_t end = at_most(last * kBlock, work.leaf.positions());
      for (; block * kBlock < end; ++block) {
        run_block<P, K>(work, block, end, batch.ahead, prefetch, accumulator);
      }
    }

    __syncwarp();
    Word* const total = batch.operands.accumulators[leaf.row].words();
    for (int i = lane; i < Accumulator::kWords; i += kWarp) {
      if (accumulator.words()[i]) atomicAdd(total + i, accumulator.words()[i]);
    }
    __syncwarp();
  }

  // One thread block in each wave keeps time.
  if (threadIdx.x == 0 && blockIdx.x % (batch.multiprocessors * kOccupancy<P, K>) == 0) {
    const bool accumulates = batch.operands.steps[0].action == Action::kAccumulate;
    atomicAdd(device_counters + (accumulates ? kAccumulateNanoseconds : kUpdateNanoseconds),
              nanoseconds() - started);
  }
  if (blockIdx.x == 0 && threadIdx.x < batch.count) count_traffic(batch, batch.leaves[threadIdx.x]);
}

// A thread block for each leaf.
__global__ void stats_kernel(Pass pass, Operands operands, const Accumulator* host_accumulators,
                             bool counts_step) {
  __shared__ Accumulator accumulator;
  for (int i = threadIdx.x; i < Accumulator::kWords; i += blockDim.x) {
    accumulator.words()[i] = operands.accumulators[blockIdx.x].words()[i] +
                             (host_accumulators ? host_accumulators[blockIdx.x].words()[i] : 0);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  operands.stats[blockIdx.x] = pass.report(accumulator);
  if (counts_step && blockIdx.x == 0 && operands.begins_step()) {
    atomicAdd(device_counters + kSteps, Word{1});
  }
}

// A kernel rather than a memset, which may queue behind large copies on a copy engine.
__global__ void clear_kernel(Accumulator* accumulators) {
  for (int i = threadIdx.x; i < Accumulator::kWords; i += blockDim.x)
    accumulators[blockIdx.x].words()[i] = 0;
}

__global__ void raise_kernel(const int32_t* condition, int32_t* flag) {
  if (*condition) *flag = 1;
}

__global__ void copy_word_kernel(const int32_t* from, int32_t* to) { *to = *from; }

__device__ bool has_reached(Progress progress) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];"
               : "=r"(count)
               : "l"(progress_counters + progress.counter)
               : "memory");
  return static_cast<int32_t>(count - progress.count) >= 0;
}

__global__ void await_progress_kernel(Progress progress) {
  atomicAdd(device_counters + kJoins, Word{1});
  if (has_reached(progress)) return;
  atomicAdd(device_counters + kLostWaits, Word{1});
  while (!has_reached(progress)) __nanosleep(500);
}

__global__ void delay_kernel(int microseconds, bool trap) {
  const Word until = nanoseconds() + Word{1000} * microseconds;
  while (nanoseconds() < until) __nanosleep(1000);
  if (trap) __trap();
}

// For what the runtime has no call for. Linking the driver would keep the module from loading where
// there is none. The driver's errors are the runtime's.
template <class... Arguments>
auto driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return reinterpret_cast<cudaError_t (*)(Arguments...)>(driver ? dlsym(driver, name) : nullptr);
}

uint32_t* progress_counters_address() {
  void* address;
  check(cudaGetSymbolAddress(&address, progress_counters), "find a side stream's counter");
  return static_cast<uint32_t*>(address);
}

template <class... Arguments>
void load(void (*kernel)(Arguments...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)), "load a kernel");
}

int multiprocessors() {
  int device, count;
  check(cudaGetDevice(&device), "find the device");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count SMs");
  return count;
}

// A kernel that knows its kind also takes every tile to be whole and aligned.
Kind device_kind(const Leaf& leaf) {
  for (int role = 0; role < kScales; ++role) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(leaf.data[role]);
    if (leaf.has(role) && address % (kLanes * bytes_of(leaf.format[role])) != 0) return Kind::kAny;
  }
  // The whole warp takes part in finding its groups' scales.
  return leaf.width % (leaf.is(kCompact) ? kWarpPass : kLanes) == 0 ? kind_of(leaf) : Kind::kAny;
}

template <class P, Kind K>
void launch_batch(Batch& batch, int pcie_grid, cudaStream_t stream) {
  constexpr Tuning tuning = tuning_of<P>(K);
  const Leaf& first = batch.leaves[0];
  int64_t blocks = 0, runs = 0;
  for (int l = 0; l < batch.count; ++l) blocks += batch.leaves[l].blocks.size();
  batch.multiprocessors = multiprocessors();
  const bool fills_device = !first.on_host && blocks > 512 * batch.multiprocessors;
  batch.run_bits = fills_device ? tuning.run_bits : 0;
  batch.ahead = tuning.passes_ahead * kWarpPass;
  for (int l = 0; l < batch.count; ++l) {
    runs += batch.runs[l] = ceil_div(batch.leaves[l].blocks.size(), 1 << batch.run_bits);
  }

  int64_t grid = ceil_div(runs, kWarps);
  if (pcie_grid == 0) pcie_grid = tuning_of<P>(first.is(kCompact) ? Kind::kInt8 : K).pcie_grid;
  if (first.on_host) grid = at_most<int64_t>(grid, pcie_grid);
  pass_kernel<P, K><<<grid, kThreads, 0, stream>>>(batch);
  check(cudaGetLastError(), "launch the update");
}

}  // namespace

void* current_context() {
  static const auto get = driver_function<void**>("cuCtxGetCurrent");
  void* context = nullptr;
  if (get) get(&context);  // which fails only before any thread has chosen a device
  return context;
}

void make_current(void* context) {
  static const auto set = driver_function<void*>("cuCtxSetCurrent");
  if (set) set(context);
}

void load_kernels() {
  for_each_pass([]<class P>(P) {
    for (const Kind kind : kKinds) {
      visit<P>(kind, [](auto k) { load(pass_kernel<P, decltype(k)::value>); });
    }
  });
  load(stats_kernel), load(clear_kernel), load(raise_kernel), load(copy_word_kernel);
  load(await_progress_kernel), load(delay_kernel);
  progress_counters_address();
}

void launch(Pass pass, std::span<const Leaf> leaves, const Operands& operands, cudaStream_t stream,
            int pcie_grid) {
  Batch batch{.pass = pass, .operands = operands};
  for (const bool on_host : {false, true}) {
    for (const Kind kind : kKinds) {
      const auto flush = [&] {
        if (batch.count == 0) return;
        visit(pass, [&]<class P>(P) {
          visit<P>(kind,
                   [&](auto k) { launch_batch<P, decltype(k)::value>(batch, pcie_grid, stream); });
        });
        batch.count = 0;
      };
      for (const Leaf& leaf : leaves) {
        if (leaf.blocks.size() <= 0 || bool(leaf.on_host) != on_host) continue;
        if (device_kind(leaf) == kind) batch.leaves[batch.count++] = leaf;
        if (batch.count == Batch::kCapacity) flush();
      }
      flush();
    }
  }
}

void clear_accumulators(const Call& call, cudaStream_t stream) {
  clear_kernel<<<call.leaves.size(), kThreads, 0, stream>>>(call.operands.accumulators);
  check(cudaGetLastError(), "launch a kernel");
}

void report(const Call& call, const Accumulator* host_accumulators, cudaStream_t stream) {
  stats_kernel<<<call.leaves.size(), kThreads, 0, stream>>>(call.pass, call.operands,
                                                            host_accumulators, call.counts_step);
  check(cudaGetLastError(), "launch a kernel");
}

void raise_if(const int32_t* condition, int32_t* flag, cudaStream_t stream) {
  raise_kernel<<<1, 1, 0, stream>>>(condition, flag);
  check(cudaGetLastError(), "launch a kernel");
}

void copy_word(const int32_t* from, int32_t* to, cudaStream_t stream) {
  copy_word_kernel<<<1, 1, 0, stream>>>(from, to);
  check(cudaGetLastError(), "launch a kernel");
}

void write_progress(Progress progress, cudaStream_t stream) {
  // The write follows a fence.
  static const auto write =
      driver_function<cudaStream_t, uint32_t*, uint32_t, unsigned>("cuStreamWriteValue32_v2");
  check(write ? write(stream, progress_counters_address() + progress.counter, progress.count, 0)
              : cudaErrorInsufficientDriver,
        "count a side stream's progress");
}

void await_progress(Progress progress, cudaStream_t stream) {
  await_progress_kernel<<<1, 1, 0, stream>>>(progress);
  check(cudaGetLastError(), "launch a kernel");
}

void inject_delay(cudaStream_t stream) {
  if (const int us = faults.draw_delay_us()) {
    delay_kernel<<<1, 1, 0, stream>>>(us, faults.trap);
    check(cudaGetLastError(), "launch a kernel");
  }
}

std::array<int64_t, kCounters> kernel_counters(cudaStream_t stream) {
  std::array<int64_t, kCounters> values;
  check(cudaMemcpyFromSymbolAsync(values.data(), device_counters, sizeof(values), 0,
                                  cudaMemcpyDeviceToHost, stream),
        "read the counters");
  check(cudaStreamSynchronize(stream), "read the counters");
  return values;
}

}  // namespace jo::cuda
