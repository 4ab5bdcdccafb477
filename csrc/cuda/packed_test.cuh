// A Predicate on the two or four narrow elements of a 32-bit word at once. Tested one by one, they
// would take more integer instructions than a card issues while its memory delivers them.
#pragma once

#include "core/predicate.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

// It serves the usual predicates: one interval and at most one more value (ignore_index, or -0.0),
// or an interval of magnitudes. A lane's top bit is handled apart, so that no carry leaves the
// lane.
template <int kBytes>
class PackedTest {
  static constexpr uint32_t kOnes = kBytes == 1 ? 0x01010101 : 0x00010001;
  static constexpr uint32_t kTop = 1 << (8 * kBytes - 1);
  static constexpr uint32_t kTops = kTop * kOnes, kLows = ~kTops;

 public:
  __device__ __forceinline__ explicit PackedTest(const Predicate& predicate) {
    const Interval &range = predicate.valid[0], &other = predicate.valid[1];
    const bool ignores_sign = range.first == 0 && other.first == kTop && other.count == range.count;
    applies_ = range.count != 0 && (ignores_sign || other.count <= 1);
    kept_bits_ = ignores_sign ? kLows : ~0u;
    less_first_ = uint32_t(-range.first) % (2 * kTop) * kOnes;
    less_count_ = uint32_t(-range.count) % (2 * kTop) * kOnes;
    other_ = uint32_t(other.first) * kOnes;
    has_other_ = !ignores_sign && other.count == 1;
  }

  __device__ __forceinline__ bool applies() const { return applies_; }

  template <int kWords>
  __device__ __forceinline__ uint32_t rejects(const uint32_t (&words)[kWords]) const {
    uint32_t rejected = 0;
    if (less_first_ != 0) {
      PG_UNROLL
      for (const uint32_t word : words)
        rejected |= reaches_count(less_first(word)) & (has_other_ ? differs(word) : ~0u);
    } else if (has_other_) {
      PG_UNROLL
      for (const uint32_t word : words) rejected |= reaches_count(word) & differs(word);
    } else {
      PG_UNROLL
      for (const uint32_t word : words) rejected |= reaches_count(word & kept_bits_);
    }
    return rejected & kTops;
  }

 private:
  __device__ __forceinline__ uint32_t less_first(uint32_t word) const {
    return ((word & kLows) + (less_first_ & kLows)) ^ ((word ^ less_first_) & kTops);
  }

  // These two answer in each lane's top bit. x >= count exactly when x + -count carries out.
  __device__ __forceinline__ uint32_t reaches_count(uint32_t word) const {
    const uint32_t carry = (word & kLows) + (less_count_ & kLows);
    return (word & less_count_) | ((word | less_count_) & carry);
  }

  __device__ __forceinline__ uint32_t differs(uint32_t word) const {
    return (((word ^ other_) & kLows) + kLows) | (word ^ other_);
  }

  bool applies_, has_other_;
  uint32_t kept_bits_, less_first_, less_count_, other_;
};

}  // namespace pg::cuda
