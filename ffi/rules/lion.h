// Lion for one element: the sign of a blend of the gradient and one moment.
#pragma once

#include <cfloat>

#include "core/fields.h"
#include "core/portable.h"

namespace jo {

struct Lion {
  static constexpr const char* kName = "lion";
  static constexpr int kMoments = 1;

  JO_FIELDS(float b1, blend_gain;  // blend_gain = 1 - b1
            float b2, m_gain;);  // m_gain = 1 - b2

  JO_HOST_DEVICE float operator()(float g, float& m) const {
    const float blend = blend_gain * g + b1 * m;
    m = b2 * m + m_gain * g;
    // XLA takes a subnormal for zero too. A NaN stays one.
    return blend >= FLT_MIN ? 1.0f : blend <= -FLT_MIN ? -1.0f : blend - blend;
  }
};

}  // namespace jo
