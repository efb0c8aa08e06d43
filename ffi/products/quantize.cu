#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "products/quantize.h"

namespace jo::cuda {
namespace {

constexpr float kLargestFloat8 = 448.0f;
constexpr int kRun = 8;  // a thread has so many rows, of so many columns
constexpr int kSide = 16, kTile = kSide * kRun, kThreads = kSide * kSide;

template <class T>
struct alignas(16) Run {
  T at[kRun];
};

// The first `count` elements, and zeros after them. An aligned run is whole or empty.
template <bool kAligned, class T>
__device__ Run<T> load(const T* from, int64_t count) {
  Run<T> run = {};
  if constexpr (kAligned) {
    if (count > 0) run = *reinterpret_cast<const Run<T>*>(from);
  } else {
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      if (k < count) run.at[k] = from[k];
    }
  }
  return run;
}

template <bool kAligned>
__device__ void store(uint8_t* to, uint2 bytes, int64_t count) {
  if constexpr (kAligned) {
    if (count > 0) *reinterpret_cast<uint2*>(to) = bytes;
  } else {
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      if (k < count) to[k] = (k < 4 ? bytes.x : bytes.y) >> 8 * (k % 4);
    }
  }
}

__device__ uint32_t four_bytes(float a, float b, float c, float d) {
  return __nv_fp8x4_e4m3(make_float4(a, b, c, d)).__x;
}

// Byte `k` of each of four words.
__device__ uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int k) {
  const uint32_t pairs = k < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs), k % 2 ? 0x7632 : 0x5410);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) round_tiles(Quantization job) {
  __shared__ uint2 columns[kTile][kSide];
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const uint32_t across = (job.columns + kTile - 1) / kTile, down = (job.rows + kTile - 1) / kTile;
  const int64_t left = blockIdx.x % across * int64_t{kTile};
  const int64_t top = blockIdx.x / across % down * int64_t{kTile};
  const int64_t matrix = blockIdx.x / across / down * job.rows * job.columns;
  const int64_t row = top + y * kRun, column = left + x * kRun;
  const int64_t first = matrix + row * job.columns + column;
  const auto length_of = [&](int k) { return row + k < job.rows ? job.columns - column : 0; };

  Run<T> runs[kRun];
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    runs[k] =
        load<kAligned>(static_cast<const T*>(job.source) + first + k * job.columns, length_of(k));
  }

  const float factor = kLargestFloat8 / *job.largest;
  uint32_t words[2][kRun];
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    const auto at = [&](int i) { return static_cast<float>(runs[k].at[i]) * factor; };
    words[0][k] = four_bytes(at(0), at(1), at(2), at(3));
    words[1][k] = four_bytes(at(4), at(5), at(6), at(7));
    if (job.plain) {
      store<kAligned>(job.plain + first + k * job.columns, {words[0][k], words[1][k]},
                      length_of(k));
    }
  }
  if (!job.transposed) return;

  // The exclusive or spreads the threads of a warp over all banks, in writing and in reading.
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    const uint32_t (&w)[kRun] = words[k / 4];
    columns[x * kRun + k][x ^ y] = {column_of(w[0], w[1], w[2], w[3], k % 4),
                                    column_of(w[4], w[5], w[6], w[7], k % 4)};
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    const int64_t new_row = left + y * kRun + k, new_column = top + x * kRun;
    store<kAligned>(job.transposed + matrix + new_row * job.rows + new_column,
                    columns[y * kRun + k][x ^ y],
                    new_row < job.columns ? job.rows - new_column : 0);
  }
}

template <class Body>
cudaError_t with_type(Wide type, Body body) {
  if (type == Wide::kFloat32) return body(float{});
  return type == Wide::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

template <class T, bool kAligned>
cudaError_t launch(const Quantization& job, cudaStream_t stream) {
  const auto parts = [](int64_t length, int64_t part) { return (length + part - 1) / part; };
  const int64_t tiles = job.batch * parts(job.rows, kTile) * parts(job.columns, kTile);
  round_tiles<T, kAligned><<<tiles, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace

cudaError_t load_quantize(Wide type) {
  return with_type(type, []<class T>(T) {
    cudaFuncAttributes unused;
    cudaFuncGetAttributes(&unused, round_tiles<T, false>);
    cudaFuncGetAttributes(&unused, round_tiles<T, true>);
    return cudaGetLastError();
  });
}

cudaError_t quantize(const Quantization& job, cudaStream_t stream) {
  const auto address = [](const void* x) { return reinterpret_cast<uintptr_t>(x); };
  const bool is_aligned =
      (job.rows | job.columns) % kRun == 0 &&
      (address(job.source) | address(job.plain) | address(job.transposed)) % 16 == 0;
  return with_type(job.type, [&]<class T>(T) {
    return is_aligned ? launch<T, true>(job, stream) : launch<T, false>(job, stream);
  });
}

}  // namespace jo::cuda
