// exp and log on vectors of float or double, good to about one unit in the last place.
#pragma once

#include "core/loss.h"
#include "cpu/simd/vector.h"

namespace pg::cpu::PG_ISA {

template <class Real>
class VectorMath {
  using V = Vector<Real>;
  using Bits = Vector<Unsigned<sizeof(Real)>>;
  static constexpr bool kIsFloat = sizeof(Real) == 4;
  static constexpr Format kFormat = format_of(kIsFloat ? DType::kFloat32 : DType::kFloat64);
  // ln 2 in two parts; the first times any exponent is exact.
  static constexpr Real kLn2High = kIsFloat ? 0x1.62ep-1 : 0x1.62e42fep-1;
  static constexpr Real kLn2Low = kIsFloat ? 3.1946184945309415e-05 : 1.8206359985041462e-09;
  // Adding this leaves a small number's nearest integer in the low bits.
  static constexpr Real kRounder = 1.5 * double(uint64_t{1} << kFormat.mantissa);

 protected:
  static constexpr Real kShifter = kRounder + kFormat.bias();
  // 2^n, from n + kShifter.
  static PG_INLINE V power_of_two(V shifted) {
    return bit_cast<V>(bit_cast<Bits>(shifted) << kFormat.mantissa);
  }

 public:
  // exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2. NaN stays NaN; what would be denormal is 0.
  static PG_INLINE V exp_nonpositive(V x) {
    const V shifted = x * Real(1.4426950408889634) + kShifter;
    const V n = shifted - kShifter;
    const V r = (x - n * kLn2High) - n * kLn2Low;
    constexpr int kDegree = kIsFloat ? 7 : 13;
    V series = splat<V>(inverse_factorial(kDegree));
    PG_UNROLL
    for (int power = kDegree - 1; power >= 0; --power)
      series = series * r + Real(inverse_factorial(power));
    const V result = series * power_of_two(shifted);
    return x < Real(kIsFloat ? -87.3 : -708.3) ? V{} : result;
  }

  // For finite x >= 0. log(0) is below -100 rather than -inf.
  static PG_INLINE V log(V x) {
    const auto tiny = x < Real(0x1p-100);
    const V scaled = bit_cast<V>(bit_cast<Bits>(tiny ? x * Real(0x1p64) : x) &
                                 splat<Bits>(kFormat.magnitude_bits()));
    const Split split = split_of(scaled);
    return log_of(split.fraction, tiny ? split.exponent - 64 : split.exponent);
  }

  // NaN stays NaN. Given a constant floor, GCC would compare and blend.
  static PG_INLINE V at_least(V floor, V x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kIsFloat) return _mm256_max_ps(floor, x);
#endif
    return greater(floor, x);
  }
  static PG_INLINE V log_of_small(V x) { return log(x); }
  static PG_INLINE V log1p(V y) { return log1p_series<Real>(y, y / (2 + y)); }
  static PG_INLINE V divide(V a, V b) { return a / b; }

 private:
  static constexpr PG_INLINE double inverse_factorial(int n) {
    double product = 1;
    for (int factor = 2; factor <= n; ++factor) product *= factor;
    return 1 / product;
  }

  struct Split {  // (1 + fraction) * 2^exponent, with 1 + fraction between sqrt(1/2) and sqrt(2)
    V fraction, exponent;
  };

  static PG_INLINE Split split_of(V x) {
    const Bits root_half = bit_cast<Bits>(splat<V>(0.7071067811865476));
    const Bits moved = bit_cast<Bits>(x) + (bit_cast<Bits>(splat<V>(1)) - root_half);
    const V exponent =
        bit_cast<V>((moved >> kFormat.mantissa) + bit_cast<Bits>(splat<V>(kRounder)));
    return {bit_cast<V>((moved & splat<Bits>(kFormat.fraction_bits())) + root_half) - 1,
            exponent - kShifter};
  }

  static PG_INLINE V log_of(V f, V exponent) {
    constexpr int kTerms = kIsFloat ? 4 : 10;  // enough for so narrow a range
    return exponent * kLn2High + (log1p_series<Real, kTerms>(f, f / (2 + f)) + exponent * kLn2Low);
  }
};

// An exp with half the work. It errs by 2e-7, and by a rounding of x besides.
struct QuickMath : VectorMath<float> {
  static PG_INLINE Vector<float> exp_nonpositive(Vector<float> x) {
    constexpr float kLog2E = 1.4426950408889634f;
#if defined(__AVX512F__)
    const Vector<float> power = x * kLog2E;
    const Vector<float> r =
        _mm512_maskz_reduce_ps(-1, power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    // The mask keeps out denormals, which some processors take a hundred cycles over.
    return _mm512_maskz_scalef_ps(
        _mm512_cmp_ps_mask(power, splat<Vector<float>>(-125), _CMP_NLT_UQ), exp2_near_zero(r),
        power - r);
#else
    // At this floor, the bits of the power of two are those of 0.
    x = at_least(splat<Vector<float>>(-127 / kLog2E), x);
    const Vector<float> shifted = x * kLog2E + kShifter;
    return exp2_near_zero(x * kLog2E - (shifted - kShifter)) * power_of_two(shifted);
#endif
  }

 private:
  // The minimax polynomial on [-1/2, 1/2] that is exactly 1 at 0.
  static PG_INLINE Vector<float> exp2_near_zero(Vector<float> r) {
    constexpr float kCoefficients[] = {0.001326473f, 0.009671513f, 0.055507336f,
                                       0.24022242f,  0.693147f,    1.0f};
    Vector<float> series = splat<Vector<float>>(kCoefficients[0]);
    PG_UNROLL
    for (int i = 1; i < 6; ++i) series = series * r + kCoefficients[i];
    return series;
  }
};

}  // namespace pg::cpu::PG_ISA
