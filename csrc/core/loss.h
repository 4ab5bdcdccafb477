// What the fused losses share: reductions, and how a forward pass ends.
//
// Each back end adds up Totals, asks the loss to conclude() and store(), and on a failure reads
// what the loss offers as evidence() against the tensor at fault.
#pragma once

#include <cmath>

#include "core/findings.h"
#include "core/layout.h"

namespace pg {

enum class Reduction : int32_t { kNone, kMean, kSum };

struct Totals {
  double loss;
  double weight;
  uint32_t suspects;     // bit i: the call's tensor i is at fault
  uint32_t fingerprint;  // of the logits: a wrapping sum, of terms that each back end chooses

  PG_INLINE Totals operator+(const Totals& other) const {
    return {loss + other.loss, weight + other.weight, suspects | other.suspects,
            fingerprint + other.fingerprint};
  }
};

// How the tensor at fault is read: `extent` indices, each of which may yield one element.
struct Evidence {
  int64_t extent;
  DType dtype;
  Predicate predicate;
};

struct Exhibit {
  const char* address;  // null where the index yields nothing
  int64_t position;     // row-major, in the tensor at fault
};

struct Conclusion {
  Verdict verdict;
  int32_t subject;

  PG_INLINE bool needs_findings() const {
    return verdict == Verdict::kRejected || verdict == Verdict::kEmptyMean;
  }
};

template <class V>
PG_INLINE V magnitude(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::fabs(value);  // free on a GPU
  } else {
    return greater(-value, value);
  }
}

// U is as wide as V, and unsigned. A NaN becomes a constant: for some cards nvcc turns the OR into
// a negation, which leaves the sign of a NaN unspecified.
template <class U, class Real, class V>
PG_INLINE V with_sign_bit(V value) {
  const U marked = bit_cast<U>(value) | bit_cast<Unsigned<sizeof(Real)>>(-Real{0});
  return value == value ? bit_cast<V>(marked) : bit_cast<V>(U(~U{}));
}

template <class V>
PG_INLINE V not_a_number() {
  return splat<V>(NAN);
}

// log(1 + y) for y in [-1/2, 1], as 2 atanh(s) with s = y / (2 + y). Writing 2 s as y - s y keeps
// the leading term exact.
template <class Real, int kTerms = sizeof(Real) == 4 ? 6 : 15, class V>
PG_INLINE V log1p_series(V y, V s) {
  const V square = s * s;
  V series = splat<V>(2.0 / (2 * kTerms + 1));
  PG_UNROLL
  for (int term = kTerms - 1; term >= 1; --term)
    series = series * square + Real(2.0 / (2 * term + 1));
  return y + s * (series * square - y);
}

// What the formulas ask of a Math, here for one value at a time from the C library.
struct ScalarMath {
  static PG_INLINE float exp_nonpositive(float x) { return ::expf(x); }
  static PG_INLINE double exp_nonpositive(double x) { return ::exp(x); }
  static PG_INLINE float log(float x) { return ::logf(x); }
  static PG_INLINE double log(double x) { return ::log(x); }
  // Of a NaN it may be anything.
  template <class Real>
  static PG_INLINE Real at_least(Real floor, Real x) {
    return std::fmax(x, floor);
  }
  // For x in [0, 1/2].
  template <class Real>
  static PG_INLINE Real log_of_small(Real x) {
    return log(x);
  }
  // For y in [-1/2, 1].
  template <class Real>
  static PG_INLINE Real log1p(Real y) {
    return log1p_series<Real>(y, y / (2 + y));
  }
  // For b in [1e-12, 4].
  template <class Real>
  static PG_INLINE Real divide(Real a, Real b) {
    return a / b;
  }
};

// The least magnitude that is stored as Inf.
PG_INLINE double overflow_limit(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return 65520.0;
    case DType::kBFloat16:
      return 0x1.ffp127;
    default:
      return INFINITY;
  }
}

struct LossOutput {
  Operand values;  // one element, or one for each term under Reduction::kNone
  Reduction reduction;
  bool allow_nonfinite;

  // A term of this magnitude or more is reported.
  template <class Real>
  PG_INLINE Real term_limit() const {
    return reduction == Reduction::kNone ? overflow_limit(values.dtype) : INFINITY;
  }

  // Whether a mean or a sum of finite terms is to be reported for not being finite when stored.
  PG_INLINE bool overflows(double total) const {
    if (reduction == Reduction::kNone || allow_nonfinite) return false;
    const double rounded = values.dtype == DType::kFloat64 ? total : float(total);
    return !(magnitude(rounded) < overflow_limit(values.dtype));
  }

  PG_INLINE void store_total(double total) const {
    if (reduction != Reduction::kNone) store_real(values.data, values.dtype, total);
  }
};

// The lowest set bit: tensors are numbered by how much they explain.
PG_INLINE int first_suspect(uint32_t suspects) {
  int subject = 0;
  while (!(suspects >> subject & 1)) ++subject;
  return subject;
}

PG_INLINE Predicate rejects_everything() { return {{{0, 0}, {0, 0}}}; }

}  // namespace pg
