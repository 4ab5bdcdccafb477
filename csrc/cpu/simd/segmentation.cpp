// Runs the heads of core/heads.h over a task, and adds up what they give.
#include "cpu/simd/mask_walks.h"

namespace pg::cpu::PG_ISA {
namespace {

template <template <class...> class Head, class Tile>
using HeadFor =
    Head<typename Tile::Real, typename Tile::V, typename Tile::Bits, typename Tile::Math>;

template <class Real>
class ForwardWork {
  using Tile = MaskTile<Real>;
  using V = Vector<Real>;
  static constexpr int kTilesInFloat = 32;  // then the sums move to doubles

 public:
  ForwardWork(const Segmentation& problem, MaskResults results)
      : problem_(problem),
        results_(results),
        limit_(problem.loss.term_limit<Real>()),
        total_weight_(problem.weight ? problem.sum_weights(0, 1) : problem.classes),
        sums_(problem.sums ? problem.classes : 0) {}

  __attribute__((noinline)) void operator()(Tile& given) {
    Tile tile = given;  // a copy that no store can alias
    tile.sums = sums_;
    const Scores<V> scores = problem_.head == Head::kSoftmax   ? score<SoftmaxHead>(tile)
                             : problem_.head == Head::kSigmoid ? score<SigmoidHead>(tile)
                                                               : count(tile);
    PG_EACH_SLOT(k) {
      const auto is_bad = tile.label[k] == Real(kBadLabel);
      bad_ |= is_bad;
      not_finite_ |= ~(magnitude(scores.loss[k]) < limit_);
      loss_.add(scores.loss[k]);
      weight_.add(scores.weight[k]);
      given.values[k] = is_bad ? not_a_number<V>() : scores.loss[k];
    }
    if (problem_.early_gradient) {
      HeadFor<SoftmaxHead, Tile> head(problem_);
      head.set_total_weight(total_weight_);
      const V one = splat<V>(1);
      write_gradient(problem_, head, tile, 0, Slots<V>{one, one, one, one}, scores.norms);
    }
    if (problem_.sums && ++tiles_ % kTilesInFloat == 0) move_sums();
  }

  Totals finish(uint32_t fingerprint) {
    if (problem_.sums) move_sums();
    return {loss_.total(), weight_.total(),
            uint32_t{any_lane(bad_)} << Segmentation::kTarget | uint32_t{any_lane(not_finite_)}
                                                                    << Segmentation::kLogits,
            fingerprint};
  }

 private:
  template <template <class...> class Head>
  PG_INLINE Scores<V> score(Tile& tile) const {
    return HeadFor<Head, Tile>(problem_).forward(tile);
  }

  PG_INLINE Scores<V> count(Tile& tile) const {
    using Ints = Vector<int32_t, kLanes<Real>>;
    const Slots<V> predicted = predict(problem_, tile);
    int32_t rows[kTilePositions<Real>], columns[kTilePositions<Real>];
    Scores<V> scores{};
    PG_EACH_SLOT(k) {
      const auto is_known = predicted[k] == predicted[k];
      scores.loss[k] = tile.label[k] >= 0 ? 0 * predicted[k] : V{};
      store(rows + k * kLanes<Real>,
            __builtin_convertvector(is_known ? tile.label[k] : splat<V>(-1), Ints));
      store(columns + k * kLanes<Real>,
            __builtin_convertvector(is_known ? predicted[k] : V{}, Ints));
    }
    int64_t* const counts = results_.counts;
    const int64_t classes = problem_.classes;
    for (int i = 0; i < kTilePositions<Real>; ++i)
      counts[greater(rows[i], 0) * classes + columns[i]] += rows[i] >= 0;
    return scores;
  }

  void move_sums() {
    for (int c = 0; c < problem_.classes; ++c) {
      for (int which = 0; which < kSums; ++which) {
        DoubleSum<Real> sum;
        sum.add(sums_[c].at[which]);
        results_.sums[c * kSums + which] += sum.total();
      }
      sums_[c] = {};
    }
  }

  const Segmentation& problem_;
  const MaskResults results_;
  const Real limit_, total_weight_;
  Buffer<ClassSums<V>> sums_;
  DoubleSum<Real> loss_, weight_;
  Vector<IndexOf<Real>> bad_{}, not_finite_{};
  int tiles_ = 0;
};

template <class Real>
struct BackwardWork {
  using Tile = MaskTile<Real>;

  const Segmentation& problem;
  int item;
  Real shared_upstream = problem.upstream_at<Real>(0);

  __attribute__((noinline)) void operator()(const Tile& given) const {
    Tile tile = given;  // a copy that no store can alias
    if (problem.loss.reduction != Reduction::kNone) {
      PG_EACH_SLOT(k) tile.values[k] = splat<Vector<Real>>(shared_upstream);
    }
    problem.head == Head::kSoftmax ? write<SoftmaxHead>(tile) : write<SigmoidHead>(tile);
  }

  template <template <class...> class Head>
  PG_INLINE void write(Tile& tile) const {
    HeadFor<Head, Tile> head(problem);
    head.set_total_weight(problem.total_weight<Real>());
    write_gradient(problem, head, tile, item, tile.values);
  }
};

template <class Visitor>
auto visit_real(const Segmentation& problem, Visitor&& visit) {
  return problem.real_dtype() == DType::kFloat64 ? visit(double{}) : visit(float{});
}

}  // namespace

Totals segmentation_forward(const Segmentation& problem, MaskTask task, MaskResults results) {
  return visit_real(problem, [&](auto real) {
    ForwardWork<decltype(real)> work(problem, results);
    return work.finish(walk<decltype(real)>(problem, task, results.gradient, work));
  });
}

uint32_t segmentation_backward(const Segmentation& problem, const ClassScores& gradient,
                               MaskTask task) {
  return visit_real(problem, [&](auto real) {
    BackwardWork<decltype(real)> work{problem, task.item};
    return walk<decltype(real)>(problem, task, &gradient, work);
  });
}

}  // namespace pg::cpu::PG_ISA
