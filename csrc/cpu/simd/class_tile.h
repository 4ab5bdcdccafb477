// A tile of cross-entropy positions: its labels, and the two ways of walking its logits.
//
// By rows, the lanes of a vector are the classes of one position. By planes, they are positions,
// and the classes are walked a few planes at a time.
#pragma once

#include "core/cross_entropy.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tiles.h"

namespace pg::cpu::PG_ISA {

inline constexpr int kTile = 2048;  // positions; their running state stays in the nearest caches
inline constexpr int kPlanes = 8;   // walked together, for one rescale

inline constexpr int kStagedTile = 256;  // so that the staged copies stay in L1

inline constexpr int kFewestRowVectors = 3;  // a shorter row is mostly the folding of its lanes

enum class Walk { kRows, kPlanes, kStagedPlanes };

struct TilePlan {
  Walk walk;
  int count;
};

// How to take the next positions of both `a` and `b`, which have one shape.
template <class Real>
PG_INLINE TilePlan plan_tile(const ClassScores& a, const ClassScores& b, int classes, int64_t begin,
                             int64_t remaining) {
  const int count = lesser<int64_t>(remaining, kTile);
  if (a.has_adjacent_classes() && b.has_adjacent_classes() &&
      classes >= kFewestRowVectors * kLanes<Real>)
    return {Walk::kRows, count};
  const int64_t run = lesser(a.rows.layout.size[0], b.rows.layout.size[0]);
  // A short run's last few positions would take a tile of their own.
  const bool is_ragged = run < kStagedTile && run % kLanes<Real>;
  if (!a.has_adjacent_positions() || !b.has_adjacent_positions() || is_ragged)
    return {Walk::kStagedPlanes, lesser(count, kStagedTile)};
  const int in_run = lesser<int64_t>(count, run - begin % run);
  if (in_run < kLanes<Real>) return {Walk::kStagedPlanes, in_run};
  return {Walk::kPlanes, in_run / kLanes<Real> * kLanes<Real>};
}

// With 16-bit logits the arithmetic, not the memory, is the limit.
template <class T>
using MathFor = std::conditional_t<sizeof(T) == 2, QuickMath, VectorMath<RealOf<T>>>;

template <class Real>
struct Labels {
  alignas(64) int32_t label[kTile];  // padded to whole vectors with kIgnoredLabel
  alignas(64) Real weight[kTile];
  bool is_weighted;

  void read(const CrossEntropy& problem, int64_t begin, int count) {
    read_labels(problem.target, begin, count, {problem.classes, problem.valid_labels, NAN}, label);
    const int padded = ceil_div(count, kLanes<Real>) * kLanes<Real>;
    for (int i = count; i < padded; ++i) label[i] = kIgnoredLabel;
    if (const auto* weights = static_cast<const Real*>(problem.weight)) {
      for (int i = 0; i < padded; ++i) weight[i] = weights[greater(label[i], 0)];
    }
    is_weighted = problem.weight;
  }

  PG_INLINE Vector<Real> weights_at(int i) const {
    return is_weighted ? load<Vector<Real>>(weight + i) : splat<Vector<Real>>(1);
  }

  PG_INLINE Vector<IndexOf<Real>> at(int i) const {
    return __builtin_convertvector(load<Vector<int32_t, kLanes<Real>>>(label + i),
                                   Vector<IndexOf<Real>>);
  }
};

// Adds up the losses of a tile, and notes what is at fault.
template <class Real>
class TileTotals {
  using V = Vector<Real>;

 public:
  PG_INLINE TileTotals(const CrossEntropy& problem, const Labels<Real>& labels)
      : labels_(labels), limit_(problem.loss.term_limit<Real>()) {}

  // Of the positions from i on, whose unreduced losses go to `losses`. It returns which are finite.
  PG_INLINE auto add(int i, V loss, Real* losses) {
    const auto counted = labels_.at(i) >= 0, is_bad = labels_.at(i) == kBadLabel;
    loss = counted ? loss : V{};
    const auto finite = magnitude(loss) < limit_;
    not_finite_ |= ~finite;
    bad_ |= is_bad;
    loss_.add(loss);
    if (labels_.is_weighted) weight_.add(counted ? labels_.weights_at(i) : V{});
    counted_ -= counted;
    store(losses + i, is_bad ? not_a_number<V>() : loss);
    return finite;
  }

  PG_INLINE Totals value() const {
    return {loss_.total(),
            labels_.is_weighted ? weight_.total() : sum_lanes<IndexOf<Real>>(counted_),
            CrossEntropy::suspects(any_lane(bad_), any_lane(not_finite_)), 0};
  }

 private:
  const Labels<Real>& labels_;
  const Real limit_;
  DoubleSum<Real> loss_, weight_;
  Vector<IndexOf<Real>> counted_{}, not_finite_{}, bad_{};
};

// The gradient of each position's loss, with zeros to the end of a vector.
template <class Real>
PG_INLINE void read_upstream(const CrossEntropy& problem, int64_t begin, int count, Real* tile) {
  if (problem.loss.reduction == Reduction::kNone) {
    store(tile + (count - 1) / kLanes<Real> * kLanes<Real>, Vector<Real>{});
    return read_tile(problem.loss.values, begin, count, tile);
  }
  const auto shared = splat<Vector<Real>>(problem.upstream_at<Real>(0));
  for (int i = 0; i < count; i += kLanes<Real>) store(tile + i, shared);
}

// The numbers and weights of a few classes, each in every lane.
template <class Real, int kSize>
struct ClassGroup {
  Vector<IndexOf<Real>> numbers[kSize];
  Vector<Real> weights[kSize];

  PG_INLINE ClassGroup(const CrossEntropy& problem, int first) {
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      numbers[i] = splat<Vector<IndexOf<Real>>>(first + i);
      weights[i] = splat<Vector<Real>>(problem.weight_of<Real>(first + i));
    }
  }
};

// Calls visit(i, row) with the address of each position's class 0.
template <class Visitor>
PG_INLINE void for_each_row(const ClassScores& scores, int64_t begin, int count, Visitor&& visit) {
  const int64_t stride = scores.rows.layout.stride[0];
  scores.rows.layout.for_each_run(begin, count,
                                  [&](int64_t offset, int64_t done, int64_t length) PG_LAMBDA {
                                    char* row = scores.rows.data + offset;
                                    for (int i = done; i < done + length; ++i, row += stride)
                                      visit(i, row);
                                  });
}

struct Planes {
  char* first;
  int64_t stride;

  template <class T>
  PG_INLINE char* at(int plane, int position) const {
    return first + plane * stride + position * sizeof(T);
  }

  // Once for each cache line, though it is called for each vector.
  template <class T>
  PG_INLINE void fetch(int planes, int position) const {
    constexpr int kLine = 64;
    if (kLanes<RealOf<T>> * sizeof(T) < kLine && position * sizeof(T) % kLine) return;
    PG_UNROLL
    for (int plane = 0; plane < planes; ++plane)
      prefetch(first, plane * stride + position * int64_t{sizeof(T)});
  }
};

// Fetches what a later tile will need, a little with each vector of this one. The passes over a
// tile's labels and saved values are too short for the hardware to see them coming.
template <class Real>
class Lookahead {
 public:
  PG_INLINE Lookahead(const CrossEntropy& problem, int64_t next) {
    next = lesser(next, problem.positions - 1);
    labels_ = problem.target.at(next);
    label_bytes_ = problem.target.layout.stride[0];
    maxima_ = reinterpret_cast<const char*>(problem.maxima<Real>() + next);
    log_sums_ = reinterpret_cast<const char*>(problem.log_sums<Real>() + next);
  }

  PG_INLINE void fetch_labels(int i) const {
    PG_UNROLL
    for (int lane = 0; lane < kLanes<Real>; lane += 8) prefetch(labels_, (i + lane) * label_bytes_);
  }

  PG_INLINE void fetch(int i) const {
    fetch_labels(i);
    prefetch(maxima_, i * sizeof(Real));
    prefetch(log_sums_, i * sizeof(Real));
  }

 private:
  const char *labels_, *maxima_, *log_sums_;
  int64_t label_bytes_;
};

// The memory to prefetch while the classes [first, first + size) of a tile are worked on: the next
// planes, which are too far away for the hardware to guess, or a share of the next tile's rows.
template <class T>
PG_INLINE Planes upcoming(const ClassScores& scores, TilePlan plan, int64_t begin, int first,
                          int size, int classes) {
  const int64_t tile_bytes = plan.count * int64_t{sizeof(T)};
  const uintptr_t tile = uintptr_t(scores.rows.at(begin)),
                  next_tile = tile + plan.count * scores.rows.layout.stride[0];
  if (scores.has_adjacent_classes())
    return {reinterpret_cast<char*>(next_tile + first * tile_bytes), tile_bytes};
  return {reinterpret_cast<char*>(
              first + size < classes ? tile + (first + size) * scores.class_stride : next_tile),
          scores.class_stride};
}

PG_INLINE Planes planes_of(const ClassScores& scores, int first_class, int64_t begin) {
  return {scores.rows.at(begin) + first_class * scores.class_stride, scores.class_stride};
}

template <class Real>
PG_INLINE Vector<Real> class_weights(const CrossEntropy& problem, int first_class) {
  return problem.weight ? load_vector<Real>(static_cast<const Real*>(problem.weight) + first_class)
                        : splat<Vector<Real>>(1);
}

}  // namespace pg::cpu::PG_ISA
