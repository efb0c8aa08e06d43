// Eight-bit codes for numbers in units of their group's largest magnitude. docs/state.md defines
// them; checkpoints depend on `level`.
//
// Levels follow a fourth power, so the neighbours of a gradient a million times their size still
// get codes of their own. Rounding is stochastic and unbiased in the decoded value.
#pragma once

#include <cmath>

#include "formats/lanes.h"

namespace jo {

namespace companded {

JO_HOST_DEVICE float fourth_power(float x) { return (x * x) * (x * x); }

// Of two magnitudes, in one instruction. If `a` is NaN it gives `b`.
JO_HOST_DEVICE float lesser(float a, float b) {
#ifdef __CUDA_ARCH__
  return fminf(a, b);
#else
  // For floats, GCC would compare and then blend.
  return bit_cast<float>(at_most(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)));
#endif
}

// The square root, taken `Times` times, to a part in a thousand. It differs between processors.
template <int Times>
JO_HOST_DEVICE float rough_root(float x) {
#ifdef __CUDA_ARCH__
  JO_UNROLL
  for (int k = 0; k < Times; ++k) asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // A host's square roots are slow. So: a guess from the bits, and one step of Halley's method.
  constexpr int32_t kOne = 0x3F7A0000;  // a little below 1, which centres the guess's error
  constexpr float kDegree = 1 << Times, kRatio = (kDegree + 1) / (kDegree - 1);
  // 2^-70 is below every level but zero.
  const int32_t bits = at_least(bit_cast<int32_t>(x), bit_cast<int32_t>(0x1p-70f));
  const float guess = bit_cast<float>((bits >> Times) + (kOne - (kOne >> Times)));
  x = bit_cast<float>(bits);
  float power = guess;
  JO_UNROLL
  for (int k = 0; k < Times; ++k) power *= power;
  return guess * ((power + kRatio * x) / (kRatio * power + x));
#endif
}

// The whole number from 1 to `Top` - 1 that is nearest to `Top` times `root`.
template <int Top>
JO_HOST_DEVICE float nearest_inner_code(float root) {
#ifdef __CUDA_ARCH__
  // Saturation comes free with a multiplication.
  const float share = __saturatef(fmaf(root, Top / (Top - 2.0f), -1 / (Top - 2.0f)));
  return fmaf(share, Top - 2, 0x1p23f + 1) - 0x1p23f;
#else
  return static_cast<float>(clamp(static_cast<int32_t>(root * Top + 0.5f), 1, Top - 1));
#endif
}

// Turns each number into one of the two codes whose levels enclose its ratio. An error in that
// ratio's root of under half a code does not change the result.
template <class Codes, int N>
JO_HOST_DEVICE Lanes<int32_t, N> round(const Tile<N>& numbers, const Tile<N>& ratios,
                                       const Tile<N>& uniforms) {
  Tile<N> near, level, next, other;
  Lanes<int32_t, N> codes;
  JO_EACH_LANE
  for (int i = 0; i < N; ++i) near[i] = rough_root<Codes::kSquarings>(ratios[i]);
  in_stages<N>([&](int i) JO_INLINED { near[i] = nearest_inner_code<Codes::kTop>(near[i]); },
               [&](int i) JO_INLINED { level[i] = Codes::magnitude(near[i]); },
               [&](int i) JO_INLINED { next[i] = near[i] + copysignf(1.0f, ratios[i] - level[i]); },
               [&](int i) JO_INLINED { other[i] = Codes::magnitude(next[i]); },
               [&](int i) JO_INLINED {
                 const bool goes_up = uniforms[i] * fabsf(other[i] - level[i]) <
                                      ratios[i] - lesser(level[i], other[i]);
                 codes[i] = static_cast<int32_t>(lesser(near[i], next[i])) + goes_up;
               },
               [&](int i) JO_INLINED { codes[i] = Codes::code_of(numbers[i], codes[i]); });
  return codes;
}

}  // namespace companded

// For a first moment: codes from -127 to 127.
struct SignedCodes {
  using Stored = int8_t;
  static constexpr int kTop = 127, kSquarings = 2;

  static JO_HOST_DEVICE float magnitude(float code) {
    return companded::fourth_power(code * (1.0f / kTop));
  }

  static JO_HOST_DEVICE float level(float code) { return copysignf(magnitude(code), code); }

  // From the code of its magnitude.
  static JO_HOST_DEVICE int32_t code_of(float x, int32_t code) { return x < 0.0f ? -code : code; }
};

// For a second moment: codes from 0 to 255 that compand its square root.
struct RootCodes {
  using Stored = uint8_t;
  static constexpr int kTop = 255, kSquarings = 3;

  static JO_HOST_DEVICE float magnitude(float code) {
    const float root = companded::fourth_power(code * (1.0f / kTop));
    return root * root;
  }

  static JO_HOST_DEVICE float level(float code) { return magnitude(code); }

  // A positive moment that became zero would divide the next step by epsilon alone.
  static JO_HOST_DEVICE int32_t code_of(float x, int32_t code) {
    return x > 0.0f ? at_least(code, 1) : 0;
  }
};

}  // namespace jo
