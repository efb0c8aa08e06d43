// Rounds matrices to float8 (E4M3), scaled by their largest value, in both of cuBLAS's orders.
//
// jax_offload/_products/float8.py has the same arithmetic in JAX.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jo::cuda {

enum class Wide { kBfloat16, kFloat16, kFloat32 };

struct Quantization {
  Wide type;
  int64_t batch, rows, columns;
  const void* source;
  const float* largest;  // the magnitude that becomes float8's largest
  uint8_t* plain;        // [batch, rows, columns], or null
  uint8_t* transposed;   // [batch, columns, rows], or null
};

cudaError_t load_quantize(Wide type);
cudaError_t quantize(const Quantization& job, cudaStream_t stream);

}  // namespace jo::cuda
