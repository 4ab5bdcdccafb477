// The cross entropy of two classes. A position takes one exp, so the backward pass works its
// softmax out again: saved values would be as much memory as float32 logits.
#include "cpu/simd/fingerprint.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/stage.h"

namespace pg::cpu::PG_ISA {
namespace {

template <class T, bool kSmooth>
class TwoClasses {
  using Real = RealOf<T>;
  using V = Vector<Real>;
  using Math = MathFor<T>;

  struct Pair {
    V logits[2];
    V max;
    V odds;  // of the lower class; NaN if the max is not finite
  };

 public:
  explicit TwoClasses(const CrossEntropy& problem)
      : problem_(problem), smoothing_(problem.smoothing<Real>()), classes_(problem, 0) {}

  Totals forward(int64_t begin, int64_t end) {
    Totals totals{};
    const Smoothing<Real> smoothing = smoothing_;
    for_each_tile(problem_.logits, begin, end, [&](int64_t first, TilePlan plan) PG_LAMBDA {
      TileTotals<Real> of_tile(problem_, labels_);
      for_each_pair(first, plan, [&](int i, const Pair& pair, Planes) PG_LAMBDA {
        RunningSoftmax<V, Math, kSmooth> softmax{pair.max, V{}, V{}, V{}};
        PG_UNROLL
        for (int c = 0; c < 2; ++c) softmax.add_to_spread(pair.logits[c], classes_.weights[c]);
        const V label_logit = labels_.at(i) == 0 ? pair.logits[0] : pair.logits[1];
        of_tile.add(
            i, softmax.loss(Math::log1p(pair.odds), label_logit, labels_.weights_at(i), smoothing),
            values_);
      });
      if (problem_.loss.reduction == Reduction::kNone)
        write_tile(problem_.loss.values, first, plan.count, values_);
      totals = totals + of_tile.value();
    });
    totals.fingerprint = fingerprint_.value();
    return totals;
  }

  uint32_t backward(const ClassScores& gradient, int64_t begin, int64_t end) {
    const Real total_weight = problem_.total_weight<Real>();
    const Smoothing<Real> smoothing = smoothing_;
    for_each_tile(gradient, begin, end, [&](int64_t first, TilePlan plan) PG_LAMBDA {
      read_upstream(problem_, first, plan.count, values_);
      const bool is_staged = plan.walk == Walk::kStagedPlanes;
      const Planes in_place = planes_of(gradient, 0, first);
      const Planes ahead = upcoming<T>(gradient, plan, first, 0, 2, 2);
      for_each_pair(first, plan, [&](int i, const Pair& pair, Planes logits) PG_LAMBDA {
        ahead.fetch<T>(2, i);
        const Planes result = is_staged ? logits : in_place;
        const auto of = SoftmaxGradient<V, Math>::of(
            V{}, V{}, load<V>(values_ + i), labels_.weights_at(i), total_weight, smoothing);
        const V higher = 1 / (1 + pair.odds), lower = pair.odds * higher;
        const auto label = labels_.at(i);
        PG_UNROLL
        for (int c = 0; c < 2; ++c) {
          const V value =
              of.template from<kSmooth>(pair.logits[c] == pair.max ? higher : lower,
                                        label == classes_.numbers[c], classes_.weights[c]);
          store_inexact<T>(result.at<T>(c, i), label >= 0 ? value : V{});
        }
      });
      if (is_staged) stage_.drain(gradient, 0, 2, first, plan.count);
    });
    return fingerprint_.value();
  }

 private:
  template <class Visitor>
  PG_INLINE void for_each_tile(const ClassScores& other, int64_t begin, int64_t end,
                               Visitor&& visit) {
    while (begin < end) {
      const TilePlan plan = plan_tile<Real>(problem_.logits, other, 2, begin, end - begin);
      labels_.read(problem_, begin, plan.count);
      visit(begin, plan);
      begin += plan.count;
    }
  }

  template <class Visitor>
  PG_INLINE void for_each_pair(int64_t begin, TilePlan plan, Visitor&& visit) {
    const Planes planes = stage_.planes_for(plan, problem_.logits, 0, 2, begin);
    const Planes ahead = upcoming<T>(problem_.logits, plan, begin, 0, 2, 2);
    const Lookahead<Real> lookahead(problem_, begin + plan.count);
    PlanesPrint<Real, 2> print(begin, 0);
    const auto pair_at = [&](int i) PG_LAMBDA {
      const V first = load_vector<T>(planes.at<T>(0, i)),
              second = load_vector<T>(planes.at<T>(1, i));
      return Pair{{first, second}, greater(first, second), load<V>(odds_ + i)};
    };
    // In one loop, each turn would be a chain too long for the processor to overlap with the next.
    for (int i = 0; i < plan.count; i += kLanes<Real>) {
      ahead.fetch<T>(2, i);
      const Pair pair = pair_at(i);
      print.add_next(pair.logits, labels_.at(i) >= 0);
      store(odds_ + i,
            Math::exp_nonpositive((pair.logits[0] - pair.max) + (pair.logits[1] - pair.max)));
    }
    for (int i = 0; i < plan.count; i += kLanes<Real>) {
      lookahead.fetch_labels(i);
      visit(i, pair_at(i), planes);
    }
    fingerprint_.add(print);
  }

  const CrossEntropy& problem_;
  const Smoothing<Real> smoothing_;
  const ClassGroup<Real, 2> classes_;
  Labels<Real> labels_;
  alignas(64) Real odds_[kTile];
  alignas(64) Real values_[kTile];  // the losses, or their gradient
  Fingerprint fingerprint_;
  Stage<sizeof(T)> stage_;
};

}  // namespace

Totals two_classes_forward(const CrossEntropy& problem, int64_t begin, int64_t count) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return TwoClasses<typename decltype(element)::Type, smooths>(problem).forward(begin,
                                                                                  begin + count);
  });
}

uint32_t two_classes_backward(const CrossEntropy& problem, const ClassScores& gradient,
                              int64_t begin, int64_t count) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return TwoClasses<typename decltype(element)::Type, smooths>(problem).backward(gradient, begin,
                                                                                   begin + count);
  });
}

}  // namespace pg::cpu::PG_ISA
