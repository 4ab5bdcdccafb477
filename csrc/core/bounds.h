// Bounds as numbers -> a Predicate on one dtype's bits. Every comparison is by exact value.
#pragma once

#include <cmath>
#include <optional>

#include "core/predicate.h"

namespace pg {

using Integer = __int128;  // holds every int64 and every uint64

namespace detail {

struct Truncated {
  int64_t bits;
  bool exact;
};

// The largest magnitude of `format` that does not exceed |value|.
inline Truncated truncate(double value, Format format) {
  constexpr Format kDouble = format_of(DType::kFloat64);
  const int64_t bits = bit_cast<uint64_t>(value) & kDouble.magnitude_bits();
  const int64_t infinity = format.infinity();
  if (format.bytes == 8 || bits == 0) return {bits, true};
  if (std::isinf(value)) return {infinity, true};
  const int64_t exponent = (bits >> 52) - int64_t(kDouble.bias()) + int64_t(format.bias());
  if (exponent >= infinity >> format.mantissa) return {infinity - 1, false};
  const int64_t significand = (bits & kDouble.fraction_bits()) | int64_t{1} << 52;
  const int64_t shift =
      lesser<int64_t>(52 - format.mantissa + greater<int64_t>(1 - exponent, 0), 63);
  const int64_t kept = significand >> shift;
  return {(greater<int64_t>(exponent - 1, 0) << format.mantissa) + kept,
          kept << shift == significand};
}

// The largest value of `format` that is <= `bound`, as a signed magnitude.
inline int64_t at_most(double bound, Format format) {
  const Truncated magnitude = truncate(bound, format);
  return std::signbit(bound) ? -(magnitude.bits + !magnitude.exact) : magnitude.bits;
}

inline Interval between(Integer first, Integer last, Format format, uint64_t sign = 0) {
  if (first > last) return {0, 0};
  return {(uint64_t(first) | sign) & format.all_bits(), uint64_t(last - first + 1)};
}

}  // namespace detail

inline Predicate integers_in(DType dtype, Integer low, Integer high,
                             std::optional<Integer> ignore) {
  const Format format = format_of(dtype);
  const Integer lowest = format.is_signed ? -Integer(format.sign_bit()) : 0;
  const Integer highest = dtype == DType::kBool ? 1 : lowest + format.all_bits();
  // A true bool is any byte from 1 to 255.
  const auto interval = [&](Integer first, Integer last) {
    const bool has_true = dtype == DType::kBool && first <= 1 && last >= 1;
    return detail::between(greater(first, lowest), has_true ? 255 : lesser(last, highest), format);
  };
  Predicate predicate{{interval(low, high), {0, 0}}};
  if (low <= lowest && high >= highest) {
    predicate.accepts_all = true;
    predicate.valid[0] = {0, format.sign_bit()};
    predicate.valid[1] = {format.sign_bit(), format.sign_bit()};
  }
  if (ignore && *ignore >= lowest && *ignore <= highest) {
    if (!predicate.accepts_all) predicate.valid[1] = interval(*ignore, *ignore);
    predicate.ignore_mask = format.all_bits();
    predicate.ignore_bits = uint64_t(*ignore) & format.all_bits();
  }
  return predicate;
}

inline Predicate floats_in(Format format, double low, double high) {
  const int64_t first = -detail::at_most(-low, format);
  const int64_t last = detail::at_most(high, format);
  return {{detail::between(greater<int64_t>(first, 0), last, format),
           detail::between(greater<int64_t>(-last, 0), -first, format, format.sign_bit())}};
}

inline Predicate whole_floats_in(Format format, double low, double high,
                                 std::optional<double> ignore) {
  Predicate predicate = floats_in(format, low, high);
  predicate.whole_floats = true;
  if (const auto magnitude = detail::truncate(ignore.value_or(0), format);
      ignore && magnitude.exact) {
    predicate.ignore_mask = magnitude.bits == 0 ? format.magnitude_bits() : format.all_bits();
    predicate.ignore_bits = magnitude.bits | (*ignore < 0 ? format.sign_bit() : 0);
  }
  return predicate;
}

inline Predicate class_ids(DType dtype, int64_t classes, std::optional<int64_t> ignore) {
  const Format format = format_of(dtype);
  if (!format.is_float()) return integers_in(dtype, 0, classes - 1, ignore);
  return whole_floats_in(format, 0, classes - 1, ignore);
}

// Values in [0, 1], give or take `slack`. Only a Tally heeds the ignored value of floats.
inline Predicate soft_targets(DType dtype, double slack, std::optional<int64_t> ignore) {
  const Format format = format_of(dtype);
  if (!format.is_float()) return integers_in(dtype, 0, 1, ignore);
  Predicate predicate = whole_floats_in(format, -slack, 1 + slack, ignore);
  predicate.whole_floats = false;
  return predicate;
}

// Rejects finite values beyond +-limit. Each interval starts at an infinity and runs through the
// NaNs into the small values of the other sign.
inline Predicate floats_not_overflowing(Format format, double limit) {
  const uint64_t kept = detail::at_most(limit, format) + 1;
  const uint64_t count = format.sign_bit() - format.infinity() + kept;
  Predicate predicate{{{format.infinity(), count}, {format.sign_bit() | format.infinity(), count}}};
  predicate.accepts_all = kept >= format.infinity();
  return predicate;
}

}  // namespace pg
