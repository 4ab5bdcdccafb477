// Compiler vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <utility>

#include "core/dtype.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pg::cpu::PG_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__x86_64__) && !defined(__AVX512BW__)
inline constexpr bool kShiftsEach16BitLane = false;
#else
inline constexpr bool kShiftsEach16BitLane = true;  // by a count of its own, in one instruction
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::Type;

// Folds the halves of a vector onto each other until one lane is left.
template <class T, int kCount = kLanes<T>, class Combine>
PG_INLINE T reduce_lanes(Vector<T, kCount> lanes, Combine&& combine) {
  if constexpr (kCount == 2) {
    return combine(T(lanes[0]), T(lanes[1]));
  } else {
    struct Halves {
      Vector<T, kCount / 2> low, high;
    };
    const Halves halves = bit_cast<Halves>(lanes);
    return reduce_lanes<T, kCount / 2>(combine(halves.low, halves.high), combine);
  }
}

template <class T>
PG_INLINE T sum_lanes(Vector<T> lanes) {
  return reduce_lanes<T>(lanes, [](auto a, auto b) PG_LAMBDA { return a + b; });
}

template <class T>
PG_INLINE T max_lane(Vector<T> lanes) {
  return reduce_lanes<T>(lanes, [](auto a, auto b) PG_LAMBDA { return greater(a, b); });
}

// The signed integer that a comparison of Reals yields in each lane.
template <class Real>
using IndexOf = std::make_signed_t<Unsigned<sizeof(Real)>>;

template <class T>
PG_INLINE Vector<T> lane_numbers() {
  Vector<T> numbers{};
  PG_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// As store and load, for the first `count` lanes where that is fewer than all.
template <class T>
PG_INLINE void store_lanes(T* address, Vector<T> lanes, int count) {
  if (__builtin_expect(count >= kLanes<T>, true)) return store(address, lanes);
  const Vector<T> spilled = lanes;
  memcpy(address, &spilled, count * sizeof(T));
}

template <class T>
PG_INLINE Vector<T> load_lanes(const T* address, int count) {
  if (__builtin_expect(count >= kLanes<T>, true)) return load<Vector<T>>(address);
  Vector<T> lanes{};
  memcpy(&lanes, address, count * sizeof(T));
  return lanes;
}

template <class Mask>
PG_INLINE bool any_lane(Mask mask) {
  return reduce_lanes<uint64_t>(bit_cast<Vector<uint64_t>>(mask),
                                [](auto a, auto b) PG_LAMBDA { return a | b; });
}

// Computed as an integer, because the address may lie beyond the tensor; a prefetch cannot fault.
PG_INLINE void prefetch(const char* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(address) + ahead), 0, 2);
}

}  // namespace pg::cpu::PG_ISA
