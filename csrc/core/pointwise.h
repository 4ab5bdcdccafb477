// One call of a loss from core/terms.h, as both back ends receive it.
#pragma once

#include "core/terms.h"

namespace pg {

// Calls visit(Term{}) for the term at this place in Terms.
PG_ANY_CALLER
template <size_t kPlace = 0, class Visitor>
PG_INLINE auto visit_term(int place, Visitor&& visit) {
  if constexpr (kPlace + 1 < std::tuple_size_v<Terms>) {
    if (place != kPlace) return visit_term<kPlace + 1>(place, visit);
  }
  return visit(std::tuple_element_t<kPlace, Terms>{});
}

// A term with its checks. An invalid element has a NaN loss and no gradient; an ignored one has
// neither.
template <class Term>
struct Checked {
  template <class E>
  static PG_INLINE auto is_ignored(const E& e) {
    return e.target == (Term::kIgnores ? e.constants.ignored : typename E::Real(NAN));
  }

  template <class E>
  static PG_INLINE auto is_invalid(const E& e) {
    if constexpr (!Term::kTakesLogits) {
      const auto is_bad_input = E::is_not_probability(e.input);
      return Term::has_bad_target(e) | is_bad_input;
    } else if constexpr (Term::kIgnores) {
      const auto is_counted = !is_ignored(e);
      return Term::has_bad_target(e) & is_counted;
    } else {
      return Term::has_bad_target(e);
    }
  }

  // Of any value if the element is invalid.
  template <class E, class V = typename E::Value>
  static PG_INLINE V valid_loss(const E& e) {
    return unless_ignored(e, Term::loss(e));
  }

  template <class E, class V = typename E::Value>
  static PG_INLINE V loss(const E& e) {
    return is_invalid(e) ? not_a_number<V>() : valid_loss(e);
  }

  template <class E, class V>
  static PG_INLINE V gradient(const E& e, V upstream) {
    return is_invalid(e) ? V{} : unless_ignored(e, upstream * Term::gradient(e));
  }

  // Towards a mean's denominator, which only a term that ignores has to count.
  template <class E, class V = typename E::Value>
  static PG_INLINE V weight(const E& e) {
    return Term::kIgnores ? unless_ignored(e, splat<V>(1)) : V{};
  }

 private:
  template <class E, class V>
  static PG_INLINE V unless_ignored(const E& e, V value) {
    if constexpr (Term::kIgnores) value = is_ignored(e) ? V{} : value;
    return value;
  }
};

// All operands are broadcast to one shape and walked in one order, as a rule the input's memory
// order.
struct Pointwise {
  enum Tensor { kInput, kTarget, kWeight, kExtra, kLogits, kLoss };

  int64_t count;
  int term;  // its place in Terms
  bool in_double, takes_ids;
  Operand operands[4];  // by Tensor; an absent one has null data
  Predicate valid[2];   // for the input's dtype and the target's
  // Both, so that a kernel reads its own without converting.
  TermConstants<float> float_constants;
  TermConstants<double> double_constants;
  Layout positions[2];  // the same walk, in row-major positions of the input and of the target
  double* counted;      // the elements that are not ignored, for a term that ignores; else null
  LossOutput loss;      // in the backward pass, the gradient of the loss

  template <class Real>
  PG_INLINE const TermConstants<Real>& constants() const {
    if constexpr (std::is_same_v<Real, float>) {
      return float_constants;
    } else {
      return double_constants;
    }
  }

  template <class Real, class Math>
  PG_INLINE TermElement<Real, Math> element_at(int64_t index) const {
    Real values[4];
    PG_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      values[i] = operands[i].data ? load_real<Real>(operands[i].at(index), operands[i].dtype) : 1;
    }
    return {values[kInput], values[kTarget], values[kWeight], values[kExtra], constants<Real>()};
  }

  // The bits of Totals::suspects for one element whose loss came out as `value`.
  template <class Term, class Real, class Math>
  PG_INLINE uint32_t suspects_of(const TermElement<Real, Math>& element, Real value) const {
    if (!Term::kTakesLogits && element.is_not_probability(element.input)) return 1 << kInput;
    if (Checked<Term>::is_invalid(element)) return 1 << kTarget;
    if (magnitude(value) < loss.term_limit<Real>() || loss.allow_nonfinite) return 0;
    if (!(magnitude(element.weight) < INFINITY)) return 1 << kWeight;
    return 1 << (magnitude(element.extra) < INFINITY ? kLogits : kExtra);
  }

  // Read where the kernel runs, since `counted` is in its memory.
  template <class Real>
  PG_INLINE Real gradient_scale() const {
    if (loss.reduction != Reduction::kMean) return 1;
    const Real terms = counted ? Real(*counted) : Real(count);
    return terms == 0 ? 0 : 1 / terms;
  }

  PG_INLINE bool may_be_empty() const { return counted; }

  PG_INLINE Conclusion conclude(const Totals& totals) const {
    if (totals.suspects) return {Verdict::kRejected, first_suspect(totals.suspects)};
    if (denominator(totals) == 0) return {Verdict::kEmptyMean, kTarget};
    const bool overflows = loss.overflows(totals.loss / denominator(totals));
    return {overflows ? Verdict::kTotalOverflow : Verdict::kClean, kLoss};
  }

  PG_INLINE void store(const Totals& totals) const {
    if (counted) *counted = totals.weight;
    loss.store_total(denominator(totals) == 0 ? NAN : totals.loss / denominator(totals));
  }

  PG_INLINE Evidence evidence(int subject) const {
    return {count, operand_of(subject).dtype,
            subject > kTarget ? rejects_everything() : valid[subject]};
  }

  // Math is the forward pass's, so that a loss at the edge of overflow is judged alike.
  template <class Math>
  PG_INLINE Exhibit exhibit(int subject, int64_t index) const {
    if (subject > kTarget &&
        !(in_double ? blames<double, Math>(subject, index) : blames<float, Math>(subject, index)))
      return {};
    const Operand& classes = operands[kExtra];  // an id comes once for each
    if (subject == kTarget && takes_ids && load_real<float>(classes.at(index), classes.dtype) != 0)
      return {};
    return {operand_of(subject).at(index), positions[subject == kTarget].offset(index)};
  }

  PG_INLINE const char* address_of(int subject, int64_t position) const {
    return operand_of(subject).at(positions[subject == kTarget].index_of(position));
  }

 private:
  PG_INLINE double denominator(const Totals& totals) const {
    return loss.reduction != Reduction::kMean ? 1 : counted ? totals.weight : double(count);
  }

  PG_INLINE const Operand& operand_of(int subject) const {
    return operands[subject == kLogits ? kInput : subject];
  }

  template <class Real, class Math>
  PG_INLINE bool blames(int subject, int64_t index) const {
    const auto element = element_at<Real, Math>(index);
    return visit_term(term, [&](auto kind) PG_LAMBDA {
      using Term = decltype(kind);
      return suspects_of<Term>(element, Checked<Term>::valid_loss(element)) >> subject & 1;
    });
  }
};

// Calls visit(Real{}, Term{}) with the constants that the kernels are compiled for.
template <class Visitor>
PG_HOST_INLINE auto visit_variant(const Pointwise& problem, Visitor&& visit) {
  return visit_term(problem.term, [&](auto term) {
    return problem.in_double ? visit(double{}, term) : visit(float{}, term);
  });
}

}  // namespace pg
