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
  PG_INLINE Operand plane(int c) const {
    return {rows.data + c * class_stride, rows.dtype, rows.layout};
  }
  // By its row-major position in the whole tensor.
  static PG_INLINE const char* element(const Operand& rows, int64_t class_stride, int64_t position,
                                       int classes, int64_t per_item) {
    const int64_t plane = divide_nonnegative(position, per_item);
    const int64_t item = divide_nonnegative(plane, classes);
    return rows.at(item * per_item + (position - plane * per_item)) +
           (plane - item * classes) * class_stride;
  }
  PG_INLINE const char* element(int64_t position, int classes, int64_t per_item) const {
    return element(rows, class_stride, position, classes, per_item);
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
  // Reals for the backward pass: a header, each position's max, then each position's log-sum. A
  // log-sum is never negative, so its sign bit marks the positions whose loss is not finite. With
  // two classes, the CPU fills only the header.
  void* saved;
  LossOutput loss;  // in the backward pass, the gradient of the loss

  // Its size keeps what follows aligned to 16 bytes. kTurn is 0 if positions were walked row-major.
  enum Header { kDenominator, kTotalWeight, kFingerprint, kTurn, kHeaderSize };

  PG_INLINE char* saved_at(int64_t place) const {
    return static_cast<char*>(saved) + place * format_of(real_dtype()).bytes;
  }

  template <class Real>
  PG_INLINE Real* maxima() const {
    return static_cast<Real*>(saved) + kHeaderSize;
  }
  template <class Real>
  PG_INLINE Real* log_sums() const {
    return maxima<Real>() + positions;
  }
  template <class Real>
  PG_INLINE Real total_weight() const {
    return static_cast<const Real*>(saved)[kTotalWeight];
  }

  // The gradient of a position's loss. A mean over no weight is NaN, and teaches nothing.
  template <class Real>
  PG_INLINE Real upstream_at(int64_t position) const {
    const Real denominator = static_cast<const Real*>(saved)[kDenominator];
    const Real upstream = load_float<Real>(loss.values.at(position), loss.values.dtype);
    return denominator == 0 ? 0 : upstream / denominator;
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
    using Bits = Unsigned<sizeof(T) == 8 ? 8 : 4>;
    const Bits value = static_cast<std::make_signed_t<Bits>>(stored);
    const int label = value < Bits(classes) ? int(value) : kBadLabel;
    return (value & Bits(ignore_mask)) == Bits(ignore_bits) ? kIgnoredLabel : label;
  }

  template <class T>
  PG_INLINE int classify(T stored) const {
    return classify(stored, classes, valid_labels.ignore_mask, valid_labels.ignore_bits);
  }

  PG_INLINE int label_at(int64_t position) const {
    const char* const address = target.at(position);
    return visit_integer(target.dtype, [&](auto element) PG_LAMBDA {
      return classify(load<typename decltype(element)::Type>(address));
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

  static PG_INLINE uint32_t suspects(bool has_bad_label, bool has_bad_loss) {
    return uint32_t{has_bad_label} << kTarget | uint32_t{has_bad_loss} << kLogits;
  }

  PG_INLINE bool may_be_empty() const { return true; }

  PG_INLINE Conclusion conclude(const Totals& totals, double weight_sum) const {
    if (totals.suspects >> kTarget & 1) return {Verdict::kRejected, kTarget};
    if (totals.suspects && !loss.allow_nonfinite) {
      return {Verdict::kRejected, magnitude(weight_sum) < INFINITY ? kLogits : kWeight};
    }
    if (denominator(totals) == 0) return {Verdict::kEmptyMean, kTarget};
    return {loss.overflows(total(totals)) ? Verdict::kTotalOverflow : Verdict::kClean, kLoss};
  }

  PG_INLINE void store(const Totals& totals, double weight_sum) const {
    store_real(saved_at(kDenominator), real_dtype(), denominator(totals));
    store_real(saved_at(kTotalWeight), real_dtype(), weight ? weight_sum : classes);
    PG_NO_UNROLL
    for (int place = kFingerprint; place < kHeaderSize; ++place)
      store_real(saved_at(place), real_dtype(), 0.0);
    memcpy(saved_at(kFingerprint), &totals.fingerprint, sizeof(totals.fingerprint));
    loss.store_total(total(totals));
  }

  // The gradient is that of the logits as they are now, which must be as they were.
  PG_INLINE Conclusion conclude_backward(uint32_t fingerprint) const {
    const bool is_same = fingerprint == load<uint32_t>(saved_at(kFingerprint));
    return {is_same ? Verdict::kClean : Verdict::kLogitsEdited, kLogits};
  }

  PG_INLINE Evidence evidence(int subject) const {
    if (subject == kTarget) return {positions, target.dtype, valid_labels};
    if (subject == kWeight) return {classes, real_dtype(), finite_floats(format_of(real_dtype()))};
    return {positions, logits.rows.dtype, rejects_everything()};
  }

  template <class Math>
  PG_INLINE Exhibit exhibit(int subject, int64_t index) const {
    if (subject != kLogits) return {address_of(subject, index), index};
    return has_bad_loss(index) ? blamed_logit(index, least_blame(index, 0, 1)) : Exhibit{};
  }

  PG_INLINE const char* address_of(int subject, int64_t position) const {
    if (subject != kLogits)
      return subject == kTarget ? target.at(position) : weight_address(position);
    return logits.element(position, classes, positions_per_item);
  }

  PG_INLINE bool has_bad_loss(int64_t position) const {
    const Format real = format_of(real_dtype());
    return load_bits(saved_at(kHeaderSize + positions + position), real.bytes) & real.sign_bit();
  }

  // The logit to blame for a bad loss is the one with the least of these: the first NaN or +inf;
  // else the label's if it is -inf; else the first -inf that smoothing counts; else the label's.
  using Blame = uint64_t;  // the place in that list, then the class
  static constexpr Blame kNoBlame = ~Blame{0};

  // Over the classes first, first + step, ..., so that several threads can share a row.
  PG_INLINE Blame least_blame(int64_t position, int first, int step) const {
    constexpr int kTogether = 8;  // loads in flight
    const auto blame = [](Blame place, int c) { return place << 32 | c; };
    const int label = label_at(position);
    const char* const row = logits.rows.at(position);
    return visit_float(logits.rows.dtype, [&](auto element) PG_LAMBDA {
      using T = typename decltype(element)::Type;
      Blame least = blame(3, label);
      PG_NO_UNROLL
      for (int group = first; group < classes && least >= blame(1, 0); group += kTogether * step) {
        T values[kTogether];
        PG_UNROLL
        for (int i = 0; i < kTogether; ++i)
          values[i] = load<T>(row + lesser(group + i * step, classes - 1) * logits.class_stride);
        PG_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          const int c = lesser(group + i * step, classes - 1);
          const RealOf<T> logit = values[i];
          if (!(logit < INFINITY)) least = lesser(least, blame(0, c));
          if (logit == -INFINITY && (c == label || smooths()))
            least = lesser(least, blame(c == label ? 1 : 2, c));
        }
      }
      return least;
    });
  }

  PG_INLINE Exhibit blamed_logit(int64_t position, Blame blame) const {
    const int64_t c = uint32_t(blame);
    return {logits.rows.at(position) + c * logits.class_stride,
            (position / positions_per_item * classes + c) * positions_per_item +
                position % positions_per_item};
  }

 private:
  PG_INLINE double denominator(const Totals& totals) const {
    return loss.reduction == Reduction::kMean ? totals.weight : 1;
  }

  PG_INLINE double total(const Totals& totals) const {
    const bool is_undefined = (totals.suspects >> kTarget & 1) || denominator(totals) == 0;
    return is_undefined ? NAN : totals.loss / denominator(totals);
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
