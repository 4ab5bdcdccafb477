// The arithmetic of cross entropy. V is a scalar or a vector of float or double, and Math supplies
// exp and log for it.
//
//   loss       = keep * w[t] * (max - x[t] + log_sum) + share * sum_c w[c] * (max - x[c] + log_sum)
//   d loss/d x = keep * w[t] * (p - [c = t]) + share * (p * sum_c w[c] - w[c])
//
// where p = exp(x - max - log_sum), keep = 1 - smoothing and share = smoothing / classes. The max
// and log_sum are never added together: at a logit offset of 1e4 that alone would cost four digits.
#pragma once

#include <cfloat>

#include "core/loss.h"

namespace pg {

template <class Real>
struct Smoothing {
  Real keep, share;
};

// A softmax over the logits seen so far.
template <class V, class Math, bool kSmooth>
struct RunningSoftmax {
  V max;
  V sum;     // of exp(x - max)
  V spread;  // of w * (max - x), with smoothing
  V weight;  // of w, with smoothing

  // The max starts finite, so that a leading run of -inf gives exp(-inf), not exp(NaN).
  template <class Real>
  static PG_INLINE RunningSoftmax empty() {
    return {splat<V>(sizeof(Real) == 4 ? -double{FLT_MAX} : -DBL_MAX), V{}, V{}, V{}};
  }

  // Call before adding any logit above the present max. It returns what the sum was scaled by.
  PG_INLINE V raise(V candidate) {
    const V raised = greater(candidate, max);
    const V scale = Math::exp_nonpositive(max - raised);
    sum *= scale;
    if constexpr (kSmooth) spread += weight != 0 ? weight * (raised - max) : V{};
    max = raised;
    return scale;
  }

  PG_INLINE void add(V logit) { sum += Math::exp_nonpositive(logit - max); }

  // It leaves each exp(logit - max) in `terms`.
  template <int kCount>
  PG_INLINE void add_all(const V (&logits)[kCount], V (&terms)[kCount]) {
    sum += sum_of_exponentials<kCount>(logits, terms);
  }

  template <int kCount>
  PG_INLINE void add_all(const V (&logits)[kCount]) {
    V terms[kCount];
    add_all(logits, terms);
  }

  // Summed in pairs first, so that small terms are not rounded away one by one.
  template <int kCount>
  PG_INLINE V sum_of_exponentials(const V* logits, V* terms) const {
    if constexpr (kCount == 1) {
      return *terms = Math::exp_nonpositive(*logits - max);
    } else {
      constexpr int kHalf = kCount / 2;
      return sum_of_exponentials<kHalf>(logits, terms) +
             sum_of_exponentials<kCount - kHalf>(logits + kHalf, terms + kHalf);
    }
  }

  PG_INLINE void add_to_spread(V logit, V class_weight) {
    if constexpr (kSmooth) {
      spread += class_weight * (max - logit);
      weight += class_weight;
    }
  }

  PG_INLINE void merge(RunningSoftmax other) {
    raise(other.max);
    other.raise(max);
    sum += other.sum;
    spread += other.spread;
    weight += other.weight;
  }

  // The sum is at least 1, unless the row is all -inf or holds a NaN or +inf.
  PG_INLINE V log_sum() const { return sum >= 0.5f ? Math::log(sum) : not_a_number<V>(); }
  PG_INLINE V inverse_sum() const { return sum >= 0.5f ? 1 / sum : not_a_number<V>(); }

  PG_INLINE V plain_loss(V log_sum, V label_logit, V label_weight) const {
    return label_weight * ((max - label_logit) + log_sum);
  }

  template <class Real>
  PG_INLINE V loss(V log_sum, V label_logit, V label_weight, Smoothing<Real> smoothing) const {
    const V plain = plain_loss(log_sum, label_logit, label_weight);
    if constexpr (kSmooth)
      return smoothing.keep * plain + smoothing.share * (spread + weight * log_sum);
    return plain;
  }
};

// The gradient of one position's loss, as a function of each of its logits.
template <class V, class Math>
struct SoftmaxGradient {
  V max, log_sum;
  V of_label, of_class_weight, total_weight;

  template <class Real>
  static PG_INLINE SoftmaxGradient of(V max, V log_sum, V upstream, V label_weight,
                                      Real total_weight, Smoothing<Real> smoothing) {
    return {max, log_sum, upstream * (smoothing.keep * label_weight), upstream * smoothing.share,
            splat<V>(total_weight)};
  }

  static PG_INLINE V probability_of(V logit, V max, V log_sum) {
    return Math::exp_nonpositive((logit - max) - log_sum);
  }

  template <bool kSmooth, class Mask>
  PG_INLINE V at(V logit, Mask is_label, V class_weight) const {
    return from<kSmooth>(probability_of(logit, max, log_sum), is_label, class_weight);
  }

  // The 1 is subtracted here, in full precision: p = 0.999 would round to 1 in bfloat16.
  template <bool kSmooth, class Mask>
  PG_INLINE V from(V probability, Mask is_label, V class_weight) const {
    const V gradient = of_label * (is_label ? probability - 1 : probability);
    if constexpr (kSmooth)
      return gradient + of_class_weight * (total_weight * probability - class_weight);
    return gradient;
  }
};

// Calls visit(first, size) over [0, count) with compile-time sizes: kSize while it fits, then
// halves.
PG_ANY_CALLER
template <int kSize, class Visitor>
PG_INLINE void for_each_group(int first, int count, Visitor&& visit) {
  PG_NO_UNROLL
  for (; count - first >= kSize; first += kSize) visit(first, std::integral_constant<int, kSize>{});
  if constexpr (kSize > 1) for_each_group<kSize / 2>(first, count, visit);
}

}  // namespace pg
