// Gives planes of adjacent positions to any layout, by copying a few classes at a time.
#pragma once

#include "cpu/simd/class_tile.h"

namespace pg::cpu::PG_ISA {

template <class T>
class Stage {
  using Bits = Unsigned<sizeof(T)>;

 public:
  template <int kSize>
  Planes fill(const ClassScores& scores, int first_class, int64_t begin, int count) {
    const int64_t stride = scores.class_stride;
    for (int plane = 0; plane < kSize; ++plane)
      memset(&planes_[plane][count], 0, kLanes<RealOf<T>> * sizeof(T));
    if (scores.is_row_major(kSize)) {
      split<kSize>(reinterpret_cast<const Bits*>(scores.rows.at(begin)) + first_class, count);
    } else if (scores.has_adjacent_classes()) {
      for_each_row(scores, begin, count, [&](int i, const char* row) PG_LAMBDA {
        memcpy(rows_ + i * kSize, row + first_class * sizeof(T), kSize * sizeof(T));
      });
      split<kSize>(rows_, count);
    } else {
      for_each_row(scores, begin, count, [&](int i, const char* row) PG_LAMBDA {
        PG_UNROLL
        for (int plane = 0; plane < kSize; ++plane)
          planes_[plane][i] = load<Bits>(row + (first_class + plane) * stride);
      });
    }
    return {reinterpret_cast<char*>(planes_), sizeof(planes_[0])};
  }

  template <int kSize>
  void drain(const ClassScores& scores, int first_class, int64_t begin, int count) {
    const int64_t stride = scores.class_stride;
    if (scores.is_row_major(kSize)) {
      join<kSize>(reinterpret_cast<Bits*>(scores.rows.at(begin)) + first_class, count);
    } else if (scores.has_adjacent_classes()) {
      join<kSize>(rows_, count);
      for_each_row(scores, begin, count, [&](int i, char* row) PG_LAMBDA {
        memcpy(row + first_class * sizeof(T), rows_ + i * kSize, kSize * sizeof(T));
      });
    } else {
      for_each_row(scores, begin, count, [&](int i, char* row) PG_LAMBDA {
        PG_UNROLL
        for (int plane = 0; plane < kSize; ++plane)
          store(row + (first_class + plane) * stride, planes_[plane][i]);
      });
    }
  }

 private:
  // With a constant row length, the compiler turns these two into vector shuffles.
  template <int kSize>
  __attribute__((noinline)) void split(const Bits* __restrict rows, int count) {
    for (int64_t i = 0; i < count; ++i) {
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        planes_[plane][i] = load<Bits>(rows + i * kSize + plane);
    }
  }

  template <int kSize>
  __attribute__((noinline)) void join(Bits* __restrict rows, int count) const {
    for (int64_t i = 0; i < count; ++i) {
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane)
        store(rows + i * kSize + plane, planes_[plane][i]);
    }
  }

  // The padding takes a last partial vector, and keeps the planes out of each other's cache sets.
  alignas(64) Bits planes_[kPlanes][kStagedTile + 64 / sizeof(T)];
  alignas(64) Bits rows_[kPlanes * kStagedTile];
};

}  // namespace pg::cpu::PG_ISA
