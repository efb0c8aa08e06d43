#include "cpu/loop.h"

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "tile/kind.h"

namespace jo {
namespace {

// Out of line, so that the loop over full tiles knows their length. Few tiles come here.
template <class P>
[[gnu::noinline, gnu::flatten]] Partial<P::kSums, kGroup> one_group(const Work& work,
                                                                    int64_t position) {
  Partial<P::kSums, kGroup> partial = {};
  const Place at = work.leaf.place(position, kGroup);
  if (at.count > 0) P::tile(work, at, partial);
  return partial;
}

template <class P, int N>
[[gnu::noinline]] void ragged_tile(const Work& work, int64_t position,
                                   Partial<P::kSums, N>& partial) {
  for (int first = 0; first < N; first += kGroup) {
    const auto group = one_group<P>(work, position + first);
    for (int i = 0; i < kGroup; ++i) {
      for (int k = 0; k < P::kSums; ++k) partial.sums[k][first + i] += group.sums[k][i];
      for (int k = 0; k < kChecksums; ++k) partial.checksums[k][i] += group.checksums[k][i];
    }
  }
}

// Hardware prefetchers stop at every page, and a tile's arithmetic is too long to look past.
template <int N>
JO_HOST_DEVICE void prefetch(const Leaf& leaf, int64_t element) {
  constexpr int kAhead = 512, kLine = 64;
  JO_UNROLL
  for (int role = 0; role < kScales; ++role) {
    if (role == kResult || role == kSum || !leaf.data[role]) continue;
    const int width = bytes_of(leaf.format[role]);
    const char* const ahead = leaf.data[role] + (element + kAhead) * width;
    JO_UNROLL
    for (int byte = 0; byte < N * 4; byte += kLine) {
      if (byte < N * width) __builtin_prefetch(ahead + byte);
    }
  }
}

template <class P, Kind K>
JO_HOST_DEVICE void loop(const Work& given, Accumulator& accumulator) {
  // A tile is one long chain of dependent instructions, so a wider one keeps more of them busy. But
  // a row may end after any group.
  constexpr bool kIsPlain = K == Kind::kFloat32 || K == Kind::kBfloat16 || K == Kind::kHalves;
  constexpr int N = kGroup * (has_codes(K) ? 4 : kIsPlain ? 2 : 1);
  constexpr int kTilesPerPass = kWarpPass / N;
  // Copies that no store can alias, which lets their fields stay in registers.
  const Leaf leaf = as_kind<K>(given.leaf);
  const Work work{leaf, given.step, given.scalars};
  for (int64_t block = leaf.blocks.begin; block < leaf.blocks.end; ++block) {
    if (block == 0) accumulator.elements += leaf.rows * leaf.width;
    Partial<P::kSums, N> partials[kTilesPerPass] = {};
    for (int t = 0; t < kBlock / N; ++t) {
      const Place at = leaf.place(block * kBlock + t * N, N);
      auto& partial = partials[t % kTilesPerPass];
      if (at.count == N) {
        prefetch<N>(leaf, at.element);
        P::tile(work, Place{at.element, at.group, at.index, N}, partial);
      } else if (at.count > 0) {
        ragged_tile<P>(given, block * kBlock + t * N, partial);
      }
    }
    for (int k = 0; k < P::kSums; ++k) {
      JO_UNROLL
      for (int half = kTilesPerPass / 2; half > 0; half /= 2) {
        JO_UNROLL
        for (int t = 0; t < half; ++t) {
          JO_EACH_LANE
          for (int i = 0; i < N; ++i) partials[t].sums[k][i] += partials[t + half].sums[k][i];
        }
      }
      accumulator.sums[k].add(partials[0].fold(k));
    }
    if (!has_checksums(K)) continue;
    for (int k = 0; k < kChecksums; ++k) {
      for (const auto& partial : partials) accumulator.checksums[k] += partial.checksum(k);
    }
  }
}

enum InstructionSet { kBaseline, kAvx2, kAvx512 };
constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

template <class P, Kind K>
[[gnu::flatten]] void loop_baseline(const Work& work, Accumulator& accumulator) {
  loop<P, K>(work, accumulator);
}

#ifdef __x86_64__
template <class P, Kind K>
[[gnu::target("avx2"), gnu::flatten]] void loop_avx2(const Work& work, Accumulator& accumulator) {
  loop<P, K>(work, accumulator);
}

template <class P, Kind K>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void loop_avx512(
    const Work& work, Accumulator& accumulator) {
  loop<P, K>(work, accumulator);
}
#endif

InstructionSet best() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kBaseline;
}

std::atomic<InstructionSet> chosen = best();

// XLA's threads flush subnormals, and so do threads started from them. The device does not.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeArithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

}  // namespace

void run_blocks(Pass pass, const Work& work, Accumulator& accumulator) {
  const IeeeArithmetic ieee;
  visit(pass, [&]<class P>(P) {
    visit<P>(kind_of(work.leaf), [&](auto kind) {
#ifdef __x86_64__
      if (chosen == kAvx512) return loop_avx512<P, kind>(work, accumulator);
      if (chosen == kAvx2) return loop_avx2<P, kind>(work, accumulator);
      loop_baseline<P, Kind::kAny>(work, accumulator);  // too rare to compile for each kind
#else
      loop_baseline<P, kind>(work, accumulator);
#endif
    });
  });
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names(kNames, kNames + best() + 1);
  std::reverse(names.begin(), names.end());
  return names;
}

void use_instruction_set(const std::string& name) {
  const auto end = kNames + best() + 1, found = std::find(kNames, end, name);
  if (found == end) throw std::invalid_argument("this processor has no instruction set " + name);
  chosen = static_cast<InstructionSet>(found - kNames);
}

}  // namespace jo
