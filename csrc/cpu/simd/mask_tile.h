// The Tile of core/heads.h on the CPU, and the run of a mask that tiles are cut from.
#pragma once

#include <cstdlib>

#include "core/heads.h"
#include "cpu/simd/fingerprint.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tiles.h"

namespace pg::cpu::PG_ISA {

// Zeroed. Not a std::vector, whose code the linker may share with a narrower instruction set.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) {
    if (count == 0) return;
    const size_t bytes = ceil_div(count * sizeof(T), 64) * 64;
    data_ = static_cast<T*>(std::aligned_alloc(64, bytes));
    if (!data_) std::abort();  // nothing may be thrown across OpenMP's threads
    memset(static_cast<void*>(data_), 0, bytes);
  }
  ~Buffer() { std::free(data_); }
  Buffer(const Buffer&) = delete;

  PG_INLINE operator T*() const { return data_; }

 private:
  T* data_ = nullptr;
};

template <class Real>
inline constexpr int kTilePositions = kSlots * kLanes<Real>;

// Room for `count` values and a tile more, which also keeps rows out of each other's cache sets.
template <class Real>
PG_INLINE int64_t padded(int64_t count) {
  return ceil_div(count, kTilePositions<Real>) * kTilePositions<Real> + kLanes<Real>;
}

template <class Real>
PG_INLINE Slots<Vector<Real>> load_slots(const Real* values) {
  Slots<Vector<Real>> slots;
  PG_EACH_SLOT(k) slots[k] = load<Vector<Real>>(values + k * kLanes<Real>);
  return slots;
}

template <class Real>
PG_INLINE void store_slots(Real* values, const Slots<Vector<Real>>& slots) {
  PG_EACH_SLOT(k) store(values + k * kLanes<Real>, slots[k]);
}

// A tile of the next run, which is fetched a little with each class.
struct TileAhead {
  const char* first = nullptr;
  int64_t class_stride = 0, slot_stride = 0;

  PG_INLINE void fetch(int c) const {
    if (!first) return;
    PG_EACH_SLOT(k) prefetch(first, c * class_stride + k * slot_stride);
  }

  // As an integer, because the address may lie beyond the tensor.
  PG_INLINE TileAhead after(int slots) const {
    return {reinterpret_cast<const char*>(uintptr_t(first) + slots * slot_stride), class_stride,
            slot_stride};
  }
};

template <class RealType>
struct MaskTile {
  using Real = RealType;
  using V = Vector<Real>;
  using Bits = Vector<Unsigned<sizeof(Real)>>;
  using Math = std::conditional_t<sizeof(Real) == 4, QuickMath, VectorMath<Real>>;
  static constexpr int kGroup = 2;

  Slots<V> label, weight;
  Slots<V> values;  // the loss, or in the backward pass its gradient
  Real* planes;     // the logits, which their gradient overwrites
  const Real* dense;
  int64_t stride;  // of both, from class to class
  ClassSums<V>* sums;
  TileAhead next_logits, next_targets;

  template <bool kFirst>
  PG_INLINE Slots<V> logits(int c) const {
    if (kFirst) next_logits.fetch(c);
    return load_slots(planes + c * stride);
  }
  PG_INLINE Slots<V> targets(int c) const {
    next_targets.fetch(c);
    return load_slots(dense + c * stride);
  }
  PG_INLINE void write(int c, const Slots<V>& gradient) const {
    store_slots(planes + c * stride, gradient);
  }
  PG_INLINE void add_sums(int c, const ClassSums<V>& more) const {
    PG_UNROLL
    for (int which = 0; which < kSums; ++which) sums[c].at[which] += more.at[which];
  }
};

// Consecutive positions of a mask. What follows the last, to the end of a tile, is ignored.
template <class Real>
struct MaskRun {
  const Segmentation& problem;
  const int64_t stride;
  Buffer<Real> label, weight, values, dense;

  MaskRun(const Segmentation& problem, int most)
      : problem(problem),
        stride(padded<Real>(most)),
        label(stride),
        weight(stride),
        values(stride),
        dense(problem.is_dense ? stride * problem.classes : 0) {
    for (int i = 0; i < stride; ++i) weight[i] = 1;
  }

  bool is_reduced() const { return problem.loss.reduction != Reduction::kNone; }

  void read(int64_t begin, int count) {
    for (int i = count; i < padded<Real>(count); ++i) label[i] = kIgnoredLabel;
    if (problem.is_dense) {
      memset(label, 0, count * sizeof(Real));
      Operand plane = problem.target;
      for (int c = 0; c < problem.classes; ++c, plane.data += problem.target_class_stride)
        read_tile<Real>(plane, begin, count, dense + c * stride);
      return;
    }
    read_labels(problem.target, begin, count,
                {problem.classes, problem.valid_labels, problem.ignored_value}, classified_);
    for (int i = 0; i < count; ++i) label[i] = classified_[i];
    if (const auto* weights = static_cast<const Real*>(problem.weight)) {
      for (int i = 0; i < count; ++i) weight[i] = weights[greater(classified_[i], 0)];
    }
  }

 private:
  Buffer<int32_t> classified_{stride};
};

// Copies consecutive logits of one class, with zeros to the end of a vector. Every logit goes
// through here once in each pass, in the same runs, so this is where the fingerprint is taken.
template <class Real>
void stage_logits(const ClassScores& logits, int c, int64_t begin, int count, Real* plane,
                  Fingerprint& fingerprint) {
  store(plane + count / kLanes<Real> * kLanes<Real>, Vector<Real>{});
  read_tile(logits.plane(c), begin, count, plane);
  for (int first = 0; first < count; first += kPrintClasses) {
    RowPrint<Real> print(begin + first + c * int64_t{0x9e3779b1}, 0);
    for (int i = 0; i < lesser(count - first, kPrintClasses); i += kLanes<Real>)
      print.add(load<Vector<Real>>(plane + first + i), i);
    fingerprint.add(print);
  }
}

}  // namespace pg::cpu::PG_ISA
