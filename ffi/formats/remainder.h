// Eight-bit codes for what a half-precision weight lacks of its master, in 254ths of the weight's
// spacing. docs/state.md defines them; checkpoints depend on `decode`.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace jo {

template <class Half>
struct RemainderCodes {
  static JO_HOST_DEVICE float decode(int32_t code, float weight) {
    return (code * (Half::kEpsilon / 254)) * bit_cast<float>(binade(weight));
  }

  // Rounds stochastically, and saturates. The spacing itself may be too small to divide by.
  static JO_HOST_DEVICE int32_t encode(float remainder, float weight, float uniform) {
    const float two_over_binade = bit_cast<float>(kExponent - binade(weight));
    const float x = clamp((remainder * two_over_binade) * (127 / Half::kEpsilon), -127.0f, 127.0f);
    const int32_t whole = static_cast<int32_t>(x);
    return whole + (uniform < fabsf(x - whole) ? (x < 0.0f ? -1 : 1) : 0);
  }

 private:
  static constexpr int32_t kExponent = 0x7F800000;

  // The bits of the largest power of two within its magnitude, or of the smallest normal number.
  static JO_HOST_DEVICE int32_t binade(float weight) {
    return clamp(bit_cast<int32_t>(weight) & kExponent, bit_cast<int32_t>(Half::kSmallestNormal),
                 bit_cast<int32_t>(0x1p127f));
  }
};

}  // namespace jo
