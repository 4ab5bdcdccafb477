// The losses that are a sum of one term for each element. To add one, write its term here and list
// it in Terms: both back ends, the reports and the binding follow from that.
//
// A term takes a TermElement, whose V is a scalar or a vector, and gives its loss and its gradient.
#pragma once

#include <tuple>

#include "core/loss.h"

namespace pg {

template <class Real>
struct TermConstants {
  Real slack;    // by which the target may miss [0, 1]
  Real ignored;  // the target's value that is not counted, or NaN
  Real parameters[3];
};

// U is as wide as V, and unsigned.
template <class RealType, class MathType, class V = RealType, class U = Unsigned<sizeof(RealType)>>
struct TermElement {
  using Real = RealType;
  using Math = MathType;
  using Value = V;

  V input, target, weight, extra;  // the last two are 1 if absent
  TermConstants<Real> constants;

  // Tested on the bits, as core/predicate.h does.
  static PG_INLINE auto is_not_probability(V value) {
    using Bits = Unsigned<sizeof(Real)>;
    const U bits = bit_cast<U>(value);
    return (bits > bit_cast<Bits>(Real{1})) & (bits != Bits{1} << (8 * sizeof(Real) - 1));
  }
};

// With logits a target may miss [0, 1] by this much, as a resized mask does by rounding alone.
PG_INLINE float target_slack(DType dtype) {
  const Format format = format_of(dtype);
  return format.is_float() ? 4 / float(uint64_t{1} << format.mantissa) : 0;
}

// Both are formed directly, since 1 - sigmoid(x) loses every digit at large x.
template <class V>
struct Sigmoids {
  V positive, negative;

  PG_ANY_CALLER
  template <class Math>
  static PG_INLINE Sigmoids of(V x) {
    const V small = Math::exp_nonpositive(-magnitude(x));
    const V larger = Math::divide(splat<V>(1), 1 + small), smaller = small * larger;
    return {x >= 0 ? larger : smaller, x >= 0 ? smaller : larger};
  }
};

// What a term says unless it says otherwise: it takes logits, and targets in [0, 1].
struct Term {
  static constexpr bool kTakesLogits = true;  // else probabilities, which are checked
  static constexpr bool kTakesIds = false;    // see OneAgainstRest
  static constexpr bool kIgnores = false;     // whether it takes an ignore_index
  static constexpr float kUsualSecond = 0;    // if set, the CPU has loops for this second parameter

  template <class E>
  static PG_INLINE auto has_bad_target(const E& e) {
    return !((e.target >= -e.constants.slack) & (e.target <= 1 + e.constants.slack));
  }
};

// -w * (t * max(log p, -100) + (1 - t) * max(log(1 - p), -100))
struct ProbabilityTerm : Term {
  static constexpr const char* kName = "binary_cross_entropy";
  static constexpr bool kTakesLogits = false;

  template <class E>
  static PG_INLINE auto has_bad_target(const E& e) {
    return E::is_not_probability(e.target);
  }

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V loss(const E& e) {
    // The smaller of p and 1 - p is exact, and both logarithms follow from it.
    const auto is_low = e.input < 0.5f;
    const V small = is_low ? e.input : 1 - e.input;
    const V of_small = Math::at_least(splat<V>(-100), Math::log_of_small(small));
    const V of_large = Math::log1p(-small);
    return e.weight * ((e.target - 1) * (is_low ? of_large : of_small) -
                       e.target * (is_low ? of_small : of_large));
  }

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V gradient(const E& e) {
    return Math::divide(e.weight * (e.input - e.target),
                        Math::at_least(splat<V>(1e-12f), e.input * (1 - e.input)));
  }
};

// w * ((1 - t) * softplus(x) + pos_weight * t * softplus(-x)), with pos_weight as `extra`
struct LogitTerm : Term {
  static constexpr const char* kName = "binary_cross_entropy_with_logits";

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V loss(const E& e) {
    const V tail = Math::log1p(Math::exp_nonpositive(-magnitude(e.input)));
    const V sum = (1 - e.target) * (Math::at_least(V{}, e.input) + tail) +
                  e.extra * e.target * (Math::at_least(V{}, -e.input) + tail);
    return e.input == -INFINITY ? not_a_number<V>() : e.weight * sum;  // as torch has it
  }

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V gradient(const E& e) {
    const auto p = Sigmoids<V>::template of<Math>(e.input);
    return e.weight * ((1 - e.target) * p.positive - e.extra * e.target * p.negative);
  }
};

// balance * miss^gamma * LogitTerm, where `miss` is the probability given to the wrong answer. The
// parameters are alpha, which balances unless it is negative, and gamma.
struct FocalTerm : Term {
  static constexpr const char* kName = "sigmoid_focal_loss";
  static constexpr bool kIgnores = true;
  static constexpr float kUsualSecond = 2;

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V loss(const E& e) {
    return focus(e, miss(e, Sigmoids<V>::template of<Math>(e.input))) * LogitTerm::loss(e);
  }

  template <class E, class V = typename E::Value, class Math = typename E::Math>
  static PG_INLINE V gradient(const E& e) {
    const auto p = Sigmoids<V>::template of<Math>(e.input);
    const V missed = miss(e, p);
    // The derivative of log(miss).
    const V slope = (1 - 2 * e.target) *
                    Math::divide(p.positive * p.negative, Math::at_least(splat<V>(1e-37f), missed));
    const auto gamma = e.constants.parameters[1];
    return focus(e, missed) * (LogitTerm::gradient(e) + gamma * slope * LogitTerm::loss(e));
  }

 private:
  template <class E, class V>
  static PG_INLINE V miss(const E& e, Sigmoids<V> p) {
    return E::Math::at_least(V{}, p.positive * (1 - e.target) + p.negative * e.target);
  }

  template <class E, class V, class Math = typename E::Math>
  static PG_INLINE V focus(const E& e, V miss) {
    const auto alpha = e.constants.parameters[0], gamma = e.constants.parameters[1];
    const V balance =
        splat<V>(alpha) < 0 ? splat<V>(1) : alpha * e.target + (1 - alpha) * (1 - e.target);
    if (gamma == 2) return balance * (miss * miss);
    if (gamma == 0) return balance;
    return miss > 0 ? balance * Math::exp_nonpositive(gamma * Math::log(miss)) : V{};
  }
};

// The same loss for class ids: each element's target is whether its id is its class, which comes
// as `extra`. The last parameter is the number of classes.
template <class Inner>
struct OneAgainstRest : Inner {
  static constexpr bool kTakesIds = true;

  template <class E>
  static PG_INLINE auto has_bad_target(const E& e) {
    constexpr typename E::Real kRounder = sizeof(typename E::Real) == 4 ? 0x1p23 : 0x1p52;
    return !((e.target >= 0) & (e.target < e.constants.parameters[2]) &
             ((e.target + kRounder) - kRounder == e.target));
  }

  template <class E>
  static PG_INLINE auto loss(const E& e) {
    return Inner::loss(binary(e));
  }

  template <class E>
  static PG_INLINE auto gradient(const E& e) {
    return Inner::gradient(binary(e));
  }

 private:
  template <class E, class V = typename E::Value>
  static PG_INLINE E binary(const E& e) {
    return {e.input, e.target == e.extra ? splat<V>(1) : V{}, e.weight, splat<V>(1), e.constants};
  }
};

using Terms = std::tuple<ProbabilityTerm, LogitTerm, FocalTerm, OneAgainstRest<FocalTerm>>;

}  // namespace pg
