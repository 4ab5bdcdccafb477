// The functions of core/loss.h on the card's special function unit. Doubles use CUDA's library.
#pragma once

#include "core/loss.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

struct DeviceMath : ScalarMath {
  using ScalarMath::divide;
  using ScalarMath::exp_nonpositive;
  using ScalarMath::log1p;
  using ScalarMath::log_of_small;

  // The error grows with |x|, as does the rounding of x itself. What would be denormal is 0.
  static __device__ __forceinline__ float exp_nonpositive(float x) {
    return rough_exp2(x * 1.4426950408889634f);
  }
  // The unit's logarithm loses its relative accuracy only near 1.
  static __device__ __forceinline__ float log_of_small(float x) {
    return rough_log2(x) * 0.6931471805599453f;
  }
  static __device__ __forceinline__ float log1p(float y) {
    return log1p_series<float>(y, divide(y, 2 + y));
  }
  static __device__ __forceinline__ float divide(float a, float b) {
    return a * rough_reciprocal(b);
  }
};

}  // namespace pg::cuda
