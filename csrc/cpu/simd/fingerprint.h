// A checksum of the logits at counted positions. The forward pass saves it and the backward pass
// compares it, since NumPy or `.data` can edit logits without autograd's knowledge.
//
// It is the wrapping sum, over the 16-bit halves of every logit, of
//   half * key(class) * key(position) * key(class / kPrintClasses)
// so any walk gives the same value, at two instructions a vector. The keys are odd and scrambled.
#pragma once

#include "cpu/simd/convert.h"

namespace pg::cpu::PG_ISA {

inline constexpr int kPrintClasses = 2048;  // the class keys' period, short enough for the L1 cache

constexpr PG_INLINE uint32_t scrambled(uint32_t number) {
  const uint32_t spread = (number + 1) * 0x9e3779b1u;
  return (spread ^ spread >> 15) * 0x85ebca6bu | 0x10001;
}

template <class Real>
struct ClassKeys {
  static constexpr int kWords = sizeof(Real) / 4;
  static constexpr int kBefore = 16;  // a row's last vector may start in the period before

  alignas(64) uint32_t words[(kBefore + kPrintClasses) * kWords] = {};

  constexpr ClassKeys() {
    for (int i = 0; i < kPrintClasses * kWords; ++i) words[kBefore * kWords + i] = scrambled(i);
  }
  PG_INLINE const uint32_t* at(int c) const { return words + (kBefore + c) * kWords; }
};

template <class Real>
inline constexpr ClassKeys<Real> kClassKeys;

// In each word, the sum of the products of its two signed halves.
PG_INLINE Words multiply_halves(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto high = [](Words words) { return Words(Vector<int32_t>(words) >> 16); };
  return high(a) * high(b) + high(a << 16) * high(b << 16);
#endif
}

// Takes a scalar or a vector. Not affine, or equal edits of 2^k positions would cancel.
template <class U>
PG_INLINE U position_key(U position) {
  const U spread = position * 0x9e3779b1u;
  return (spread ^ spread >> 15) | 1;
}

struct Print {
  Words sums{};
  uint32_t key;
};

// Of up to kPrintClasses classes of one position, from `first_class` on.
template <class Real>
class RowPrint : public Print {
 public:
  PG_INLINE RowPrint(int64_t position, int first_class) : first_class_(first_class) {
    key = position_key(uint32_t(position)) * scrambled(first_class / kPrintClasses);
  }

  PG_INLINE void add(Vector<Real> logits, int c) {
    sums += multiply_halves(Words(logits), load<Words>(kClassKeys<Real>.at(c - first_class_)));
  }

 private:
  int first_class_;
};

// Of kSize classes, for one vector of positions after another.
template <class Real, int kSize>
class PlanesPrint : public Print {
  using Bits = Unsigned<sizeof(Real)>;

 public:
  PG_INLINE PlanesPrint(int64_t first_position, int first_class)
      : positions_(lane_numbers<uint32_t>() / ClassKeys<Real>::kWords + uint32_t(first_position)) {
    key = scrambled(first_class / kPrintClasses);
    PG_UNROLL
    for (int plane = 0; plane < kSize; ++plane) {
      const Bits class_key = load<Bits>(kClassKeys<Real>.at(first_class % kPrintClasses + plane));
      class_keys_[plane] = Words(splat<Vector<Bits>>(class_key));
    }
  }

  template <class Mask>
  PG_INLINE void add_next(const Vector<Real> (&logits)[kSize], Mask counted) {
    Words of_classes{};
    PG_UNROLL
    for (int plane = 0; plane < kSize; ++plane)
      of_classes += multiply_halves(Words(logits[plane]), class_keys_[plane]);
    sums += (of_classes & Words(counted)) * position_key(positions_);
    positions_ += kLanes<Real>;
  }

 private:
  Words positions_;
  Words class_keys_[kSize];
};

class Fingerprint {
 public:
  PG_INLINE void add(const Print& print) { sums_ += print.sums * print.key; }
  PG_INLINE uint32_t value() const { return sum_lanes<uint32_t>(sums_); }

 private:
  Words sums_{};
};

}  // namespace pg::cpu::PG_ISA
