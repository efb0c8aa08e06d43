// The commonest kinds of leaf get loops and kernels of their own: the same source, with the formats
// folded in. Without branches on them, a tile stays in registers and its loads fly together.
#pragma once

#include <type_traits>

#include "tile/pass.h"

namespace jo {

// All but kAny are one row.
enum class Kind {
  kAny,
  kFloat32,   // throughout
  kBfloat16,  // weights and gradients, with float32 state
  kInt8,      // moments, with float32 weights and gradients
  kTernary,   // accumulators, with float32 gradients
  kSmallest,  // int8 moments, with bfloat16 weights and gradients, and perhaps such a remainder
};
inline constexpr Kind kKinds[] = {Kind::kAny,  Kind::kFloat32, Kind::kBfloat16,
                                  Kind::kInt8, Kind::kTernary, Kind::kSmallest};

JO_HOST_DEVICE constexpr bool has_codes(Kind kind) {
  return kind == Kind::kInt8 || kind == Kind::kSmallest;
}

// Only half-precision weights have them.
JO_HOST_DEVICE constexpr bool has_checksums(Kind kind) {
  return kind == Kind::kAny || kind == Kind::kBfloat16 || kind == Kind::kSmallest;
}

JO_HOST_DEVICE Format format_in(Kind kind, int role) {
  if (kind == Kind::kBfloat16) return role <= kResult ? Format::kBfloat16 : Format::kFloat32;
  if (kind == Kind::kSmallest && (role <= kResult || role == kRemainder)) return Format::kBfloat16;
  if (role == kRemainder) return Format::kAbsent;
  if (kind == Kind::kTernary && role != kGradient) return Format::kInt8;
  if (!has_codes(kind) || role < kMoment || role >= kScales) return Format::kFloat32;
  return role == kMoment ? Format::kSignedCodes : Format::kRootCodes;
}

inline Kind kind_of(const Leaf& leaf) {
  const bool is_half = leaf.format[kParam] == Format::kBfloat16;
  const Kind kind = leaf.is(kCompact)      ? (is_half ? Kind::kSmallest : Kind::kInt8)
                    : leaf.has(kRemainder) ? Kind::kBfloat16
                    : leaf.format[kParam] == Format::kInt8 ? Kind::kTernary
                                                           : Kind::kFloat32;
  for (int role = 0; role < kRoles; ++role) {
    if (leaf.has(role) && leaf.format[role] != format_in(kind, role)) return Kind::kAny;
  }
  return leaf.rows == 1 ? kind : Kind::kAny;
}

// The same leaf, in terms that the compiler can see through.
template <Kind K>
JO_HOST_DEVICE Leaf as_kind(Leaf leaf) {
  if constexpr (K != Kind::kAny) {
    JO_UNROLL
    for (int role = 0; role < kRoles; ++role) {
      const bool optional = role == kSum || (role == kParam && !has_checksums(K)) ||
                            (role == kRemainder && K == Kind::kSmallest);
      leaf.format[role] = optional && !leaf.has(role) ? Format::kAbsent : format_in(K, role);
    }
    leaf.flags = has_codes(K) ? leaf.flags | kCompact : leaf.flags & ~kCompact;
    leaf.rows = 1;
  }
  return leaf;
}

template <class P>
inline constexpr bool kAppliesRule = false;
template <template <class> class P, class Rule>
inline constexpr bool kAppliesRule<P<Rule>> = true;

// Calls `visitor` with the kind as a constant, or with kAny where a copy of the pass would not
// repay its time to compile.
template <class P, bool kOnGpu, class Visitor>
void visit(Kind kind, Visitor visitor) {
  using std::integral_constant;
  constexpr Kind kUsual = std::is_same_v<P, TernaryPass> ? Kind::kTernary : Kind::kFloat32;
  if (kind == kUsual) return visitor(integral_constant<Kind, kUsual>{});
  if constexpr (kAppliesRule<P>) {
    if (kind == Kind::kBfloat16) return visitor(integral_constant<Kind, Kind::kBfloat16>{});
    if (kind == Kind::kInt8) return visitor(integral_constant<Kind, Kind::kInt8>{});
  }
  if constexpr (kOnGpu && kAppliesRule<P> && P::kSums == 1) {
    if (kind == Kind::kSmallest) return visitor(integral_constant<Kind, Kind::kSmallest>{});
  }
  visitor(integral_constant<Kind, Kind::kAny>{});
}

}  // namespace jo
