// Moves floats of any width in and out of vectors of float or double.
#pragma once

#include "cpu/simd/vector.h"

namespace pg::cpu::PG_ISA {

using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t, kLanes<float>>;

PG_INLINE Words widen(HalfWords bits) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

PG_INLINE HalfWords narrow(Words bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return HalfWords(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)),
                                    _mm256_extracti128_si256(__m256i(bits), 1)));
#else
  return __builtin_convertvector(bits, HalfWords);
#endif
}

template <class T>
PG_INLINE Vector<RealOf<T>> load_vector(const void* address) {
  using V = Vector<RealOf<T>>;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return V(widen(load<HalfWords>(address)) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(-1, load<__m256i>(address));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(address));
#else
    return widen_half<V>(widen(load<HalfWords>(address)));
#endif
  } else {
    return load<V>(address);
  }
}

template <class T>
PG_INLINE void store_vector(void* address, Vector<RealOf<T>> values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store(address, narrow(narrow_bfloat16<Words>(values)));
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    store(address, _mm512_maskz_cvtps_ph(-1, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store(address, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    store(address, narrow(narrow_half<Words>(values)));
#endif
  } else {
    store(address, values);
  }
}

// As store_vector, for values that are not exact anyway, so that a tie may round away from zero.
// For bfloat16 that is half the work: add half a step, and cut.
template <class T>
PG_INLINE void store_inexact(void* address, Vector<RealOf<T>> values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words bits = Words(values + Vector<float>(Words(values) & 0xff800000) * 0x1p-8f);
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i halves =
        _mm256_shuffle_epi8(__m256i(bits), _mm256_set1_epi64x(0x0f0e0b0a07060302));
    store(address, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)));
#else
    store(address, narrow(bits >> 16));
#endif
  } else {
    store_vector<T>(address, values);
  }
}

// Adds up vectors in double, so that a total is as exact as its terms.
template <class Real>
class DoubleSum {
 public:
  PG_INLINE void add(Vector<Real> terms) {
    if constexpr (std::is_same_v<Real, double>) {
      const Vector<double> sum = sum_ + terms;
      lost_ += (sum_ - sum) + terms;
      sum_ = sum;
    } else {
      struct Halves {
        Vector<double> low, high;
      };
      const Halves halves =
          bit_cast<Halves>(__builtin_convertvector(terms, Vector<double, kLanes<float>>));
      sum_ += halves.low + halves.high;
    }
  }
  PG_INLINE double total() const {
    return sum_lanes<double>(sum_ + (lost_ - lost_ == 0 ? lost_ : Vector<double>{}));
  }

 private:
  Vector<double> sum_{};
  Vector<double> lost_{};  // to rounding, with double terms; not finite beside an Inf
};

}  // namespace pg::cpu::PG_ISA
