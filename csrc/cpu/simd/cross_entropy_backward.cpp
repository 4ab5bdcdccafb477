// Reads each logit once more, and writes its gradient. A position that is not counted gets zeros.
#include "cpu/simd/fingerprint.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/stage.h"

namespace pg::cpu::PG_ISA {
namespace {

template <class T, bool kSmooth>
class BackwardPass {
  using Real = RealOf<T>;
  using V = Vector<Real>;
  using Index = IndexOf<Real>;
  using Gradient = SoftmaxGradient<V, MathFor<T>>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  BackwardPass(const CrossEntropy& problem, const ClassScores& gradient)
      : problem_(problem),
        gradient_(gradient),
        smoothing_(problem.smoothing<Real>()),
        total_weight_(problem.total_weight<Real>()) {}

  uint32_t run(int64_t begin, int64_t end) {
    while (begin < end) {
      const TilePlan plan =
          plan_tile<Real>(problem_.logits, gradient_, problem_.classes, begin, end - begin);
      read_positions(begin, plan.count);
      if (plan.walk == Walk::kRows) {
        walk_rows(begin, plan.count);
      } else {
        walk_planes(begin, plan);
      }
      begin += plan.count;
    }
    return fingerprint_.value();
  }

 private:
  void read_positions(int64_t begin, int count) {
    labels_.read(problem_, begin, count);
    read_upstream(problem_, begin, count, upstream_);
    const Real* const maxima = problem_.maxima<Real>() + begin;
    const Real* const log_sums = problem_.log_sums<Real>() + begin;
    for (int i = 0; i < count; i += kWidth) {
      store(max_ + i, load_lanes(maxima + i, count - i));
      store(log_sum_ + i, magnitude(load_lanes(log_sums + i, count - i)));
    }
  }

  // `read` takes one of the tile's arrays to a vector.
  template <class Read>
  PG_INLINE Gradient gradient_of(Read&& read) const {
    return Gradient::of(read(max_), read(log_sum_), read(upstream_),
                        labels_.is_weighted ? read(labels_.weight) : splat<V>(1), total_weight_,
                        smoothing_);
  }

  void walk_planes(int64_t begin, TilePlan plan) {
    const int classes = problem_.classes;
    const Lookahead<Real> lookahead(problem_, begin + plan.count);
    for_each_group<kPlanes>(0, classes, [&](int first, auto size) {
      const bool is_staged = plan.walk == Walk::kStagedPlanes;
      const Planes logits = stage_.planes_for(plan, problem_.logits, first, size, begin);
      write_planes<size>(logits, is_staged ? logits : planes_of(gradient_, first, begin), first,
                         begin, plan.count,
                         upcoming<T>(problem_.logits, plan, begin, first, size, classes),
                         upcoming<T>(gradient_, plan, begin, first, size, classes), lookahead);
      if (is_staged) stage_.drain(gradient_, first, size, begin, plan.count);
    });
  }

  template <int kSize>
  void write_planes(Planes logits, Planes result, int first_class, int64_t begin, int count,
                    Planes next_logits, Planes next_result, Lookahead<Real> lookahead) {
    const ClassGroup<Real, kSize> group(problem_, first_class);
    PlanesPrint<Real, kSize> print(begin, first_class);
    for (int i = 0; i < count; i += kWidth) {
      next_logits.fetch<T>(kSize, i);
      next_result.fetch<T>(kSize, i);
      if (first_class == 0) lookahead.fetch(i);
      const Gradient gradient =
          gradient_of([&](const Real* values) PG_LAMBDA { return load<V>(values + i); });
      const auto counted = labels_.at(i) >= 0;
      const auto label = labels_.at(i);
      V values[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        values[plane] = load_vector<T>(logits.at<T>(plane, i));
      print.add_next(values, counted);
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) {
        values[plane] =
            counted ? gradient.template at<kSmooth>(values[plane], label == group.numbers[plane],
                                                    group.weights[plane])
                    : V{};
      }
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        store_inexact<T>(result.at<T>(plane, i), values[plane]);
    }
    fingerprint_.add(print);
  }

  void walk_rows(int64_t begin, int count) {
    const int classes = problem_.classes;
    char* results[kTile];
    for_each_row(gradient_, begin, count, [&](int i, char* row) PG_LAMBDA { results[i] = row; });
    for_each_row(problem_.logits, begin, count, [&](int i, const char* row) PG_LAMBDA {
      char* const result = results[i];
      if (labels_.label[i] < 0) return void(memset(result, 0, classes * sizeof(T)));
      const Gradient gradient =
          gradient_of([&](const Real* values) PG_LAMBDA { return splat<V>(values[i]); });
      const auto label = Index{labels_.label[i]} - lane_numbers<Index>();
      // Stores come last, or the compiler could not interleave the vectors' long chains.
      const auto write = [&](int c, auto size, auto&& note) PG_LAMBDA {
        constexpr int kSize = decltype(size)::value;
        V values[kSize];
        PG_UNROLL
        for (int k = 0; k < kSize; ++k) {
          const int first = c + k * kWidth;
          if (k * kWidth * sizeof(T) % 64 == 0) prefetch(row + first * sizeof(T), 4096);
          const V logits = load_vector<T>(row + first * sizeof(T));
          note(logits, first);
          values[k] = gradient.template at<kSmooth>(
              logits, label == first, kSmooth ? class_weights<Real>(problem_, first) : V{});
        }
        PG_UNROLL
        for (int k = 0; k < kSize; ++k)
          store_inexact<T>(result + (c + k * kWidth) * sizeof(T), values[k]);
      };
      for (int first = 0; first < classes; first += kPrintClasses) {
        const int count = lesser(classes - first, kPrintClasses), spare = count % kWidth;
        RowPrint<Real> print(begin + i, first);
        for_each_group<4>(0, count / kWidth, [&](int vector, auto size) PG_LAMBDA {
          write(first + vector * kWidth, size,
                [&](V logits, int c) PG_LAMBDA { print.add(logits, c); });
        });
        if (spare) {  // a last vector overlaps the one before
          const auto fresh = lane_numbers<Index>() >= kWidth - spare;
          write(classes - kWidth, std::integral_constant<int, 1>{},
                [&](V logits, int c) PG_LAMBDA { print.add(fresh ? logits : V{}, c); });
        }
        fingerprint_.add(print);
      }
    });
  }

  const CrossEntropy& problem_;
  const ClassScores& gradient_;
  const Smoothing<Real> smoothing_;
  const Real total_weight_;
  Labels<Real> labels_;
  alignas(64) Real max_[kTile], log_sum_[kTile], upstream_[kTile];
  Fingerprint fingerprint_;
  Stage<sizeof(T)> stage_;
};

}  // namespace

uint32_t cross_entropy_backward(const CrossEntropy& problem, const ClassScores& gradient,
                                int64_t begin, int64_t count) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return BackwardPass<typename decltype(element)::Type, smooths>(problem, gradient)
        .run(begin, begin + count);
  });
}

}  // namespace pg::cpu::PG_ISA
