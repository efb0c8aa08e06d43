// The direction that Muon orthogonalises, for one element. Its fields are as Adam's.
#pragma once

#include "core/fields.h"
#include "core/portable.h"

namespace jo {

struct Momentum {
  static constexpr const char* kName = "momentum";
  static constexpr int kMoments = 1;

  JO_FIELDS(float b1, m_gain; float m_weight, g_weight;);

  JO_HOST_DEVICE float operator()(float g, float& m) const {
    m = b1 * m + m_gain * g;
    return m_weight * m + g_weight * g;
  }
};

}  // namespace jo
