// The 16-bit floats. The conversions take a scalar or a vector: F of floats, U of as many uint32.
#pragma once

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace pg {

template <class F, class U>
PG_INLINE F widen_half(U bits) {
  const U magnitude = bits & 0x7fff;
  const U rebiased = (magnitude << 13) + (112u << 23);
  // A subnormal is built as 2^-14 * (1 + fraction), less 2^-14, so no float32 denormal arises.
  const U subnormal = bit_cast<U>(bit_cast<F>(rebiased + (1u << 23)) - 6.103515625e-05f);
  const U finite = magnitude < 0x400 ? subnormal : rebiased;
  const U result = magnitude >= 0x7c00 ? rebiased + (112u << 23) : finite;
  return bit_cast<F>(result | ((bits & 0x8000) << 16));
}

template <class U, class F>
PG_INLINE U narrow_half(F value) {
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7fffffff;
  // Adding 0.5 leaves the sum in steps of 2^-24, the subnormals' own, rounded by the hardware.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - 0x3f000000;
  const U normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const U finite = magnitude < (113u << 23) ? subnormal : lesser(normal, splat<U>(0x7c00));
  const U result = magnitude > 0x7f800000 ? splat<U>(0x7e00) : finite;
  return result | ((bits >> 16) & 0x8000);
}

template <class U, class F>
PG_INLINE U narrow_bfloat16(F value) {
  const U bits = bit_cast<U>(value);
  const U nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return value == value ? nearest_even : splat<U>(0x7fc0);
}

struct Half {
  uint16_t bits;

  Half() = default;
#ifdef __CUDA_ARCH__
  PG_INLINE explicit Half(float value) : bits(__half_as_ushort(__float2half_rn(value))) {}
  PG_INLINE operator float() const { return __half2float(__ushort_as_half(bits)); }
#else
  PG_INLINE explicit Half(float value) : bits(narrow_half<uint32_t>(value)) {}
  PG_INLINE operator float() const { return widen_half<float>(uint32_t{bits}); }
#endif
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
#ifdef __CUDA_ARCH__
  PG_INLINE explicit BFloat16(float value)
      : bits(__bfloat16_as_ushort(__float2bfloat16_rn(value))) {}
#else
  PG_INLINE explicit BFloat16(float value) : bits(narrow_bfloat16<uint32_t>(value)) {}
#endif
  PG_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace pg
