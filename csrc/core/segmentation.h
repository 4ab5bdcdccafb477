// One call that consumes a mask: where its logits come from, which head scores them, and what is
// accumulated. core/heads.h has the arithmetic.
//
// It is a cross entropy that saves nothing for each position, and whose `logits` may have other
// sizes than its target. Those are taken as (depth, height, width), with ones for what is absent.
#pragma once

#include "core/cross_entropy.h"
#include "core/resize.h"

namespace pg {

enum class Head : int32_t {
  kSoftmax,
  kSigmoid,  // of each class against the rest
  kArgmax,   // fills `counts`
  kIds,      // the same, where the one plane of `logits` holds predicted ids
};

// For each item and class: of p y, of p, of p squared, and of y.
enum Sum { kIntersection, kPredicted, kPredictedSquared, kTargeted, kSums };

struct Segmentation : CrossEntropy {
  static constexpr int kMostClasses = 1 << 23;  // so that a float holds any label

  Head head;
  int items;
  int64_t points_per_item;  // of the logits
  bool resizes;
  Axis depth, height, width;
  int64_t point_stride[4];  // of the logits, by item and along each axis

  bool is_dense;                // the target has a value in [0, 1] for each class
  int64_t target_class_stride;  // if so
  float slack;                  // and may miss it by this much
  double ignored_value;         // NaN if the target's dtype cannot hold it
  Predicate valid_inputs;

  bool wants_loss;      // without it, the loss is 0 unless something is wrong
  bool squares_target;  // in kTargeted
  void* sums;           // Reals (kSums, items, classes), or null; in backward, their gradient
  int64_t* counts;      // (classes, classes), zeroed by the caller

  // With a resize, a reduced cross entropy's forward pass may also leave the gradient of the sum
  // of its terms here, as contiguous Reals. That is small, and spares backward all its work.
  void* early_gradient;

  PG_INLINE int planes() const { return head == Head::kIds ? 1 : classes; }

  template <class Real>
  PG_INLINE Real& sum(int which, int item, int c) const {
    return static_cast<Real*>(sums)[(int64_t{which} * items + item) * classes + c];
  }

  PG_INLINE void store_sum(int which, int item, int c, double value) const {
    if (real_dtype() == DType::kFloat64) {
      sum<double>(which, item, c) = value;
    } else {
      sum<float>(which, item, c) = value;
    }
  }

  // The outermost that is resized from more than one point.
  const Axis& band_axis() const { return depth.points > 1 ? depth : height; }

  // As CrossEntropy's, but a whole float is a label too.
  template <class T>
  static PG_INLINE int classify(T stored, int classes, const Predicate& valid, double ignored) {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, Bool>) {
      return CrossEntropy::classify(stored, classes, valid.ignore_mask, valid.ignore_bits);
    } else {
      const RealOf<T> value = stored;
      const int whole = ((value >= 0) & (value < classes)) ? value : 0;
      return value == RealOf<T>(ignored) ? kIgnoredLabel : whole == value ? whole : kBadLabel;
    }
  }

  PG_INLINE int label_from(const char* address) const {
    return visit_dtype(target.dtype, [&](auto element) PG_LAMBDA {
      return classify(load<typename decltype(element)::Type>(address), classes, valid_labels,
                      ignored_value);
    });
  }

  PG_INLINE Evidence evidence(int subject) const {
    if (subject == kLogits)
      return {items * points_per_item * planes(), logits.rows.dtype, valid_inputs};
    if (subject == kTarget && is_dense) return {positions * classes, target.dtype, valid_labels};
    return CrossEntropy::evidence(subject);
  }

  template <class Math>
  PG_INLINE Exhibit exhibit(int subject, int64_t index) const {
    const char* const address = address_of(subject, index);
    return subject != kLogits || is_evidence(address, index) ? Exhibit{address, index} : Exhibit{};
  }

  PG_INLINE const char* address_of(int subject, int64_t position) const {
    if (subject == kLogits) return logits.element(position, planes(), points_per_item);
    if (subject == kWeight) return weight_address(position);
    if (!is_dense) return target.at(position);
    return ClassScores::element(target, target_class_stride, position, classes, positions_per_item);
  }

 private:
  // All inputs are, but the bad ones that reach no position where that matters.
  PG_INLINE bool is_evidence(const char* address, int64_t index) const {
    const DType dtype = logits.rows.dtype;
    if (!valid_inputs.rejects(load_value_bits(address, dtype), format_of(dtype))) return true;
    const bool is_mask = head == Head::kSoftmax && !resizes && !smooths() &&
                         load_real<double>(address, dtype) == -INFINITY;
    const int64_t plane = index / points_per_item, point = index % points_per_item;
    const int c = plane % planes();
    const int64_t first = plane / planes() * positions_per_item;
    const auto matters_at = [&](int64_t position) PG_LAMBDA {
      const char* const stored = target.at(position);
      if (is_dense)
        return load_real<double>(stored + c * target_class_stride, target.dtype) != ignored_value;
      const int label = label_from(stored);
      return is_mask ? label == c : label >= 0;
    };
    if (!resizes) return matters_at(first + point);
    struct Reach {
      int first, end;
    };
    const auto reach = [](const Axis& axis, int64_t point) PG_LAMBDA {
      return Reach{axis.first_output(point), axis.first_output(point + 2)};
    };
    const Reach xs = reach(width, point % width.points),
                ys = reach(height, point / width.points % height.points),
                zs = reach(depth, point / width.points / height.points);
    for (int64_t z = zs.first; z < zs.end; ++z) {
      for (int y = ys.first; y < ys.end; ++y) {
        PG_NO_UNROLL
        for (int x = xs.first; x < xs.end; ++x) {
          if (matters_at(first + (z * height.outputs + y) * width.outputs + x)) return true;
        }
      }
    }
    return false;
  }
};

}  // namespace pg
