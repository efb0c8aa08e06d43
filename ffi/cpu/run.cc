#include "cpu/run.h"

#include <sys/mman.h>

#include "cpu/chunk.h"
#include "cpu/pool.h"

namespace jo {
namespace {

// Long enough for the prefetchers, and to be worth waking a thread for.
constexpr int64_t kChunkBlocks = 128;

// XLA maps a step's temporaries anew on every call. Faulting an update's buffer in by small pages
// takes longer than computing it.
void prefer_huge_pages(const Leaf& leaf) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20, kPage = 4096;
  const int64_t bytes = leaf.bytes(kResult, leaf.blocks).size();
  if (bytes < kHugePage || leaf.data[kResult] == leaf.data[kParam] ||
      leaf.data[kResult] == leaf.data[kGradient]) {
    return;
  }
  const int64_t head = reinterpret_cast<uintptr_t>(leaf.data[kResult]) % kPage;
  madvise(leaf.data[kResult] - head, bytes + head, MADV_HUGEPAGE);
#endif
}

}  // namespace

void run_on_host(const Call& call, int threads) {
  const Operands& operands = call.operands;
  const std::vector<Worker*> workers = Pool::shared().workers(threads);
  std::vector<std::vector<Leaf>> shares(workers.size());
  int64_t blocks = 0;
  for (const Leaf& leaf : call.leaves) {
    operands.accumulators[leaf.row] = {};
    prefer_huge_pages(leaf);
    blocks += leaf.blocks.size();
    for_each_chunk(leaf, kChunkBlocks, workers.size(),
                   [&](const Leaf& chunk, int worker) { shares[worker].push_back(chunk); });
  }

  std::mutex mutex;
  const auto run_share = [&](size_t worker) {
    for (const Leaf& chunk : shares[worker]) {
      const Work work{chunk, operands.steps[chunk.step], operands.scalars[chunk.row]};
      run_chunk(call.pass, work, operands.accumulators[chunk.row], mutex);
    }
  };
  TaskGroup group;
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    if (blocks <= kChunkBlocks) {
      run_share(worker);
    } else if (!shares[worker].empty()) {
      group.submit(*workers[worker], [&, worker] { run_share(worker); });
    }
  }
  group.wait();

  for (const Leaf& leaf : call.leaves) {
    operands.stats[leaf.row] = call.pass.report(operands.accumulators[leaf.row]);
  }
  if (call.counts_step && operands.begins_step()) ++counters[kSteps];
}

}  // namespace jo
