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
    const Operand& upstream = problem_.loss.values;
    const bool is_reduced = problem_.loss.reduction != Reduction::kNone;
    if (!is_reduced) {
      store(upstream_ + (count - 1) / kWidth * kWidth, V{});
      read_tile(upstream, begin, count, upstream_);
    }
    const V shared = splat<V>(problem_.upstream_at<Real>(0));
    const Real *const maxima = problem_.maxima<Real>() + begin, *const log_sums =
                                                                    problem_.log_sums<Real>() +
                                                                    begin;
    for (int i = 0; i < count; i += kWidth) {
      store(max_ + i, load_lanes(maxima + i, count - i));
      store(log_sum_ + i, magnitude(load_lanes(log_sums + i, count - i)));
      if (is_reduced) store(upstream_ + i, shared);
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
      const Planes logits =
          is_staged ? stage_.template fill<size>(problem_.logits, first, begin, plan.count)
                    : planes_of(problem_.logits, first, begin);
      write_planes<size>(logits, is_staged ? logits : planes_of(gradient_, first, begin), first,
                         begin, plan.count,
                         upcoming<T>(problem_.logits, plan, begin, first, size, classes),
                         upcoming<T>(gradient_, plan, begin, first, size, classes), lookahead);
      if (is_staged) stage_.template drain<size>(gradient_, first, begin, plan.count);
    });
  }

  template <int kSize>
  void write_planes(Planes logits, Planes result, int first_class, int64_t begin, int count,
                    Planes next_logits, Planes next_result, Lookahead<Real> lookahead) {
    Real weights[kSize];
    for (int plane = 0; plane < kSize; ++plane)
      weights[plane] = problem_.weight_of<Real>(first_class + plane);
    PlanesPrint<Real, kSize> print(begin, first_class);
    for (int i = 0; i < count; i += kWidth) {
      const Gradient gradient =
          gradient_of([&](const Real* values) PG_LAMBDA { return load<V>(values + i); });
      if (first_class == 0) lookahead.fetch(i);
      const auto counted = labels_.at(i) >= 0;
      const auto label = labels_.at(i) - first_class;
      V values[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) {
        next_logits.fetch<T>(plane, i);
        next_result.fetch<T>(plane, i);
        values[plane] = load_vector<T>(logits.at<T>(plane, i));
        const V value =
            gradient.template at<kSmooth>(values[plane], label == plane, splat<V>(weights[plane]));
        store_vector<T>(result.at<T>(plane, i), counted ? value : V{});
      }
      print.add_next(values, counted);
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
      const auto label = labels_.label[i] - lane_numbers<Index>();
      const auto write = [&](int c) PG_LAMBDA {
        prefetch(row + c * sizeof(T), 4096);
        const V weights = kSmooth ? class_weights<Real>(problem_, c) : V{};
        const V logits = load_vector<T>(row + c * sizeof(T));
        store_vector<T>(result + c * sizeof(T),
                        gradient.template at<kSmooth>(logits, label == c, weights));
        return logits;
      };
      for (int c = 0; c < classes;) {
        const int end = lesser(c + kPrintClasses, classes);
        RowPrint<Real> print(begin + i, c);
        for (; end - c >= kWidth; c += kWidth) print.add(write(c), c);
        if (c < end) {  // a last vector overlaps the one before
          const auto fresh = lane_numbers<Index>() >= kWidth - (end - c);
          const V logits = write(end - kWidth);
          print.add(fresh ? logits : V{}, end - kWidth);
          c = end;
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
  Stage<T> stage_;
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
