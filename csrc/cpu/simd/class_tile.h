// A tile of cross-entropy positions: its labels, and the two ways of walking its logits.
//
// By rows, the lanes of a vector are the classes of one position. By planes, they are positions,
// and the classes are walked a few planes at a time.
#pragma once

#include "core/cross_entropy.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"

namespace pg::cpu::PG_ISA {

inline constexpr int kTile = 1024;  // positions; their running state stays in the L1 cache
inline constexpr int kPlanes = 8;   // walked together, for one rescale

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
  if (a.has_adjacent_classes() && b.has_adjacent_classes() && classes >= kLanes<Real>)
    return {Walk::kRows, count};
  const int64_t run = lesser(a.rows.layout.size[0], b.rows.layout.size[0]);
  if (!a.has_adjacent_positions() || !b.has_adjacent_positions() || run < kLanes<Real>)
    return {Walk::kStagedPlanes, count};
  const int in_run = lesser<int64_t>(count, run - begin % run);
  if (in_run < kLanes<Real>) return {Walk::kStagedPlanes, in_run};
  return {Walk::kPlanes, in_run / kLanes<Real> * kLanes<Real>};
}

template <class Real>
struct Labels {
  alignas(64) IndexOf<Real> label[kTile];  // padded to whole vectors with kIgnoredLabel
  alignas(64) Real weight[kTile];
  bool any_counted, any_bad;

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
    Vector<IndexOf<Real>> counted{}, bad{};
    for (int i = 0; i < padded; i += kLanes<Real>) {
      counted |= at(i) >= 0;
      bad |= at(i) == kBadLabel;
      store(weight + i, splat<Vector<Real>>(1));
    }
    any_counted = any_lane(counted);
    any_bad = any_lane(bad);
    if (const auto* weights = static_cast<const Real*>(problem.weight)) {
      for (int i = 0; i < count; ++i) weight[i] = weights[greater<IndexOf<Real>>(label[i], 0)];
    }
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
};

// Gives planes of adjacent positions to any layout, by copying a few classes at a time.
template <class T>
class Stage {
 public:
  PG_INLINE Planes planes() { return {reinterpret_cast<char*>(buffer_), sizeof(buffer_[0])}; }

  template <int kSize>
  Planes fill(const ClassScores& scores, int first_class, int64_t begin, int count) {
    const int64_t stride = scores.class_stride;
    for (int plane = 0; plane < kSize; ++plane)
      memset(&buffer_[plane][count], 0, kLanes<RealOf<T>> * sizeof(T));
    for_each_row(scores, begin, count, [&](int i, const char* row) PG_LAMBDA {
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        buffer_[plane][i] = load<Bits>(row + (first_class + plane) * stride);
    });
    return planes();
  }

  template <int kSize>
  void drain(const ClassScores& scores, int first_class, int64_t begin, int count) const {
    const int64_t stride = scores.class_stride;
    for_each_row(scores, begin, count, [&](int i, char* row) PG_LAMBDA {
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        store(row + (first_class + plane) * stride, buffer_[plane][i]);
    });
  }

 private:
  using Bits = Unsigned<sizeof(T)>;
  // The padding takes a last partial vector, and keeps the planes out of each other's cache sets.
  alignas(64) Bits buffer_[kPlanes][kTile + 64 / sizeof(T)];
};

PG_INLINE Planes planes_of(const ClassScores& scores, int first_class, int64_t begin) {
  return {scores.rows.at(begin) + first_class * scores.class_stride, scores.class_stride};
}

template <class Real>
PG_INLINE Vector<Real> class_weights(const CrossEntropy& problem, int first_class) {
  return problem.weight ? load_vector<Real>(static_cast<const Real*>(problem.weight) + first_class)
                        : splat<Vector<Real>>(1);
}

}  // namespace pg::cpu::PG_ISA
