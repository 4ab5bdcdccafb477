// Both binary cross entropies: their arithmetic, and one call as both back ends receive it.
//
//   of probabilities: loss = -w * (t * max(log p, -100) + (1 - t) * max(log(1 - p), -100))
//   of logits:        loss = w * ((1 - t) * softplus(x) + pos_weight * t * softplus(-x))
#pragma once

#include "core/loss.h"

namespace pg {

// Tested on the bits, as core/predicate.h does. U is as wide as V, and unsigned.
template <class U, class Real, class V>
PG_INLINE auto is_not_probability(V value) {
  using Bits = Unsigned<sizeof(Real)>;
  const U bits = bit_cast<U>(value);
  return (bits > bit_cast<Bits>(Real{1})) & (bits != Bits{1} << (8 * sizeof(Real) - 1));
}

// With logits a target may miss [0, 1] by this much, as a resized mask does by rounding alone.
PG_INLINE float target_slack(DType dtype) {
  const Format format = format_of(dtype);
  return format.is_float() ? 4 / float(uint64_t{1} << format.mantissa) : 0;
}

// One element's operands, or a vector of them. U is as wide as V, and unsigned.
template <class Real, class Math, class V = Real, class U = Unsigned<sizeof(Real)>>
struct BinaryTerm {
  V input, target, weight, pos_weight;
  Real slack;  // of the target

  // An invalid term has a NaN loss and no gradient.
  template <bool kLogits>
  PG_INLINE V checked_loss() const {
    return is_invalid<kLogits>() ? not_a_number<V>() : loss<kLogits>();
  }

  template <bool kLogits>
  PG_INLINE V checked_gradient(V upstream) const {
    return is_invalid<kLogits>() ? V{} : upstream * gradient<kLogits>();
  }

  template <bool kLogits>
  PG_INLINE auto is_invalid() const {
    if constexpr (kLogits) {
      return ((target >= -slack) & (target <= 1 + slack)) == 0;
    } else {
      return is_not_probability<U, Real>(target) | is_not_probability<U, Real>(input);
    }
  }

  template <bool kLogits>
  PG_INLINE V loss() const {
    if constexpr (kLogits) {
      const V tail = Math::log1p(Math::exp_nonpositive(-magnitude(input)));
      const V sum = (1 - target) * (Math::at_least(V{}, input) + tail) +
                    pos_weight * target * (Math::at_least(V{}, -input) + tail);
      return input == -INFINITY ? not_a_number<V>() : weight * sum;  // as torch has it
    } else {
      // The smaller of p and 1 - p is exact, and both logarithms follow from it.
      const auto is_low = input < 0.5f;
      const V small = is_low ? input : 1 - input;
      const V of_small = Math::at_least(splat<V>(-100), Math::log_of_small(small));
      const V of_large = Math::log1p(-small);
      return weight * ((target - 1) * (is_low ? of_large : of_small) -
                       target * (is_low ? of_small : of_large));
    }
  }

  template <bool kLogits>
  PG_INLINE V gradient() const {
    if constexpr (kLogits) {
      // Both sigmoids are formed directly, since 1 - sigmoid(x) loses every digit at large x.
      const V small = Math::exp_nonpositive(-magnitude(input));
      const V one = splat<V>(1);
      const V positive = input >= 0 ? one : small, negative = input >= 0 ? small : one;
      return Math::divide(weight * ((1 - target) * positive - pos_weight * target * negative),
                          1 + small);
    } else {
      return Math::divide(weight * (input - target),
                          Math::at_least(splat<V>(1e-12f), input * (1 - input)));
    }
  }
};

// All operands are broadcast to one shape and walked in the input's memory order.
struct BinaryCrossEntropy {
  enum Tensor { kInput, kTarget, kWeight, kPosWeight, kLogits, kLoss };

  int64_t count;
  bool from_logits;
  bool in_double;
  Operand operands[4];         // by Tensor; an absent weight has null data
  Predicate probabilities[2];  // for the input's dtype and the target's
  float slack;                 // of the target
  Layout positions;            // the same walk, in row-major positions
  LossOutput loss;             // in the backward pass, the gradient of the loss

  template <class Real, class Math>
  PG_INLINE BinaryTerm<Real, Math> term_at(int64_t index) const {
    Real values[4];
    PG_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      values[i] = operands[i].data ? load_real<Real>(operands[i].at(index), operands[i].dtype) : 1;
    }
    return {values[kInput], values[kTarget], values[kWeight], values[kPosWeight], Real(slack)};
  }

  // The bits of Totals::suspects for one term whose loss came out as `value`.
  template <class Real, class Math>
  PG_INLINE uint32_t suspects_of(const BinaryTerm<Real, Math>& term, Real value) const {
    using Bits = Unsigned<sizeof(Real)>;
    if (!from_logits && is_not_probability<Bits, Real>(term.input)) return 1 << kInput;
    if (from_logits ? term.template is_invalid<true>() : term.template is_invalid<false>())
      return 1 << kTarget;
    if (magnitude(value) < loss.term_limit<Real>() || loss.allow_nonfinite) return 0;
    if (!(magnitude(term.weight) < INFINITY)) return 1 << kWeight;
    return 1 << (magnitude(term.pos_weight) < INFINITY ? kLogits : kPosWeight);
  }

  PG_INLINE double gradient_scale() const {
    return loss.reduction == Reduction::kMean ? 1.0 / count : 1.0;
  }

  PG_INLINE Conclusion conclude(const Totals& totals) const {
    if (totals.suspects) return {Verdict::kRejected, first_suspect(totals.suspects)};
    return {loss.overflows(total(totals)) ? Verdict::kTotalOverflow : Verdict::kClean, kLoss};
  }

  PG_INLINE void store(const Totals& totals) const { loss.store_total(total(totals)); }

  PG_INLINE Evidence evidence(int subject) const {
    return {count, operand_of(subject).dtype,
            subject > kTarget ? rejects_everything() : probabilities[subject]};
  }

  // Math is the forward pass's, so that a loss at the edge of overflow is judged alike.
  template <class Math>
  PG_INLINE Exhibit exhibit(int subject, int64_t index) const {
    if (subject > kTarget &&
        !(in_double ? blames<double, Math>(subject, index) : blames<float, Math>(subject, index)))
      return {};
    return {operand_of(subject).at(index), positions.offset(index)};
  }

  PG_INLINE const char* address_of(int subject, int64_t position) const {
    return operand_of(subject).at(positions.index_of(position));
  }

 private:
  PG_INLINE double total(const Totals& totals) const {
    return loss.reduction == Reduction::kMean ? totals.loss / double(count) : totals.loss;
  }

  PG_INLINE const Operand& operand_of(int subject) const {
    return operands[subject == kLogits ? kInput : subject];
  }

  template <class Real, class Math>
  PG_INLINE bool blames(int subject, int64_t index) const {
    const auto term = term_at<Real, Math>(index);
    const Real value = from_logits ? term.template loss<true>() : term.template loss<false>();
    return suspects_of(term, value) >> subject & 1;
  }
};

// Calls visit(Real{}, from_logits) with the constants that the kernels are compiled for.
template <class Visitor>
PG_HOST_INLINE auto visit_variant(const BinaryCrossEntropy& problem, Visitor&& visit) {
  const auto of = [&](auto real) {
    return problem.from_logits ? visit(real, std::true_type{}) : visit(real, std::false_type{});
  };
  return problem.in_double ? of(double{}) : of(float{});
}

}  // namespace pg
