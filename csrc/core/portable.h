// What lets one source serve CUDA threads, CPU scalars and CPU vectors.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

// Shared code is always inlined: the linker keeps one copy of an out-of-line function, and it
// could pick the one that was compiled for AVX-512.
#ifdef __CUDACC__
#define PG_INLINE __host__ __device__ __forceinline__
#define PG_ANY_CALLER _Pragma("nv_exec_check_disable")  // takes host-only or device-only lambdas
#else
#define PG_ANY_CALLER
#define PG_INLINE inline __attribute__((always_inline))
#endif
#define PG_HOST_INLINE inline __attribute__((always_inline))
#define PG_NO_INLINE __attribute__((noinline))
#define PG_LAMBDA __attribute__((always_inline))

#ifdef __CUDA_ARCH__
#define PG_UNROLL _Pragma("unroll")
#define PG_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define PG_UNROLL
#define PG_NO_UNROLL
#else
#define PG_UNROLL _Pragma("GCC unroll 16")
#define PG_NO_UNROLL
#endif

namespace pg {

template <class To, class From>
PG_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Host memory may be unaligned (NumPy records); device memory must not be.
template <class T>
PG_INLINE T load(const void* address) {
#if defined(__CUDA_ARCH__) || defined(PG_EMULATED_DEVICE)
  return *static_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <class T>
PG_INLINE void store(void* address, const T& value) {
#if defined(__CUDA_ARCH__) || defined(PG_EMULATED_DEVICE)
  *static_cast<T*>(address) = value;
#else
  memcpy(address, &value, sizeof(T));
#endif
}

// `value` in every lane of V, which is a scalar or a compiler vector.
template <class V, class Scalar>
PG_INLINE V splat(Scalar value) {
  if constexpr (std::is_arithmetic_v<V>) {
    return static_cast<V>(value);
  } else {
    return static_cast<std::decay_t<decltype(V{}[0])>>(value) - V{};
  }
}

// Both return `b` when either side is NaN.
template <class V>
PG_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
PG_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

PG_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// 64-bit division is a long subroutine on a GPU.
PG_INLINE int64_t divide_nonnegative(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

}  // namespace pg
