// One cross-entropy call, as both back ends receive it.
//
// A position is one element of the target, numbered in row-major order whatever the strides.
#pragma once

#include "core/softmax.h"

namespace pg {

// Logits, or their gradient.
struct ClassScores {
  Operand rows;  // where each position's class 0 is
  int64_t class_stride;

  PG_INLINE bool has_adjacent_classes() const {
    return class_stride == format_of(rows.dtype).bytes;
  }
  PG_INLINE bool has_adjacent_positions() const {
    return rows.layout.stride[0] == format_of(rows.dtype).bytes;
  }
  // One flat run of whole rows.
  PG_INLINE bool is_row_major(int classes) const {
    return has_adjacent_classes() &&
           (rows.layout.is_flat(classes * class_stride) || rows.layout.size[0] == 1);
  }
};

// Labels that are not classes.
inline constexpr int kIgnoredLabel = -1;
inline constexpr int kBadLabel = -2;

struct CrossEntropy {
  enum Tensor { kTarget, kWeight, kLogits, kLoss };

  int64_t positions;
  int64_t positions_per_item;  // of the batch
  int classes;
  ClassScores logits;
  Operand target;
  Predicate valid_labels;
  const void* weight;  // `classes` Reals, or null
  double label_smoothing;
  // Reals for the backward pass: the mean's denominator, the sum of the class weights, each
  // position's max, then each position's log-sum. A log-sum is never negative, so its sign bit
  // marks the positions whose loss is not finite.
  void* saved;
  LossOutput loss;  // in the backward pass, the gradient of the loss

  template <class Real>
  PG_INLINE Real* maxima() const {
    return static_cast<Real*>(saved) + 2;
  }
  template <class Real>
  PG_INLINE Real* log_sums() const {
    return maxima<Real>() + positions;
  }
  template <class Real>
  PG_INLINE Real total_weight() const {
    return static_cast<const Real*>(saved)[1];
  }
  template <class Real>
  PG_INLINE Real denominator() const {
    return static_cast<const Real*>(saved)[0];
  }

  template <class Real>
  PG_INLINE Real weight_of(int label) const {
    return weight ? static_cast<const Real*>(weight)[label] : 1;
  }

  PG_INLINE bool smooths() const { return label_smoothing > 0; }
  template <class Real>
  PG_INLINE Smoothing<Real> smoothing() const {
    return {Real(1 - label_smoothing), Real(label_smoothing / classes)};
  }

  // A stored label as a class, kIgnoredLabel or kBadLabel. Only a class is ever used as an address.
  template <class T>
  static PG_INLINE int classify(T stored, int classes, uint64_t ignore_mask, uint64_t ignore_bits) {
    const uint64_t value = static_cast<int64_t>(stored);
    return (value & ignore_mask) == ignore_bits ? kIgnoredLabel
           : value < uint64_t(classes)          ? int(value)
                                                : kBadLabel;
  }

  PG_INLINE int label_at(int64_t position) const {
    const char* const address = target.at(position);
    return visit_integer(target.dtype, [&](auto element) PG_LAMBDA {
      return classify(load<typename decltype(element)::Type>(address), classes,
                      valid_labels.ignore_mask, valid_labels.ignore_bits);
    });
  }

  PG_INLINE DType real_dtype() const {
    return logits.rows.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  }
  PG_INLINE const char* weight_address(int64_t label) const {
    return static_cast<const char*>(weight) + label * format_of(real_dtype()).bytes;
  }

  // The class weights are summed only for those who need it.
  PG_INLINE bool needs_weight_sum(const Totals& totals) const {
    return weight && (smooths() || totals.suspects);
  }

  PG_INLINE double sum_weights(int first, int step) const {
    double sum = 0;
    for (int64_t c = first; c < classes; c += step)
      sum += load_real<double>(weight_address(c), real_dtype());
    return sum;
  }

  PG_INLINE Conclusion conclude(const Totals& totals, double weight_sum) const {
    const double denominator = loss.reduction == Reduction::kMean ? totals.weight : 1;
    char* const header = static_cast<char*>(saved);
    store_real(header, real_dtype(), denominator);
    store_real(header + format_of(real_dtype()).bytes, real_dtype(), weight ? weight_sum : classes);
    const bool bad_label = totals.suspects >> kTarget & 1;
    const bool overflows = loss.store_overflows(bad_label ? NAN : totals.loss, denominator);
    if (bad_label) return {Verdict::kRejected, kTarget};
    if (totals.suspects && !loss.allow_nonfinite) {
      return {Verdict::kRejected, magnitude(weight_sum) < INFINITY ? kLogits : kWeight};
    }
    if (denominator == 0) return {Verdict::kEmptyMean, kTarget};
    return {overflows ? Verdict::kTotalOverflow : Verdict::kClean, kLoss};
  }

  PG_INLINE int64_t extent(int subject) const { return subject == kWeight ? classes : positions; }

  PG_INLINE void inspect(int subject, int64_t index, Findings& findings) const {
    const char* address = nullptr;
    DType dtype = target.dtype;
    Predicate predicate = valid_labels;
    if (subject == kTarget) {
      address = target.at(index);
    } else if (subject == kWeight) {
      address = weight_address(index);
      dtype = real_dtype();
      predicate = finite_floats(format_of(dtype));
    } else {
      const Format real = format_of(real_dtype());
      const char* const log_sum =
          static_cast<const char*>(saved) + (2 + positions + index) * real.bytes;
      const int label = label_at(index);
      if (label < 0 || !(load_bits(log_sum, real.bytes) & real.sign_bit())) return;
      const char* const row = logits.rows.at(index);
      const int64_t culprit = class_to_blame(row, label);
      address = row + culprit * logits.class_stride;
      dtype = logits.rows.dtype;
      predicate = rejects_everything();
      index = (index / positions_per_item * classes + culprit) * positions_per_item +
              index % positions_per_item;
    }
    findings.inspect(address, dtype, predicate, index);
  }

 private:
  // The first NaN or +inf; else a -inf that the loss depends on; else the label's own logit.
  PG_INLINE int class_to_blame(const char* row, int label) const {
    int blamed = label;
    bool found_minus_inf = false;
    for (int c = 0; c < classes; ++c) {
      const double logit = load_real<double>(row + c * logits.class_stride, logits.rows.dtype);
      if (!(logit < INFINITY)) return c;
      if (logit == -INFINITY && (c == label || (smooths() && !found_minus_inf))) {
        blamed = c;
        found_minus_inf = true;
      }
    }
    return blamed;
  }
};

// Calls visit(element, smooths) with the constants that the kernels are compiled for.
template <class Visitor>
PG_HOST_INLINE auto visit_variant(const CrossEntropy& problem, Visitor&& visit) {
  const auto with_smoothing = [&](auto element) {
    return problem.smooths() ? visit(element, std::true_type{}) : visit(element, std::false_type{});
  };
  return visit_float(problem.logits.rows.dtype, with_smoothing);
}

}  // namespace pg
