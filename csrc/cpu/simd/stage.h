// Gives planes of adjacent positions to any layout, by copying a few classes at a time.
#pragma once

#include "cpu/simd/class_tile.h"

namespace pg::cpu::PG_ISA {

// It holds kBytes-wide elements of `size` classes, a power of two up to kPlanes.
template <int kBytes>
class Stage {
  using Bits = Unsigned<kBytes>;

 public:
  // A tile's planes: where they lie, or their copy in here.
  PG_INLINE Planes planes_for(TilePlan plan, const ClassScores& scores, int first_class, int size,
                              int64_t begin) {
    return plan.walk == Walk::kPlanes ? planes_of(scores, first_class, begin)
                                      : fill(scores, first_class, size, begin, plan.count);
  }

  void drain(const ClassScores& scores, int first_class, int size, int64_t begin, int count);

 private:
  Planes fill(const ClassScores& scores, int first_class, int size, int64_t begin, int count);
  template <int kSize>
  void split(const Bits* __restrict rows, int count);
  template <int kSize>
  void join(Bits* __restrict rows, int count) const;

  // The padding takes a last partial vector, and keeps the planes out of each other's cache sets.
  alignas(64) Bits planes_[kPlanes][kStagedTile + 64 / kBytes];
  alignas(64) Bits rows_[kPlanes * kStagedTile];
};

}  // namespace pg::cpu::PG_ISA
