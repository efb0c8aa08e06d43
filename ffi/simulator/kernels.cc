// cuda/kernels.h on the simulator's streams, by the host's loops.
#include "cuda/kernels.h"

#include "core/faults.h"
#include "cpu/loop.h"
#include "cuda/resources.h"

namespace jo::cuda {
namespace {

std::atomic<uint32_t> progress_counters[kSimulatedDevices][kProgressCounters];
std::atomic<bool> is_loaded[kSimulatedDevices];

// A kernel is launched on the current device, which loads it if it has not yet.
void begin_launch(cudaStream_t stream) {
  check(stream && stream->device != current_device() ? cudaErrorInvalidValue : cudaSuccess,
        "launch a kernel");
  load_kernels();
}

void enqueue_kernel(cudaStream_t stream, std::function<void()> kernel) {
  begin_launch(stream);
  enqueue_work(stream, std::move(kernel));
}

}  // namespace

void* current_context() { return context; }
void make_current(void* before) { context = static_cast<char*>(before); }

void load_kernels() { allocations += !is_loaded[current_device()].exchange(true); }

void launch(Pass pass, std::span<const Leaf> leaves, const Operands& operands, cudaStream_t stream,
            int) {
  if (leaves.empty()) return;
  enqueue_kernel(stream, [=, leaves = std::vector(leaves.begin(), leaves.end())] {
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
  enqueue_kernel(stream, [=] {
    for (const Leaf& leaf : call.leaves) {
      Accumulator total = call.operands.accumulators[leaf.row];
      if (host_accumulators) total.merge(host_accumulators[leaf.row]);
      call.operands.stats[leaf.row] = call.pass.report(total);
    }
    if (call.counts_step && call.operands.begins_step()) ++counters[kSteps];
  });
}

void raise_if(const int32_t* condition, int32_t* flag, cudaStream_t stream) {
  enqueue_kernel(stream, [=] { __atomic_or_fetch(flag, *condition != 0, __ATOMIC_RELAXED); });
}

void copy_word(const int32_t* from, int32_t* to, cudaStream_t stream) {
  enqueue_kernel(stream, [=] { *to = *from; });
}

void write_progress(Progress progress, cudaStream_t stream) {
  auto* const counter = &progress_counters[current_device()][progress.counter];
  enqueue(stream, [=] { *counter = progress.count; });
}

void await_progress(Progress progress, cudaStream_t stream) {
  begin_launch(stream);
  const auto* const counter = &progress_counters[current_device()][progress.counter];
  const auto has_reached = [=] { return static_cast<int32_t>(*counter - progress.count) >= 0; };
  enqueue(stream, [=] {
    ++counters[kJoins];
    counters[kLostWaits] += !has_reached();
    while (!has_reached()) std::this_thread::sleep_for(std::chrono::microseconds(20));
  });
}

void inject_delay(cudaStream_t stream) {
  if (const int us = faults.draw_delay_us()) {
    enqueue(stream, [=] { std::this_thread::sleep_for(std::chrono::microseconds(us)); });
  }
}

}  // namespace jo::cuda
