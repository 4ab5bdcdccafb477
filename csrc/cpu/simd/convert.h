// Moves elements of any dtype and stride in and out of vectors and tiles of float or double.
#pragma once

#include "core/layout.h"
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

// tile[i] = convert(element begin + i), where the operand holds T. The compiler vectorises it.
template <class T, class Out, class Convert>
PG_INLINE void gather(const Operand& operand, int64_t begin, int count, Out* __restrict tile,
                      Convert&& convert) {
  const int64_t stride = operand.layout.stride[0];
  operand.layout.for_each_run(
      begin, count, [&](int64_t offset, int64_t done, int64_t length) PG_LAMBDA {
        const char* const run = operand.data + offset;
        if (stride == sizeof(T)) {
          int64_t i = 0;
          if constexpr (sizeof(T) == 2 && !std::is_integral_v<T> && std::is_same_v<Out, float>) {
            for (; i + kLanes<float> <= length; i += kLanes<float>)
              store(tile + done + i, load_vector<T>(run + 2 * i));
          }
          for (; i < length; ++i) tile[done + i] = convert(load<T>(run + i * sizeof(T)));
        } else if (stride == 0) {
          const Out value = convert(load<T>(run));
          for (int64_t i = 0; i < length; ++i) tile[done + i] = value;
        } else {
#pragma GCC unroll 8
          for (int64_t i = 0; i < length; ++i) tile[done + i] = convert(load<T>(run + i * stride));
        }
      });
}

template <class Real>
void read_tile(const Operand& operand, int64_t begin, int count, Real* tile) {
  visit_dtype(operand.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    gather<T>(operand, begin, count, tile,
              [](T value) PG_LAMBDA { return static_cast<Real>(value); });
  });
}

template <class Real>
void write_tile(const Operand& operand, int64_t begin, int count, const Real* tile) {
  visit_float(operand.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    const int64_t stride = operand.layout.stride[0];
    operand.layout.for_each_run(begin, count, [&](int64_t offset, int64_t done, int64_t length) {
      char* const run = operand.data + offset;
      int64_t i = 0;
      if constexpr (std::is_same_v<RealOf<T>, Real>) {
        for (; stride == sizeof(T) && i + kLanes<Real> <= length; i += kLanes<Real>) {
          store_vector<T>(run + i * sizeof(T), load_vector<Real>(tile + done + i));
        }
      }
      for (; i < length; ++i) store(run + i * stride, T(static_cast<RealOf<T>>(tile[done + i])));
    });
  });
}

// Adds up vectors in double, so that a total is as exact as its terms.
template <class Real>
class DoubleSum {
 public:
  PG_INLINE void add(Vector<Real> terms) {
    if constexpr (std::is_same_v<Real, double>) {
      sum_ += terms;
    } else {
      struct Halves {
        Vector<double> low, high;
      };
      const Halves halves =
          bit_cast<Halves>(__builtin_convertvector(terms, Vector<double, kLanes<float>>));
      sum_ += halves.low + halves.high;
    }
  }
  PG_INLINE double total() const { return sum_lanes<double>(sum_); }

 private:
  Vector<double> sum_{};
};

}  // namespace pg::cpu::PG_ISA
