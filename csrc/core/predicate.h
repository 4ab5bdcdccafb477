// The one test behind every check: an element's raw bits lie in one of two intervals.
//
// The intervals wrap around at the element's width. For integers they are the valid range and the
// ignored value; for floats, the valid positive and the valid negative values, since floats of one
// sign are ordered as their bits are. So nothing is converted, a NaN fails by lying outside, and
// flush-to-zero modes cannot hide a denormal. core/bounds.h builds the intervals.
#pragma once

#include "core/dtype.h"

namespace pg {

struct Interval {
  uint64_t first;
  uint64_t count;
};

struct Predicate {
  Interval valid[2];
  // An element is the ignored value when (bits & ignore_mask) == ignore_bits.
  uint64_t ignore_mask = 0;
  uint64_t ignore_bits = 1;
  bool whole_floats = false;  // floats that must also be whole numbers
  bool accepts_all = false;   // the dtype cannot hold a bad value

  // Bits is uint64_t, or uint32_t for an element that is no wider.
  template <class Bits>
  PG_INLINE bool rejects(Bits bits, Format format) const;
  template <class Bits>
  PG_INLINE bool ignores(Bits bits) const {
    return (bits & Bits(ignore_mask)) == Bits(ignore_bits);
  }
};

PG_INLINE Predicate finite_floats(Format format) {
  return {{{0, format.infinity()}, {format.sign_bit(), format.infinity()}}};
}

// V holds raw bits: a uint32_t or uint64_t, or a vector of unsigned lanes of the element's width.
template <class V>
PG_INLINE V truncated_magnitude(V magnitude, Format format) {
  // Below 1 the difference wraps around, and the result is set apart.
  const V whole_bits = lesser<V>((magnitude >> format.mantissa) - splat<V>(format.bias()),
                                 splat<V>(format.mantissa));
  const V truncated = magnitude & ~(splat<V>(format.fraction_bits()) >> whole_bits);
  return magnitude < splat<V>(format.bias() << format.mantissa) ? splat<V>(0) : truncated;
}

template <class V>
PG_INLINE auto is_fractional(V bits, Format format) {
  const V magnitude = bits & splat<V>(format.magnitude_bits());
  return truncated_magnitude(magnitude, format) != magnitude;
}

// A Predicate with its constants spread over the lanes of V.
template <class V>
struct LaneTest {
  V first[2], count[2], ignore_mask, ignore_bits;

  PG_INLINE explicit LaneTest(const Predicate& predicate)
      : first{splat<V>(predicate.valid[0].first), splat<V>(predicate.valid[1].first)},
        count{splat<V>(predicate.valid[0].count), splat<V>(predicate.valid[1].count)},
        ignore_mask(splat<V>(predicate.ignore_mask)),
        ignore_bits(splat<V>(predicate.ignore_bits)) {}

  template <bool kWholeFloats>
  PG_INLINE auto rejects(V bits, Format format) const {
    const V width = splat<V>(format.all_bits());
    const auto outside =
        (((bits - first[0]) & width) >= count[0]) & (((bits - first[1]) & width) >= count[1]);
    if constexpr (kWholeFloats) {
      return (outside | is_fractional(bits, format)) & ((bits & ignore_mask) != ignore_bits);
    } else {
      return outside;
    }
  }
};

template <class Bits>
PG_INLINE bool Predicate::rejects(Bits bits, Format format) const {
  const LaneTest<Bits> test(*this);
  return format.is_float() && whole_floats ? test.template rejects<true>(bits, format)
                                           : test.template rejects<false>(bits, format);
}

// Calls visit(element, whole_floats) with the constants that a scan loop is compiled for: four
// widths, in which the dtype no longer matters, and four float types that must be whole.
template <class Visitor>
PG_HOST_INLINE auto visit_test(DType dtype, bool whole_floats, Visitor&& visit) {
  if (whole_floats) {
    return visit_float(dtype,
                       [&](auto element) PG_LAMBDA { return visit(element, std::true_type{}); });
  }
  switch (format_of(dtype).bytes) {
    case 1:
      return visit(Element<uint8_t, DType::kUInt8>{}, std::false_type{});
    case 2:
      return visit(Element<uint16_t, DType::kUInt16>{}, std::false_type{});
    case 4:
      return visit(Element<uint32_t, DType::kUInt32>{}, std::false_type{});
    default:
      return visit(Element<uint64_t, DType::kUInt64>{}, std::false_type{});
  }
}

}  // namespace pg
