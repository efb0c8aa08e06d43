// bfloat16 and float16 as bit patterns, without branches, so that loops over them vectorise.
// The bits travel in the low half of a 32-bit word, which keeps host vectors one width.
#pragma once

#include <cmath>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "core/portable.h"

namespace jo {

struct Bfloat16 {
  static constexpr float kLargest = 0x1.FEp127f, kSmallestNormal = 0x1p-126f, kEpsilon = 0x1p-7f;

  static JO_HOST_DEVICE float widen(uint32_t bits) { return bit_cast<float>(bits << 16); }

  static JO_HOST_DEVICE uint32_t nearest(float x) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;  // converting two is quicker than converting one
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    __builtin_assume((pair & 0xFFFF) == 0);  // so that `widen` costs nothing
    return pair >> 16;
#else
    const uint32_t bits = bit_cast<uint32_t>(x);
    return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
#endif
  }

  // The bits of a number that is rounded already.
  static JO_HOST_DEVICE uint32_t exact(float x) { return bit_cast<uint32_t>(x) >> 16; }
};

struct Float16 {
  static constexpr float kLargest = 65504.0f, kSmallestNormal = 0x1p-14f, kEpsilon = 0x1p-10f;

  static JO_HOST_DEVICE float widen(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7FFF;
    const uint32_t rebias = magnitude >= 0x7C00 ? 224u << 23 : 112u << 23;
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f;
    const uint32_t wide =
        magnitude < 0x400 ? bit_cast<uint32_t>(subnormal) : (magnitude << 13) + rebias;
    return bit_cast<float>(wide | (bits & 0x8000) << 16);
#endif
  }

  static JO_HOST_DEVICE uint32_t nearest(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const uint32_t bits = bit_cast<uint32_t>(x);
    const float magnitude = fabsf(x);
    // One unit of 0.5f is float16's smallest subnormal, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t normal = ((bits & 0x7FFFFFFF) - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    const uint32_t narrow = magnitude < 0x1p-14f ? subnormal : at_most(normal, 0x7C00u);
    return x == x ? narrow | (bits >> 16 & 0x8000) : 0x7FFF;
#endif
  }

  static JO_HOST_DEVICE uint32_t exact(float x) { return nearest(x); }
};

template <class Half>
JO_HOST_DEVICE float round_to(float x) {
  return Half::widen(Half::nearest(x));
}

}  // namespace jo
