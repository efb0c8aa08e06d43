// A pass goes once over some leaves. Loops and transports are written once, for any pass.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "rules/rules.h"
#include "tile/descent.h"
#include "tile/ternary.h"

namespace jo {

enum class Stage : int32_t { kMeasure, kUpdate, kDirection, kFinish, kMagnitude, kTernary };

struct Pass {
  Stage stage;
  int rule = 0;  // an index into its stage's rules, if it applies one

  bool applies_rule() const { return stage == Stage::kUpdate || stage == Stage::kDirection; }

  // What a transport must move of an array. The result counts apart from what it overwrites.
  JO_HOST_DEVICE bool reads(int role, const StepScalars& step) const {
    if (role == kGradient || role == kResult) return role == kGradient;
    return role == kSum ? step.summed > 0 : step.action == Action::kApply;
  }
  JO_HOST_DEVICE bool writes(int role, const StepScalars& step) const {
    if (role < kResult) return false;
    if (role == kSum) return step.action == Action::kAccumulate;
    return step.action == Action::kApply && (role != kRemainder || stage != Stage::kDirection);
  }

  // Norms saturate, so that only a gradient that is not finite gives one that is not.
  JO_HOST_DEVICE LeafStats report(const Accumulator& accumulator) const {
    LeafStats report;
    for (int k = 0; k < kNorms; ++k) {
      const double sum = accumulator.sums[k].value();
      const double norm = stage == Stage::kMagnitude ? sum / accumulator.elements : sqrt(sum);
      report.norms[k] = static_cast<float>(sum <= DBL_MAX ? at_most<double>(norm, FLT_MAX) : sum);
    }
    for (int k = 0; k < kChecksums; ++k) report.checksums[k] = accumulator.checksums[k];
    return report;
  }
};

template <template <class> class P, class... Rule, class Visitor>
void for_each_rule(std::tuple<Rule...>, Visitor visitor) {
  int index = 0;
  (visitor(P<Rule>{}, Rule::kName, index++), ...);
}

// Calls `visitor(pass, name, index)` for each rule of a stage that applies one.
template <class Visitor>
void for_each_rule(Stage stage, Visitor visitor) {
  if (stage == Stage::kUpdate) return for_each_rule<UpdatePass>(UpdateRules{}, visitor);
  for_each_rule<DirectionPass>(DirectionRules{}, visitor);
}

inline Pass pass_of(Stage stage, std::string_view rule) {
  Pass pass{stage, -1};
  if (!pass.applies_rule()) return {stage};
  for_each_rule(stage, [&](auto, std::string_view name, int index) {
    if (name == rule) pass.rule = index;
  });
  if (pass.rule < 0) throw std::invalid_argument("this pass has no rule " + std::string(rule));
  return pass;
}

// Calls `visitor` with a value of the pass's type.
template <class Visitor>
void visit(Pass pass, Visitor visitor) {
  if (pass.stage == Stage::kMeasure) return visitor(MeasurePass{});
  if (pass.stage == Stage::kFinish) return visitor(FinishPass{});
  if (pass.stage == Stage::kMagnitude) return visitor(MagnitudePass{});
  if (pass.stage == Stage::kTernary) return visitor(TernaryPass{});
  for_each_rule(pass.stage, [&](auto typed, std::string_view, int index) {
    if (index == pass.rule) visitor(typed);
  });
}

template <class Visitor>
void for_each_pass(Visitor visitor) {
  for (const Stage stage : {Stage::kMeasure, Stage::kFinish, Stage::kMagnitude, Stage::kTernary}) {
    visit(Pass{stage}, visitor);
  }
  for (const Stage stage : {Stage::kUpdate, Stage::kDirection}) {
    for_each_rule(stage, [&](auto typed, std::string_view, int) { visitor(typed); });
  }
}

// The small arrays of a call, in the memory of whoever runs it.
struct Operands {
  const StepScalars* steps;  // one for each row of a vmap
  const LeafScalars* scalars;
  Accumulator* accumulators;
  LeafStats* stats;

  JO_HOST_DEVICE bool begins_step() const {
    return steps[0].action == Action::kApply && scalars[0].layer == 0;
  }
};

// One call from XLA.
struct Call {
  Pass pass;
  std::vector<Leaf> leaves;  // leaf i has row i of the operands
  Operands operands;
  int step_count;
  bool counts_step;  // true for one call of each step
};

}  // namespace jo
