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
  // Of a small matrix. Neighbours mostly add to one cell, and would each wait for the last.
  static constexpr int kCopies = 4, kMostCopiedClasses = 32;

 public:
  ForwardWork(const Segmentation& problem, MaskResults results)
      : problem_(problem),
        results_(results),
        limit_(problem.loss.term_limit<Real>()),
        total_weight_(problem.weight ? problem.sum_weights(0, 1) : problem.classes),
        sums_(problem.sums ? problem.classes : 0),
        copy_size_(problem.counts && problem.classes <= kMostCopiedClasses
                       ? problem.classes * problem.classes
                       : 0),
        copies_(kCopies * copy_size_) {}

  PG_NO_INLINE void operator()(Tile& given) {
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
      head.specialised([&](const auto& known) PG_LAMBDA {
        write_gradient(problem_, known, tile, 0, Slots<V>{one, one, one, one}, scores.norms);
      });
    }
    if (problem_.sums && ++tiles_ % kTilesInFloat == 0) move_sums();
  }

  Totals finish(uint32_t fingerprint) {
    if (problem_.sums) move_sums();
    for (int copy = 0; copy < kCopies; ++copy) {
      for (int i = 0; i < copy_size_; ++i) results_.counts[i] += copies_[copy * copy_size_ + i];
    }
    return {loss_.total(), weight_.total(),
            Segmentation::suspects(any_lane(bad_), any_lane(not_finite_)), fingerprint};
  }

 private:
  template <template <class...> class Head>
  PG_INLINE Scores<V> score(Tile& tile) const {
    const HeadFor<Head, Tile> head(problem_);
    if constexpr (HeadFor<Head, Tile>::kHasNorm) {
      return head.forward(tile);
    } else {
      Scores<V> scores;
      head.specialised([&](const auto& known) PG_LAMBDA { scores = known.forward(tile); });
      return scores;
    }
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
    int64_t* const counts = copy_size_ ? copies_ : results_.counts;
    const int64_t classes = problem_.classes, copy_size = copy_size_;
    int64_t cells[kTilePositions<Real>];
    for (int i = 0; i < kTilePositions<Real>; ++i)
      cells[i] = uint32_t(i % kCopies * copy_size + columns[i]) +
                 uint64_t{uint32_t(greater(rows[i], 0))} * uint32_t(classes);
#pragma GCC unroll 4
    for (int i = 0; i < kTilePositions<Real>; ++i) counts[cells[i]] += rows[i] >= 0;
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
  const int copy_size_;
  Buffer<int64_t> copies_;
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

  PG_NO_INLINE void operator()(const Tile& given) const {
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
    Slots<Norm<Vector<Real>>> norms{};
    if constexpr (HeadFor<Head, Tile>::kHasNorm) norms = head.norms(tile, item);
    head.specialised([&](const auto& known) PG_LAMBDA {
      write_gradient(problem, known, tile, item, tile.values, norms);
    });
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
