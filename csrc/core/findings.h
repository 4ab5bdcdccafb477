// What a failed check learns about a tensor: a small fixed record, the same on every back end.
//
// Findings of parts merge into the findings of the whole, whatever the split and the order.
#pragma once

#include "core/predicate.h"

namespace pg {

inline constexpr int kMaxOffenders = 8;
inline constexpr int kMaxDistinct = 16;

// Elements as int64 keys that sort as their values do. Both zeros of a float are the key 0.
PG_INLINE int64_t sort_key(uint64_t bits, Format format) {
  const int64_t magnitude = bits & format.magnitude_bits();
  const bool top_bit = bits & format.sign_bit();
  if (format.is_float()) return top_bit ? -magnitude : magnitude;
  if (format.is_signed)
    return top_bit ? magnitude - int64_t(format.magnitude_bits()) - 1 : magnitude;
  return format.bytes == 8 ? bits ^ format.sign_bit() : bits;
}

PG_INLINE uint64_t bits_of_key(int64_t key, Format format) {
  if (format.is_float()) return key < 0 ? format.sign_bit() | -key : key;
  return !format.is_signed && format.bytes == 8 ? key ^ format.sign_bit() : key & format.all_bits();
}

struct Extent {
  int64_t lowest, highest;  // keys; lowest > highest while empty

  PG_INLINE void include(const Extent& other) {
    lowest = lesser(lowest, other.lowest);
    highest = greater(highest, other.highest);
  }
};

struct Offender {
  int64_t position;  // row-major
  uint64_t bits;
};

struct Findings {
  int64_t bad, ignored, nan, positive_inf, negative_inf, fractional;
  Extent values, valid_values;  // without NaN and the ignored value
  uint64_t seen[4];             // which of 0..255 occur, the ignored value aside
  int64_t last_position;
  int32_t offender_count, distinct_count;
  Offender offenders[kMaxOffenders];   // the first ones
  int64_t distinct[kMaxDistinct + 1];  // the lowest bad keys; one to spare shows that more exist

  PG_INLINE void clear() {
    *this = Findings{};
    values = valid_values = {INT64_MAX, INT64_MIN};
    last_position = -1;
  }

  // Counts `times` elements with these bits, and says whether they are bad.
  PG_INLINE bool tally(uint64_t bits, DType dtype, const Predicate& predicate, int64_t times = 1) {
    const Format format = format_of(dtype);
    if (predicate.ignores(bits)) {
      ignored += times;
      return false;
    }
    const bool rejected = predicate.rejects(bits, format);
    bad += rejected ? times : 0;
    const int64_t key = sort_key(bits, format);
    if (format.is_float()) {
      const int64_t infinity = format.infinity();
      if (key > infinity || key < -infinity) {
        nan += times;
        return rejected;
      }
      positive_inf += key == infinity ? times : 0;
      negative_inf += key == -infinity ? times : 0;
      if (is_fractional(bits, format)) {
        fractional += times;
      } else {
        see_whole_float(key, format);
      }
    } else if (key == int64_t(bits) || !format.is_signed) {
      see(bits);
    }
    values.include({key, key});
    if (rejected) {
      add_distinct(key);
    } else {
      valid_values.include({key, key});
    }
    return rejected;
  }

  PG_INLINE void locate(Offender offender) {
    last_position = greater(last_position, offender.position);
    int place = offender_count;
    if (place == kMaxOffenders && offender.position > offenders[--place].position) return;
    offender_count = place + 1;
    for (; place > 0 && offenders[place - 1].position > offender.position; --place) {
      offenders[place] = offenders[place - 1];
    }
    offenders[place] = offender;
  }

  PG_INLINE void inspect(const char* address, DType dtype, const Predicate& predicate,
                         int64_t position) {
    const uint64_t bits = load_value_bits(address, dtype);
    if (tally(bits, dtype, predicate)) locate({position, bits});
  }

  PG_INLINE void merge(const Findings& other) {
    bad += other.bad;
    ignored += other.ignored;
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    fractional += other.fractional;
    values.include(other.values);
    valid_values.include(other.valid_values);
    for (int word = 0; word < 4; ++word) seen[word] |= other.seen[word];
    last_position = greater(last_position, other.last_position);
    for (int i = 0; i < other.offender_count; ++i) locate(other.offenders[i]);
    for (int i = 0; i < other.distinct_count; ++i) add_distinct(other.distinct[i]);
  }

 private:
  PG_INLINE void see(uint64_t value) {
    if (value < 256) seen[value / 64] |= uint64_t{1} << value % 64;
  }

  PG_INLINE void see_whole_float(int64_t key, Format format) {
    if (key == 0) return see(0);
    const int64_t exponent = (key >> format.mantissa) - int64_t(format.bias());
    if (key < 0 || exponent > 7) return;
    see(((key & format.fraction_bits()) | (format.fraction_bits() + 1)) >>
        (format.mantissa - exponent));
  }

  PG_INLINE void add_distinct(int64_t key) {
    int place = distinct_count;
    while (place > 0 && distinct[place - 1] > key) --place;
    if (place > kMaxDistinct || (place > 0 && distinct[place - 1] == key)) return;
    distinct_count = lesser(distinct_count + 1, kMaxDistinct + 1);
    for (int i = distinct_count - 1; i > place; --i) distinct[i] = distinct[i - 1];
    distinct[place] = key;
  }
};

enum class Verdict : int32_t {
  kClean,
  kRejected,       // the findings say which elements
  kEmptyMean,      // a mean over nothing: a warning, with the findings of the labels
  kTotalOverflow,  // every term of a loss is finite, but their total is not
};

// The answer to one launch or one CPU call.
struct Outcome {
  Verdict verdict;
  int32_t subject;  // which of the call's tensors the findings describe
  Findings findings;
};

}  // namespace pg
