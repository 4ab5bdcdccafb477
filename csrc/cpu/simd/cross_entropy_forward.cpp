// Reads each logit once, and keeps only a max and a log-sum for each position.
#include "cpu/simd/fingerprint.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/stage.h"

namespace pg::cpu::PG_ISA {
namespace {

template <class T, bool kSmooth>
class ForwardPass {
  using Real = RealOf<T>;
  using V = Vector<Real>;
  using Index = IndexOf<Real>;
  using Softmax = RunningSoftmax<V, MathFor<T>, kSmooth>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kRowChunk = kPrintClasses;  // read twice, the second time from the L1 cache

 public:
  explicit ForwardPass(const CrossEntropy& problem) : problem_(problem) {}

  Totals run(int64_t begin, int64_t end) {
    Totals totals{};
    while (begin < end) {
      const TilePlan plan =
          plan_tile<Real>(problem_.logits, problem_.logits, problem_.classes, begin, end - begin);
      labels_.read(problem_, begin, plan.count);
      if (plan.walk == Walk::kRows) {
        walk_rows(begin, plan.count);
      } else {
        walk_planes(begin, plan);
      }
      totals = totals + finish(begin, plan.count);
      begin += plan.count;
    }
    totals.fingerprint = fingerprint_.value();
    return totals;
  }

 private:
  PG_INLINE Softmax state_at(int i) const {
    return {load<V>(max_ + i), load<V>(sum_ + i), kSmooth ? load<V>(spread_ + i) : V{},
            splat<V>(weight_)};
  }

  PG_INLINE void set_state(int i, const Softmax& state, V label_logit) {
    store(max_ + i, state.max);
    store(sum_ + i, state.sum);
    if constexpr (kSmooth) store(spread_ + i, state.spread);
    store(label_logit_ + i, label_logit);
  }

  void walk_planes(int64_t begin, TilePlan plan) {
    weight_ = 0;
    for_each_group<kPlanes>(0, problem_.classes, [&](int first, auto size) {
      const Planes planes = stage_.planes_for(plan, problem_.logits, first, size, begin);
      const Planes ahead = upcoming<T>(problem_.logits, plan, begin, first, size, problem_.classes);
      if (first == 0) {
        add_planes<size, true>(planes, first, begin, plan.count, ahead);
      } else {
        add_planes<size, false>(planes, first, begin, plan.count, ahead);
      }
    });
  }

  template <int kSize, bool kFirst>
  void add_planes(Planes planes, int first_class, int64_t begin, int count, Planes ahead) {
    const ClassGroup<Real, kSize> group(problem_, first_class);
    Softmax state = Softmax::template empty<Real>();
    PlanesPrint<Real, kSize> print(begin, first_class);
    for (int i = 0; i < count; i += kWidth) {
      ahead.fetch<T>(kSize, i);
      V logits[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        logits[plane] = load_vector<T>(planes.at<T>(plane, i));
      print.add_next(logits, labels_.at(i) >= 0);
      V highest = logits[0];
      PG_UNROLL
      for (int plane = 1; plane < kSize; ++plane) highest = greater(logits[plane], highest);
      V label_logit{};
      if constexpr (kFirst) {
        state = Softmax::template empty<Real>();
        state.max = greater(highest, state.max);
      } else {
        state = state_at(i);
        state.raise(highest);
        label_logit = load<V>(label_logit_ + i);
      }
      state.add_all(logits);
      const auto label = labels_.at(i);
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) {
        state.add_to_spread(logits[plane], group.weights[plane]);
        label_logit = label == group.numbers[plane] ? logits[plane] : label_logit;
      }
      set_state(i, state, label_logit);
    }
    weight_ = state.weight[0];
    fingerprint_.add(print);
  }

  void walk_rows(int64_t begin, int count) {
    weight_ = 0;
    for (int i = 0; i < count; i += kWidth) set_state(i, Softmax{}, V{});

    for_each_row(problem_.logits, begin, count, [&](int i, const char* row) PG_LAMBDA {
      if (labels_.label[i] < 0) return;
      const Softmax state = softmax_of_row(row, begin + i);
      max_[i] = state.max[0];
      sum_[i] = sum_lanes<Real>(state.sum);
      if constexpr (kSmooth) {
        spread_[i] = sum_lanes<Real>(state.spread);
        weight_ = sum_lanes<Real>(state.weight);
      }
      label_logit_[i] = load<T>(row + labels_.label[i] * sizeof(T));
    });
  }

  // Every lane of the result has the row's max. A last partial vector overlaps the one before.
  PG_INLINE Softmax softmax_of_row(const char* row, int64_t position) {
    const int classes = problem_.classes;
    const auto logits_at = [&](int c) PG_LAMBDA { return load_vector<T>(row + c * sizeof(T)); };
    Softmax state = Softmax::template empty<Real>();
    for (int first = 0, end; first < classes; first = end) {
      end = first + lesser(classes - first, kRowChunk);
      V highest = logits_at(end - kWidth), other = highest;
      int c = first;
      for (; end - c >= 4 * kWidth; c += 4 * kWidth) {
        highest = greater(greater(logits_at(c), logits_at(c + kWidth)), highest);
        other = greater(greater(logits_at(c + 2 * kWidth), logits_at(c + 3 * kWidth)), other);
      }
      for (; end - c > kWidth; c += kWidth) highest = greater(logits_at(c), highest);
      highest = splat<V>(max_lane<Real>(greater(highest, other)));

      // Summed apart from the chunks before it, so that rounding does not pile up along the row.
      Softmax chunk{greater(highest, state.max), V{}, V{}, V{}};
      if (first > 0) state.raise(highest);
      c = first;
      RowPrint<Real> print(position, first);
      for_each_group<8>(0, (end - first) / kWidth, [&](int, auto size) PG_LAMBDA {
        constexpr int kSize = size;
        V logits[kSize];
        PG_UNROLL
        for (int i = 0; i < kSize; ++i, c += kWidth) {
          if (i * kWidth * sizeof(T) % 64 == 0)
            prefetch(row + c * sizeof(T), kRowChunk * sizeof(T));
          logits[i] = logits_at(c);
          print.add(logits[i], c);
          if constexpr (kSmooth) chunk.add_to_spread(logits[i], class_weights<Real>(problem_, c));
        }
        chunk.add_all(logits);
      });
      if (c < end) {
        const auto fresh = lane_numbers<Index>() >= kWidth - (end - c);
        const V logits = logits_at(end - kWidth);
        print.add(fresh ? logits : V{}, end - kWidth);
        chunk.add(fresh ? logits : splat<V>(-INFINITY));
        if constexpr (kSmooth)
          chunk.add_to_spread(fresh ? logits : chunk.max,
                              fresh ? class_weights<Real>(problem_, end - kWidth) : V{});
      }
      fingerprint_.add(print);
      state = first == 0 ? chunk
                         : Softmax{chunk.max, state.sum + chunk.sum, state.spread + chunk.spread,
                                   state.weight + chunk.weight};
    }
    return state;
  }

  Totals finish(int64_t begin, int count) {
    const Smoothing<Real> smoothing = problem_.smoothing<Real>();
    const Lookahead<Real> lookahead(problem_, begin + count);
    Real* const maxima = problem_.maxima<Real>() + begin;
    Real* const log_sums = problem_.log_sums<Real>() + begin;
    Real* const losses = label_logit_;
    TileTotals<Real> totals(problem_, labels_);
    for (int i = 0; i < count; i += kWidth) {
      lookahead.fetch(i);
      const Softmax state = state_at(i);
      const V log_sum = labels_.at(i) >= 0 ? state.log_sum() : V{};
      const auto finite = totals.add(
          i, state.loss(log_sum, load<V>(label_logit_ + i), labels_.weights_at(i), smoothing),
          losses);
      store_lanes(maxima + i, state.max, count - i);
      store_lanes(log_sums + i,
                  finite ? log_sum : with_sign_bit<Vector<Unsigned<sizeof(Real)>>, Real>(log_sum),
                  count - i);
    }
    if (problem_.loss.reduction == Reduction::kNone)
      write_tile(problem_.loss.values, begin, count, losses);
    return totals.value();
  }

  const CrossEntropy& problem_;
  Labels<Real> labels_;
  alignas(64) Real max_[kTile], sum_[kTile], spread_[kTile], label_logit_[kTile];
  Real weight_;  // of the classes seen so far, which is the same at every position
  Fingerprint fingerprint_;
  Stage<sizeof(T)> stage_;
};

}  // namespace

Totals cross_entropy_forward(const CrossEntropy& problem, int64_t begin, int64_t count) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return ForwardPass<typename decltype(element)::Type, smooths>(problem).run(begin,
                                                                               begin + count);
  });
}

}  // namespace pg::cpu::PG_ISA
