// Runs every CUDA kernel on ragged leaves, each array in an allocation of its exact size, for
// compute-sanitizer. Run it with `make sanitize`.
#include <cstdio>

#include "core/faults.h"
#include "cuda/kernels.h"
#include "cuda/resources.h"

using namespace jo;
using cuda::check;
using enum Format;

struct Formats {
  Format weight, remainder, first_moment, later_moments, sum = kFloat32;
};
constexpr Formats kFormats[] = {{kFloat32, kAbsent, kFloat32, kFloat32},
                                {kBfloat16, kFloat32, kFloat32, kFloat32},
                                {kBfloat16, kBfloat16, kBfloat16, kBfloat16},
                                {kBfloat16, kAbsent, kBfloat16, kBfloat16},
                                {kFloat32, kAbsent, kSignedCodes, kRootCodes},
                                {kBfloat16, kBfloat16, kSignedCodes, kRootCodes},
                                {kBfloat16, kAbsent, kSignedCodes, kRootCodes},
                                {kBfloat16, kInt8, kSignedCodes, kRootCodes, kBfloat16},
                                {kFloat16, kInt8, kFloat32, kFloat32, kBfloat16},
                                {kFloat16, kBfloat16, kBfloat16, kBfloat16}};
constexpr int64_t kShapes[][2] = {{1, 3 * kBlock + kWarpPass}, {1, kBlock + 4}, {1, 3}, {37, 33}};

// Bytes of 0x3C are a small positive number in every format.
template <class T>
T* filled(int64_t count, bool on_host = false) {
  T* data;
  const int64_t bytes = count * sizeof(T);
  check(on_host ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes), "allocate");
  if (on_host) return static_cast<T*>(memset(data, 0x3C, bytes));
  check(cudaMemset(data, 0x3C, bytes), "fill");
  return data;
}

template <class T>
T* on_device(const T& value) {
  T* const copy = filled<T>(1);
  check(cudaMemcpy(copy, &value, sizeof(T), cudaMemcpyDefault), "copy");
  return copy;
}

template <template <class> class P, class Rule>
int moments_of(P<Rule>) {
  return Rule::kMoments;
}

void add_leaf(Call& call, Formats formats, int64_t rows, int64_t width, bool on_host) {
  const Stage stage = call.pass.stage;
  Leaf leaf{.rows = rows, .width = width, .row_extents = {rows, 1}, .row_strides = {width}};
  leaf.blocks = {0, ceil_div(leaf.positions(), kBlock)};
  leaf.row = call.leaves.size();
  leaf.flags = kWeightDecay;
  leaf.format[kGradient] = formats.weight;
  if (stage == Stage::kTernary) {
    leaf.format[kParam] = leaf.format[kResult] = kInt8;
  } else if (stage != Stage::kMeasure && stage != Stage::kMagnitude) {
    leaf.format[kParam] = leaf.format[kResult] = formats.weight;
    leaf.format[kRemainder] = formats.remainder;
  }
  if (stage == Stage::kMeasure || call.pass.applies_rule()) leaf.format[kSum] = formats.sum;
  if (call.pass.applies_rule()) {
    if (formats.first_moment != kFloat32) leaf.flags |= kCompact;
    int moments = 0;
    for_each_rule(stage, [&](auto typed, const char*, int index) {
      if (index == call.pass.rule) moments = moments_of(typed);
    });
    for (int k = 0; k < moments; ++k) {
      leaf.format[kMoment + k] = k == 0 ? formats.first_moment : formats.later_moments;
      if (formats.first_moment == kSignedCodes) leaf.format[kScales + k] = kFloat32;
    }
  }
  for (int role = 0; role < kRoles; ++role) {
    if (!leaf.has(role)) continue;
    leaf.on_host |= (on_host && role >= kSum) << role;
    leaf.data[role] = filled<char>(leaf.bytes(role, leaf.blocks).size(), leaf.is_on_host(role));
  }
  call.leaves.push_back(leaf);
}

// Returns the number of leaves whose elements were not each counted once.
int run(Call& call, Action action) {
  const size_t count = call.leaves.size();
  StepScalars step{action, 1, 7, 1.0f, 0.5f, 1.0f, -0.1f, 0.1f, 7.0f};
  memset(step.rule_words, 0x3C, sizeof(step.rule_words));
  call.operands = {on_device(step), filled<LeafScalars>(count), filled<Accumulator>(count),
                   filled<LeafStats>(count)};
  cuda::inject_delay(nullptr);
  cuda::clear_accumulators(call, nullptr);
  cuda::launch(call.pass, call.leaves, call.operands, nullptr);
  cuda::report(call, nullptr, nullptr);
  std::vector<Accumulator> accumulators(count);
  check(cudaMemcpy(accumulators.data(), call.operands.accumulators, count * sizeof(Accumulator),
                   cudaMemcpyDefault),
        "run the kernels");
  int wrong = 0;
  for (const Leaf& leaf : call.leaves) {
    wrong += accumulators[leaf.row].elements != Word(leaf.rows * leaf.width);
  }
  return wrong;
}

int main() {
  faults.max_delay_us = 5;
  std::vector<Pass> passes = {
      {Stage::kMeasure}, {Stage::kFinish}, {Stage::kMagnitude}, {Stage::kTernary}};
  for (const Stage stage : {Stage::kUpdate, Stage::kDirection}) {
    for_each_rule(stage, [&](auto, const char*, int index) { passes.push_back({stage, index}); });
  }
  int leaves = 0, wrong = 0;
  for (const Pass pass : passes) {
    Call call{.pass = pass, .counts_step = true};
    for (const Formats formats : kFormats) {
      for (const auto [rows, width] : kShapes) {
        for (const bool on_host : {false, true}) add_leaf(call, formats, rows, width, on_host);
      }
    }
    // Long enough for warps to take several blocks at a time.
    if (pass.stage == Stage::kMeasure) add_leaf(call, kFormats[0], 1, 70'001 * kBlock + 4, false);
    if (pass.stage == Stage::kMeasure || (pass.stage == Stage::kUpdate && pass.rule == 0)) {
      add_leaf(call, kFormats[5], 1, 52'003 * kBlock + 4, false);
    }
    // More than one launch takes.
    for (int i = 0; pass.stage == Stage::kMeasure && i < 70; ++i) {
      add_leaf(call, kFormats[0], 1, 4 + 32 * i, false);
    }
    wrong += run(call, Action::kApply);
    wrong += run(call, Action::kAccumulate);
    leaves += call.leaves.size();
  }
  cuda::copy_word(on_device(1), filled<int32_t>(1, true), nullptr);
  cuda::raise_if(on_device(1), filled<int32_t>(1, true), nullptr);
  const cuda::Stream side;
  cuda::inject_delay(side);
  cuda::write_progress({cuda::kProgressCounters - 1, 1}, side);
  cuda::await_progress({cuda::kProgressCounters - 1, 1}, nullptr);
  check(cudaDeviceSynchronize(), "run the kernels");
  std::printf("%d leaves, %d miscounted\n", leaves, wrong);
  return wrong > 0;
}
