// Every rule that turns a gradient and its moments into a direction.
#pragma once

#include <tuple>

#include "rules/adam.h"
#include "rules/lion.h"
#include "rules/momentum.h"

namespace jo {

// Each pass takes long to compile, so a rule has only those that an optimizer runs.
using UpdateRules = std::tuple<Adam, Amsgrad, Lion>;
using DirectionRules = std::tuple<Adam, Momentum>;  // for a step in two passes

}  // namespace jo
