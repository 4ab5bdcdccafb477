// A tile of cross-entropy positions: its labels, and the two ways of walking its logits.
//
// By rows, the lanes of a vector are the classes of one position. By planes, they are positions,
// and the classes are walked a few planes at a time.
#pragma once

#include "core/cross_entropy.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"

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
  if (!a.has_adjacent_positions() || !b.has_adjacent_positions() || run < kLanes<Real>)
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
  alignas(64) IndexOf<Real> label[kTile];  // padded to whole vectors with kIgnoredLabel
  alignas(64) Real weight[kTile];
  bool is_weighted;

  void read(const CrossEntropy& problem, int64_t begin, int count) {
    const int classes = problem.classes;
    const uint64_t mask = problem.valid_labels.ignore_mask, bits = problem.valid_labels.ignore_bits;
    visit_integer(problem.target.dtype, [&](auto element) {
      using T = typename decltype(element)::Type;
      gather<T>(problem.target, begin, count, label, [=](T stored) PG_LAMBDA {
        return CrossEntropy::classify(stored, classes, mask, bits);
      });
    });
    const int padded = ceil_div(count, kLanes<Real>) * kLanes<Real>;
    for (int i = count; i < padded; ++i) label[i] = kIgnoredLabel;
    if (const auto* weights = static_cast<const Real*>(problem.weight)) {
      for (int i = 0; i < padded; ++i) weight[i] = weights[greater<IndexOf<Real>>(label[i], 0)];
    }
    is_weighted = problem.weight;
  }

  PG_INLINE Vector<Real> weights_at(int i) const {
    return is_weighted ? load<Vector<Real>>(weight + i) : splat<Vector<Real>>(1);
  }

  PG_INLINE Vector<IndexOf<Real>> at(int i) const { return load<Vector<IndexOf<Real>>>(label + i); }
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

  template <class T>
  PG_INLINE void fetch(int plane, int position) const {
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

  PG_INLINE void fetch(int i) const {
    prefetch(labels_, i * label_bytes_);
    prefetch(labels_, (i + kLanes<Real> / 2) * label_bytes_);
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
