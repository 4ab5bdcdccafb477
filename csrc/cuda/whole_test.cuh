// A Predicate for whole floats, as comparisons of floats. On the bits it would take more integer
// instructions than a card issues while its memory delivers them. Nothing here flushes denormals.
#pragma once

#include "core/predicate.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

// T is no wider than float.
template <class T>
class WholeTest {
 public:
  __device__ __forceinline__ explicit WholeTest(const Predicate& predicate) {
    const Interval &positive = predicate.valid[0], &negative = predicate.valid[1];
    const auto nearest = [](const Interval& side) {
      return side.count ? value_of(side.first) : NAN;
    };
    const auto farthest = [](const Interval& side) {
      return value_of(side.first + side.count - 1);
    };
    low_ = negative.count ? farthest(negative) : nearest(positive);
    high_ = positive.count ? farthest(positive) : nearest(negative);
    ignored_ = predicate.ignore_mask ? value_of(predicate.ignore_bits) : NAN;
  }

  __device__ __forceinline__ bool rejects(uint32_t bits) const {
    const float value = value_of(bits);
    return !(((value >= low_) & (value <= high_) & (truncf(value) == value)) | (value == ignored_));
  }

 private:
  static __device__ __forceinline__ float value_of(Unsigned<sizeof(T)> bits) {
    return bit_cast<T>(bits);
  }

  float low_, high_, ignored_;
};

}  // namespace pg::cuda
