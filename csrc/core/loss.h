// What the fused losses share: reductions, and how a forward pass ends.
//
// A loss is a struct with conclude(), extent() and inspect(). Each back end adds up Totals, calls
// conclude(), and on a failure calls inspect() for every index below extent().
#pragma once

#include <cmath>

#include "core/findings.h"
#include "core/layout.h"

namespace pg {

enum class Reduction : int32_t { kNone, kMean, kSum };

struct Totals {
  double loss;
  double weight;
  uint64_t suspects;  // bit i: the call's tensor i is at fault

  PG_INLINE Totals operator+(const Totals& other) const {
    return {loss + other.loss, weight + other.weight, suspects | other.suspects};
  }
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
  return greater(-value, value);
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

// The functions that the formulas need, for one value at a time.
struct ScalarMath {
#ifdef __CUDA_ARCH__
  // One multiply and one hardware exp2. Its error grows with |x|, as does the rounding of x itself.
  static PG_INLINE float exp_nonpositive(float x) { return __expf(x); }
#else
  static PG_INLINE float exp_nonpositive(float x) { return ::expf(x); }
#endif
  static PG_INLINE double exp_nonpositive(double x) { return ::exp(x); }
  static PG_INLINE float log(float x) { return ::logf(x); }
  static PG_INLINE double log(double x) { return ::log(x); }
  static PG_INLINE float log1p(float x) { return ::log1pf(x); }
  static PG_INLINE double log1p(double x) { return ::log1p(x); }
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

  // Stores the mean or the sum, and says whether it overflowed on the way.
  PG_INLINE bool store_overflows(double loss, double denominator) const {
    if (reduction == Reduction::kNone) return false;
    store_real(values.data, values.dtype,
               reduction == Reduction::kMean ? loss / denominator : loss);
    return !allow_nonfinite &&
           !(magnitude(load_real<double>(values.data, values.dtype)) < INFINITY);
  }
};

// The lowest set bit: tensors are numbered by how much they explain.
PG_INLINE int first_suspect(uint64_t suspects) {
  int subject = 0;
  while (!(suspects >> subject & 1)) ++subject;
  return subject;
}

PG_INLINE Predicate rejects_everything() { return {{{0, 0}, {0, 0}}}; }

}  // namespace pg
