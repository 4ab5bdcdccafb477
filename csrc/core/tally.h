// Counts and extremes of the elements of a tensor that failed its check.
#pragma once

#include "core/predicate.h"

namespace pg {

// Elements as signed keys that sort as their values do. Both zeros of a float are the key 0.
template <class Key = int64_t>
PG_INLINE Key sort_key(std::make_unsigned_t<Key> bits, Format format) {
  const Key magnitude = bits & format.magnitude_bits();
  const bool top_bit = bits & format.sign_bit();
  if (format.is_float()) return top_bit ? -magnitude : magnitude;
  if (format.is_signed) return top_bit ? magnitude - Key(format.magnitude_bits()) - 1 : magnitude;
  return format.bytes == sizeof(Key) ? bits ^ format.sign_bit() : bits;
}

template <class Key>
PG_INLINE uint64_t bits_of_key(Key key, Format format) {
  if (format.is_float()) return key < 0 ? format.sign_bit() | -key : key;
  const bool is_biased = !format.is_signed && format.bytes == sizeof(Key);
  return (is_biased ? key ^ format.sign_bit() : key) & format.all_bits();
}

template <class Key>
PG_INLINE int64_t widened_key(Key key, Format format) {
  const bool is_biased = !format.is_signed && format.bytes == sizeof(Key) && sizeof(Key) < 8;
  return is_biased ? bits_of_key(key, format) : key;
}

template <class Key>
struct Extent {
  Key lowest, highest;

  static PG_INLINE Extent empty() {
    constexpr Key kHighest = std::make_unsigned_t<Key>(-1) >> 1;
    return {kHighest, -kHighest - 1};
  }
  PG_INLINE bool is_empty() const { return lowest > highest; }

  PG_INLINE void include(const Extent& other) {
    lowest = lesser(lowest, other.lowest);
    highest = greater(highest, other.highest);
  }
};

// Key is int64_t, or int32_t for a GPU thread's share of elements that are no wider.
template <class Key>
struct Tally {
  using Bits = std::make_unsigned_t<Key>;

  Key bad, ignored, nan, positive_inf, negative_inf, fractional;
  Extent<Key> values, valid_values;  // without NaN and the ignored value

  static PG_INLINE Tally empty() {
    return {0, 0, 0, 0, 0, 0, Extent<Key>::empty(), Extent<Key>::empty()};
  }

  // Counts `times` elements with these bits, and says whether they are bad. `lists` is told of a
  // whole number in 0..255 by see(value), and of a bad number by add_distinct(key).
  PG_ANY_CALLER
  template <class Lists>
  PG_INLINE bool add(Bits bits, Format format, const Predicate& predicate, Lists& lists,
                     Key times = 1) {
    if (predicate.ignores(bits)) {
      ignored += times;
      return false;
    }
    const bool rejected = predicate.rejects(bits, format);
    bad += rejected ? times : 0;
    const Key key = sort_key<Key>(bits, format);
    if (format.is_float()) {
      const Key infinity = format.infinity();
      if (key > infinity || key < -infinity) {
        nan += times;
        return rejected;
      }
      positive_inf += key == infinity ? times : 0;
      negative_inf += key == -infinity ? times : 0;
      if (is_fractional(bits, format)) {
        fractional += times;
      } else if (key >= 0 && key < Key((format.bias() + 8) << format.mantissa)) {
        const int exponent = int(key >> format.mantissa) - int(format.bias());
        const Bits significand = (key & format.fraction_bits()) | (format.fraction_bits() + 1);
        lists.see(key ? significand >> (format.mantissa - exponent) : 0);
      }
    } else if (bits < 256 && (key >= 0 || !format.is_signed)) {
      lists.see(bits);
    }
    values.include({key, key});
    if (rejected) {
      lists.add_distinct(key);
    } else {
      valid_values.include({key, key});
    }
    return rejected;
  }

  PG_INLINE void include(const Tally& other) {
    bad += other.bad;
    ignored += other.ignored;
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    fractional += other.fractional;
    values.include(other.values);
    valid_values.include(other.valid_values);
  }

  PG_INLINE Tally<int64_t> widened(Format format) const {
    const auto wide = [&](const Extent<Key>& extent) -> Extent<int64_t> {
      if (extent.is_empty()) return Extent<int64_t>::empty();
      return {widened_key(extent.lowest, format), widened_key(extent.highest, format)};
    };
    return {bad,          ignored,    nan,          positive_inf,
            negative_inf, fractional, wide(values), wide(valid_values)};
  }
};

}  // namespace pg
