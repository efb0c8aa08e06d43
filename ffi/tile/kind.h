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
  kHalves,    // bfloat16 throughout, with compact moments and perhaps a remainder
  kHalfInt8,  // int8 moments, with bfloat16 weights and gradients, and perhaps such a remainder
  kSmallest,  // the same with an int8 remainder
};
inline constexpr Kind kKinds[] = {Kind::kAny,     Kind::kFloat32, Kind::kBfloat16, Kind::kInt8,
                                  Kind::kTernary, Kind::kHalves,  Kind::kHalfInt8, Kind::kSmallest};

JO_HOST_DEVICE constexpr bool has_codes(Kind kind) {
  return kind == Kind::kInt8 || kind >= Kind::kHalfInt8;
}

JO_HOST_DEVICE constexpr bool is_compact(Kind kind) {
  return kind == Kind::kInt8 || kind >= Kind::kHalves;
}

// Only half-precision weights have them.
JO_HOST_DEVICE constexpr bool has_checksums(Kind kind) {
  return kind == Kind::kAny || kind == Kind::kBfloat16 || kind >= Kind::kHalves;
}

// A sum may have either of its formats in any kind.
JO_HOST_DEVICE Format format_in(Kind kind, int role) {
  if (kind == Kind::kBfloat16) return role <= kResult ? Format::kBfloat16 : Format::kFloat32;
  if (kind == Kind::kHalves) return role < kScales ? Format::kBfloat16 : Format::kAbsent;
  if (kind >= Kind::kHalfInt8 && role <= kResult) return Format::kBfloat16;
  if (role == kRemainder) {
    if (kind == Kind::kSmallest) return Format::kInt8;
    return kind == Kind::kHalfInt8 ? Format::kBfloat16 : Format::kAbsent;
  }
  if (kind == Kind::kTernary && role != kGradient) return Format::kInt8;
  if (!has_codes(kind) || role < kMoment || role >= kScales) return Format::kFloat32;
  return role == kMoment ? Format::kSignedCodes : Format::kRootCodes;
}

inline Kind kind_of(const Leaf& leaf) {
  const bool is_half = leaf.format[kParam] == Format::kBfloat16;
  const bool is_measured_half = leaf.format[kGradient] == Format::kBfloat16 && !leaf.has(kResult);
  const Kind compact_half = leaf.has(kScales) ? Kind::kHalfInt8 : Kind::kHalves;
  const Kind kind = leaf.format[kRemainder] == Format::kInt8 ? Kind::kSmallest
                    : leaf.is(kCompact) ? (is_half ? compact_half : Kind::kInt8)
                    : leaf.has(kRemainder) || is_measured_half ? Kind::kBfloat16
                    : leaf.format[kParam] == Format::kInt8     ? Kind::kTernary
                                                               : Kind::kFloat32;
  for (int role = 0; role < kRoles; ++role) {
    const bool differs = role != kSum && leaf.format[role] != format_in(kind, role);
    if (leaf.has(role) && differs) return Kind::kAny;
  }
  return leaf.rows == 1 ? kind : Kind::kAny;
}

// The same leaf, in terms that the compiler can see through.
template <Kind K>
JO_HOST_DEVICE Leaf as_kind(Leaf leaf) {
  if constexpr (K != Kind::kAny) {
    JO_UNROLL
    for (int role = 0; role < kRoles; ++role) {
      if (role == kSum) continue;
      const bool optional =
          role == kParam ? !has_checksums(K)
                         : role == kRemainder && (K == Kind::kHalves || K == Kind::kHalfInt8);
      leaf.format[role] = optional && !leaf.has(role) ? Format::kAbsent : format_in(K, role);
    }
    leaf.flags = is_compact(K) ? leaf.flags | kCompact : leaf.flags & ~kCompact;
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
template <class P, class Visitor>
void visit(Kind kind, Visitor visitor) {
  using std::integral_constant;
  constexpr Kind kUsual = std::is_same_v<P, TernaryPass> ? Kind::kTernary : Kind::kFloat32;
  if (kind == kUsual) return visitor(integral_constant<Kind, kUsual>{});
  if constexpr (std::is_same_v<P, MeasurePass>) {
    if (kind == Kind::kBfloat16) return visitor(integral_constant<Kind, Kind::kBfloat16>{});
  }
  if constexpr (kAppliesRule<P> && !std::is_same_v<P, DirectionPass<Momentum>>) {
    if (kind == Kind::kBfloat16) return visitor(integral_constant<Kind, Kind::kBfloat16>{});
    if (kind == Kind::kInt8) return visitor(integral_constant<Kind, Kind::kInt8>{});
  }
  if constexpr (std::is_same_v<P, UpdatePass<Adam>> || std::is_same_v<P, UpdatePass<Lion>>) {
    if (kind == Kind::kHalves) return visitor(integral_constant<Kind, Kind::kHalves>{});
    if (kind == Kind::kHalfInt8) return visitor(integral_constant<Kind, Kind::kHalfInt8>{});
    if (kind == Kind::kSmallest) return visitor(integral_constant<Kind, Kind::kSmallest>{});
  }
  visitor(integral_constant<Kind, Kind::kAny>{});
}

}  // namespace jo
