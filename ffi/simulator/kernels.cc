// cuda/kernels.h on the simulator's streams, by the host's loops.
#include "cuda/kernels.h"

#include "core/faults.h"
#include "cpu/loop.h"

namespace jo::cuda {
namespace {

std::atomic<uint32_t> progress_counters[kProgressCounters];

bool has_reached(Progress progress) {
  return static_cast<int32_t>(progress_counters[progress.counter] - progress.count) >= 0;
}

}  // namespace

void launch(Pass pass, std::span<const Leaf> leaves, const Operands& operands, cudaStream_t stream,
            int) {
  if (leaves.empty()) return;
  enqueue_work(stream, [=, leaves = std::vector(leaves.begin(), leaves.end())] {
    for (const Leaf& leaf : leaves) {
      const Work work{leaf, operands.steps[leaf.step], operands.scalars[leaf.row]};
      run_blocks(pass, work, operands.accumulators[leaf.row]);
    }
  });
}

void clear_accumulators(const Call& call, cudaStream_t stream) {
  cudaMemsetAsync(call.operands.accumulators, 0, call.leaves.size() * sizeof(Accumulator), stream);
}

void report(const Call& call, const Accumulator* host_accumulators, cudaStream_t stream) {
  enqueue_work(stream, [=] {
    for (const Leaf& leaf : call.leaves) {
      Accumulator total = call.operands.accumulators[leaf.row];
      if (host_accumulators) total.merge(host_accumulators[leaf.row]);
      call.operands.stats[leaf.row] = call.pass.report(total);
    }
    if (call.counts_step && call.operands.begins_step()) ++counters[kSteps];
  });
}

void raise_if(const int32_t* condition, int32_t* flag, cudaStream_t stream) {
  enqueue_work(stream, [=] { __atomic_or_fetch(flag, *condition != 0, __ATOMIC_RELAXED); });
}

void copy_word(const int32_t* from, int32_t* to, cudaStream_t stream) {
  enqueue_work(stream, [=] { *to = *from; });
}

void write_progress(Progress progress, cudaStream_t stream) {
  enqueue(stream, [=] { progress_counters[progress.counter] = progress.count; });
}

void await_progress(Progress progress, cudaStream_t stream) {
  enqueue(stream, [=] {
    ++counters[kJoins];
    counters[kLostWaits] += !has_reached(progress);
    while (!has_reached(progress)) std::this_thread::sleep_for(std::chrono::microseconds(20));
  });
}

void inject_delay(cudaStream_t stream) {
  if (const int us = faults.draw_delay_us()) {
    enqueue(stream, [=] { std::this_thread::sleep_for(std::chrono::microseconds(us)); });
  }
}

}  // namespace jo::cuda
