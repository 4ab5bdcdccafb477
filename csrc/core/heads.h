// What a Segmentation computes from the logits of a few positions, once for both back ends.
//
// A head works on a Tile: kSlots values of V, each one position on CUDA and a vector of positions
// on the CPU. The Tile knows where logits come from and where results go:
//
//   Real, V, Bits, Math, kGroup    its types, and how many classes to read at a time
//   label, weight                  Slots; a label is a class, kIgnoredLabel or kBadLabel
//   logits<kFirst>(c), targets(c)  Slots; each class is read with kFirst exactly once
//   add_sums(c, sums), write(c, gradient)
//
// A CPU tile is a copy in the cache, so the softmax finds its max first, and then writes each
// exp(logit - max) over its logit. That takes one exp for each logit, where CUDA takes over two.
//
// With p the probability, the sums' gradient reaches p as g = dI y + dP + 2 dQ p. Through a softmax
// that is p (g - sum_k p_k g_k), and through a sigmoid p (1 - p) g.
#pragma once

#include "core/segmentation.h"
#include "core/terms.h"

namespace pg {

inline constexpr int kSlots = 4;

template <class V>
struct Slots {
  V at[kSlots];

  PG_INLINE V& operator[](int slot) { return at[slot]; }
  PG_INLINE const V& operator[](int slot) const { return at[slot]; }
};

#define PG_EACH_SLOT(k) \
  PG_UNROLL             \
  for (int k = 0; k < kSlots; ++k)

// What a head's gradient needs of a position besides its logits. Only the softmax fills `norm`.
template <class V>
struct Norm {
  V max;
  V divisor;  // the log of the sum or, where the tile keeps the terms, its inverse
  V dot;      // sum_k p_k g_k
};

// The first two are 0 at a position that is not counted. A loss that is not finite means a bad
// input.
template <class V>
struct Scores {
  Slots<V> loss, weight;
  Slots<Norm<V>> norms;  // without `dot`
};

template <class V>
struct ClassSums {
  V at[kSums];

  PG_INLINE void add(V probability, V target, bool squares_target) {
    at[kIntersection] += probability * target;
    at[kPredicted] += probability;
    at[kPredictedSquared] += probability * probability;
    at[kTargeted] += splat<V>(squares_target) != 0 ? target * target : target;
  }
};

// The gradient of one class's sums.
template <class Real>
struct SumsGradient {
  Real of_intersection, of_predicted, twice_of_squared;

  static PG_INLINE SumsGradient of(const Segmentation& problem, int item, int c) {
    if (!problem.sums) return {};
    return {problem.sum<Real>(kIntersection, item, c), problem.sum<Real>(kPredicted, item, c),
            2 * problem.sum<Real>(kPredictedSquared, item, c)};
  }

  template <class V>
  PG_INLINE V at(V probability, V target) const {
    return of_intersection * target + of_predicted + twice_of_squared * probability;
  }
};

template <class V>
struct PositionState {
  V label, weight, upstream;
  Norm<V> norm;
};

// What it needs of a class.
template <class Real>
struct ClassState {
  Real index, weight;
  SumsGradient<Real> sums;

  static PG_INLINE ClassState of(const Segmentation& problem, int item, int c) {
    return {Real(c), problem.weight_of<Real>(c), SumsGradient<Real>::of(problem, item, c)};
  }
};

template <class V, class Mask>
PG_INLINE V one_where(Mask mask) {
  return mask ? splat<V>(1) : V{};
}

template <class Real, class V, class Bits, class Math>
class SoftmaxHead {
  using Softmax = RunningSoftmax<V, Math, true>;
  static constexpr bool kKeepsTerms = !std::is_same_v<V, Real>;

 public:
  static constexpr bool kHasNorm = true;

  PG_INLINE explicit SoftmaxHead(const Segmentation& problem)
      : problem_(problem),
        smooths_(problem.smooths()),
        has_sums_(problem.sums),
        smoothing_(problem.smoothing<Real>()) {}

  // Calls visit(head), inlined for each usual set of options, so that gradient() has no branch.
  template <class Visitor>
  PG_HOST_INLINE void specialised(Visitor&& visit) const {
    SoftmaxHead head = *this;
    if (smooths_) return visit(head);
    head.smooths_ = false;
    head.has_sums_ = true;
    if (has_sums_) return visit(head);
    head.has_sums_ = false;
    visit(head);
  }

  PG_ANY_CALLER
  template <class Tile>
  PG_INLINE Scores<V> forward(Tile& tile) const {
    Slots<Softmax> softmax = start(tile);
    Slots<V> label_logit{};
    for_each_group<Tile::kGroup>(0, problem_.classes, [&](int first, auto size) PG_LAMBDA {
      constexpr int kSize = decltype(size)::value;
      V logits[kSlots][kSize], terms[kSlots][kSize];
      read(tile, first, logits);
      PG_EACH_SLOT(k) {
        if constexpr (!kKeepsTerms) softmax[k].raise(highest(logits[k]));
        softmax[k].add_all(logits[k], terms[k]);
        pick_label(tile.label[k] - Real(first), logits[k], label_logit[k]);
      }
      keep(tile, first, terms);
      if (!smooths_) return;
      PG_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const V weight = splat<V>(problem_.weight_of<Real>(first + i));
        PG_EACH_SLOT(k) softmax[k].add_to_spread(logits[k][i], weight);
      }
    });
    Scores<V> scores;
    Slots<V> log_sum;
    PG_EACH_SLOT(k) {
      log_sum[k] = softmax[k].log_sum();
      scores.norms[k] = {softmax[k].max, kKeepsTerms ? softmax[k].inverse_sum() : log_sum[k], V{}};
    }
    PG_EACH_SLOT(k) {
      const Softmax& state = softmax[k];
      const V loss = !problem_.wants_loss ? 0 * log_sum[k]
                     : smooths_ ? state.loss(log_sum[k], label_logit[k], tile.weight[k], smoothing_)
                                : state.plain_loss(log_sum[k], label_logit[k], tile.weight[k]);
      scores.loss[k] = tile.label[k] >= 0 ? loss : V{};
      scores.weight[k] = tile.label[k] >= 0 ? tile.weight[k] : V{};
    }
    if (!problem_.sums) return scores;
    PG_NO_UNROLL
    for (int c = 0; c < problem_.classes; ++c) {
      const Slots<V> logits = tile.template logits<false>(c);
      ClassSums<V> sums{};
      PG_EACH_SLOT(k) {
        const V probability = probability_of(logits[k], scores.norms[k]);
        sums.add(tile.label[k] >= 0 ? probability : V{}, one_where<V>(tile.label[k] == Real(c)),
                 false);
      }
      tile.add_sums(c, sums);
    }
    return scores;
  }

  // One sweep: the parts of the dot product are rescaled with the sum.
  PG_ANY_CALLER
  template <class Tile>
  PG_INLINE Slots<Norm<V>> norms(Tile& tile, int item) const {
    Slots<Softmax> softmax = start(tile);
    Slots<V> linear{}, quadratic{};
    for_each_group<Tile::kGroup>(0, problem_.classes, [&](int first, auto size) PG_LAMBDA {
      constexpr int kSize = decltype(size)::value;
      V logits[kSlots][kSize], terms[kSlots][kSize];
      read(tile, first, logits);
      PG_EACH_SLOT(k) {
        if constexpr (!kKeepsTerms) {
          const V scale = softmax[k].raise(highest(logits[k]));
          linear[k] *= scale;
          quadratic[k] *= scale * scale;
        }
        softmax[k].add_all(logits[k], terms[k]);
      }
      keep(tile, first, terms);
      if (!has_sums_) return;
      PG_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const auto of = SumsGradient<Real>::of(problem_, item, first + i);
        const V of_other = splat<V>(of.of_predicted), of_label = of_other + of.of_intersection;
        PG_EACH_SLOT(k) {
          const V term = terms[k][i];
          linear[k] += term * (tile.label[k] == Real(first + i) ? of_label : of_other);
          quadratic[k] += term * term * of.twice_of_squared;
        }
      }
    });
    Slots<Norm<V>> norms;
    PG_EACH_SLOT(k) {
      const V inverse = softmax[k].inverse_sum();
      norms[k] = {softmax[k].max, kKeepsTerms ? inverse : softmax[k].log_sum(),
                  (linear[k] + quadratic[k] * inverse) * inverse};
    }
    return norms;
  }

  // The target is that of a dense mask, which a softmax never has.
  PG_INLINE V gradient(const PositionState<V>& at, const ClassState<Real>& of, V logit, V) const {
    const auto is_label = at.label == of.index;
    const auto cross_entropy =
        SoftmaxGradient<V, Math>::of(V{}, V{}, at.upstream, at.weight, total_weight_, smoothing_);
    const V probability = probability_of(logit, at.norm);
    const V weight = splat<V>(of.weight);
    V gradient = smooths_ ? cross_entropy.template from<true>(probability, is_label, weight)
                          : cross_entropy.template from<false>(probability, is_label, weight);
    if (has_sums_)
      gradient += probability * (of.sums.at(probability, one_where<V>(is_label)) - at.norm.dot);
    return at.label >= 0 ? gradient : V{};
  }

  // Of the classes. Call before gradient().
  PG_INLINE void set_total_weight(Real total) { total_weight_ = total; }

 private:
  PG_ANY_CALLER
  template <class Tile>
  PG_INLINE Slots<Softmax> start(Tile& tile) const {
    Slots<Softmax> softmax;
    PG_EACH_SLOT(k) softmax[k] = Softmax::template empty<Real>();
    if constexpr (kKeepsTerms) {
      for (int c = 0; c < problem_.classes; ++c) {
        const Slots<V> logits = tile.template logits<false>(c);
        PG_EACH_SLOT(k) softmax[k].max = greater(logits[k], softmax[k].max);
      }
    }
    return softmax;
  }

  PG_ANY_CALLER
  template <class Tile, int kSize>
  static PG_INLINE void keep([[maybe_unused]] Tile& tile, [[maybe_unused]] int first,
                             [[maybe_unused]] const V (&terms)[kSlots][kSize]) {
    if constexpr (kKeepsTerms) {
      PG_UNROLL
      for (int i = 0; i < kSize; ++i) {
        Slots<V> of_class;
        PG_EACH_SLOT(k) of_class[k] = terms[k][i];
        tile.write(first + i, of_class);
      }
    }
  }

  // From what the tile holds after the first sweep.
  static PG_INLINE V probability_of(V held, const Norm<V>& norm) {
    if constexpr (kKeepsTerms) {
      return held * norm.divisor;
    } else {
      return SoftmaxGradient<V, Math>::probability_of(held, norm.max, norm.divisor);
    }
  }

  PG_ANY_CALLER
  template <class Tile, int kSize>
  static PG_INLINE void read(Tile& tile, int first, V (&logits)[kSlots][kSize]) {
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Slots<V> of_class = tile.template logits<true>(first + i);
      PG_EACH_SLOT(k) logits[k][i] = of_class[k];
    }
  }

  template <int kSize>
  static PG_INLINE V highest(const V (&logits)[kSize]) {
    V result = logits[0];
    PG_UNROLL
    for (int i = 1; i < kSize; ++i) result = Math::at_least(result, logits[i]);
    return result;
  }

  template <int kSize>
  static PG_INLINE void pick_label(V label, const V (&logits)[kSize], V& picked) {
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) picked = label == Real(i) ? logits[i] : picked;
  }

  const Segmentation& problem_;
  bool smooths_, has_sums_;
  Smoothing<Real> smoothing_;
  Real total_weight_ = 0;
};

template <class Real, class V, class Bits, class Math>
class SigmoidHead {
  using Element = TermElement<Real, Math, V, Bits>;

 public:
  static constexpr bool kHasNorm = false;

  PG_INLINE explicit SigmoidHead(const Segmentation& problem)
      : problem_(problem),
        is_dense_(problem.is_dense),
        constants_{problem.slack, problem.is_dense ? Real(problem.ignored_value) : Real(NAN), {}} {}

  // As SoftmaxHead's.
  template <class Visitor>
  PG_HOST_INLINE void specialised(Visitor&& visit) const {
    SigmoidHead head = *this;
    head.is_dense_ = true;
    if (is_dense_) return visit(head);
    head.is_dense_ = false;
    visit(head);
  }

  // A dense target's bad value makes its position's label kBadLabel.
  PG_ANY_CALLER
  template <class Tile>
  PG_INLINE Scores<V> forward(Tile& tile) const {
    Scores<V> scores{};
    Slots<V> faults{};
    PG_NO_UNROLL
    for (int c = 0; c < problem_.classes; ++c) {
      const Slots<V> logits = tile.template logits<true>(c);
      const Slots<V> dense = is_dense_ ? tile.targets(c) : Slots<V>{};
      const Real weight = problem_.weight_of<Real>(c);
      const auto element_at = [&](int k) PG_LAMBDA {
        return element_of(tile.label[k], Real(c), weight, logits[k], dense[k]);
      };
      ClassSums<V> sums{};
      Slots<V> losses;
      PG_EACH_SLOT(k) {
        const Element element = element_at(k);
        const auto counts = is_counted(tile.label[k], element);
        const V probability = Sigmoids<V>::template of<Math>(logits[k]).positive;
        losses[k] = 0 * probability;
        scores.weight[k] += one_where<V>(counts);
        faults[k] += one_where<V>(LogitTerm::has_bad_target(element) & !ignores(element));
        sums.add(counts ? probability : V{}, counts ? element.target : V{},
                 problem_.squares_target);
      }
      if (problem_.wants_loss) {
        PG_EACH_SLOT(k) losses[k] = LogitTerm::loss(element_at(k));
      }
      PG_EACH_SLOT(k) scores.loss[k] += is_counted(tile.label[k], element_at(k)) ? losses[k] : V{};
      if (problem_.sums) tile.add_sums(c, sums);
    }
    PG_EACH_SLOT(k) {
      tile.label[k] =
          ((faults[k] > 0) & (tile.label[k] >= 0)) ? splat<V>(kBadLabel) : tile.label[k];
    }
    return scores;
  }

  PG_INLINE V gradient(const PositionState<V>& at, const ClassState<Real>& of, V logit,
                       V dense) const {
    const Element element = element_of(at.label, of.index, of.weight, logit, dense);
    const auto p = Sigmoids<V>::template of<Math>(logit);
    const V gradient = at.upstream * LogitTerm::gradient(element) +
                       p.positive * p.negative * of.sums.at(p.positive, element.target);
    return is_counted(at.label, element) ? gradient : V{};
  }

  PG_INLINE void set_total_weight(Real) {}

 private:
  PG_INLINE Element element_of(V label, Real c, Real weight, V logit, V dense) const {
    const V target = is_dense_ ? dense : one_where<V>(label == c);
    return {logit, target, splat<V>(weight), splat<V>(1), constants_};
  }

  PG_INLINE auto ignores(const Element& element) const {
    return element.target == constants_.ignored;
  }

  PG_INLINE auto is_counted(V label, const Element& element) const {
    return (label >= 0) & !ignores(element) & !LogitTerm::has_bad_target(element);
  }

  const Segmentation& problem_;
  bool is_dense_;
  TermConstants<Real> constants_;
};

// The problem as a forward kernel should walk it. Counts do not care which item a position is in,
// and a batch may be many items of one position each.
PG_HOST_INLINE Segmentation as_walked(Segmentation problem) {
  if (problem.counts && !problem.resizes) {
    problem.items = 1;
    problem.positions_per_item = problem.positions;
  }
  return problem;
}

// The predicted class of each slot, or NaN for a bad input. Ties go to the lowest class.
PG_ANY_CALLER
template <class Tile, class V = typename Tile::V, class Real = typename Tile::Real>
PG_INLINE Slots<V> predict(const Segmentation& problem, Tile& tile) {
  Slots<V> best{}, predicted{};
  if (problem.head == Head::kIds) {
    const Slots<V> ids = tile.template logits<true>(0);
    constexpr Real kRounder = sizeof(Real) == 4 ? 0x1p23 : 0x1p52;
    PG_EACH_SLOT(k) {
      const auto is_class = (ids[k] >= 0) & (ids[k] < Real(problem.classes)) &
                            ((ids[k] + kRounder) - kRounder == ids[k]);
      predicted[k] = is_class ? ids[k] : not_a_number<V>();
    }
    return predicted;
  }
  PG_EACH_SLOT(k) best[k] = splat<V>(-INFINITY);
  for_each_group<Tile::kGroup>(0, problem.classes, [&](int first, auto size) PG_LAMBDA {
    constexpr int kSize = decltype(size)::value;
    Slots<V> logits[kSize];
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) logits[i] = tile.template logits<true>(first + i);
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      PG_EACH_SLOT(k) {
        const V logit = logits[i][k];
        const auto wins = logit > best[k];
        predicted[k] = wins ? splat<V>(Real(first + i)) : predicted[k];
        best[k] = (wins | (logit != logit)) ? logit : best[k];  // nothing displaces a NaN
      }
    }
  });
  PG_EACH_SLOT(k) predicted[k] = best[k] == best[k] ? predicted[k] : not_a_number<V>();
  return predicted;
}

// Class by class. The first sweep over the logits, if the head has one, gave `norms`.
PG_ANY_CALLER
template <class Head, class Tile, class V = typename Tile::V>
PG_INLINE void write_gradient(const Segmentation& problem, const Head& head, Tile& tile, int item,
                              const Slots<V>& upstream, const Slots<Norm<V>>& norms) {
  PG_NO_UNROLL
  for (int c = 0; c < problem.classes; ++c) {
    const Slots<V> logits = tile.template logits<!Head::kHasNorm>(c);
    const Slots<V> dense = !Head::kHasNorm && problem.is_dense ? tile.targets(c) : Slots<V>{};
    const auto of_class = ClassState<typename Tile::Real>::of(problem, item, c);
    Slots<V> gradient;
    PG_EACH_SLOT(k) {
      gradient[k] = head.gradient({tile.label[k], tile.weight[k], upstream[k], norms[k]}, of_class,
                                  logits[k], dense[k]);
    }
    tile.write(c, gradient);
  }
}

PG_ANY_CALLER
template <class Head, class Tile, class V = typename Tile::V>
PG_INLINE void write_gradient(const Segmentation& problem, const Head& head, Tile& tile, int item,
                              const Slots<V>& upstream) {
  Slots<Norm<V>> norms{};
  if constexpr (Head::kHasNorm) norms = head.norms(tile, item);
  write_gradient(problem, head, tile, item, upstream, norms);
}

}  // namespace pg
