// The element types, their bit formats, and dispatch from a run-time dtype to a C++ type.
#pragma once

#include "core/half.h"
#include "core/portable.h"

namespace pg {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

inline constexpr const char* kDTypeNames[] = {"bool",     "uint8",   "uint16", "uint32", "uint64",
                                              "int8",     "int16",   "int32",  "int64",  "float16",
                                              "bfloat16", "float32", "float64"};

struct Format {
  int bytes;
  bool is_signed;
  int mantissa;  // stored fraction bits; 0 for integers

  PG_INLINE constexpr bool is_float() const { return mantissa != 0; }
  PG_INLINE constexpr uint64_t sign_bit() const { return uint64_t{1} << (8 * bytes - 1); }
  PG_INLINE constexpr uint64_t magnitude_bits() const { return sign_bit() - 1; }
  PG_INLINE constexpr uint64_t all_bits() const { return sign_bit() | magnitude_bits(); }
  PG_INLINE constexpr uint64_t fraction_bits() const { return (uint64_t{1} << mantissa) - 1; }
  PG_INLINE constexpr uint64_t infinity() const { return magnitude_bits() & ~fraction_bits(); }
  PG_INLINE constexpr uint64_t bias() const { return magnitude_bits() >> (mantissa + 1); }
};

PG_INLINE constexpr Format format_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return {1, false, 0};
    case DType::kUInt16:
      return {2, false, 0};
    case DType::kUInt32:
      return {4, false, 0};
    case DType::kUInt64:
      return {8, false, 0};
    case DType::kInt8:
      return {1, true, 0};
    case DType::kInt16:
      return {2, true, 0};
    case DType::kInt32:
      return {4, true, 0};
    case DType::kInt64:
      return {8, true, 0};
    case DType::kFloat16:
      return {2, true, 10};
    case DType::kBFloat16:
      return {2, true, 7};
    case DType::kFloat32:
      return {4, true, 23};
    default:
      return {8, true, 52};
  }
}

// Any non-zero byte is true: Pillow's 1-bit images reach NumPy as bytes of 0 and 255.
struct Bool {
  uint8_t byte;
  PG_INLINE operator int() const { return byte != 0; }
};

template <class T, DType kType>
struct Element {
  using Type = T;
  static constexpr DType kDType = kType;
};

PG_ANY_CALLER
template <class Visitor>
PG_INLINE auto visit_integer(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(Element<Bool, DType::kBool>{});
    case DType::kUInt8:
      return visit(Element<uint8_t, DType::kUInt8>{});
    case DType::kUInt16:
      return visit(Element<uint16_t, DType::kUInt16>{});
    case DType::kUInt32:
      return visit(Element<uint32_t, DType::kUInt32>{});
    case DType::kUInt64:
      return visit(Element<uint64_t, DType::kUInt64>{});
    case DType::kInt8:
      return visit(Element<int8_t, DType::kInt8>{});
    case DType::kInt16:
      return visit(Element<int16_t, DType::kInt16>{});
    case DType::kInt32:
      return visit(Element<int32_t, DType::kInt32>{});
    default:
      return visit(Element<int64_t, DType::kInt64>{});
  }
}

PG_ANY_CALLER
template <class Visitor>
PG_INLINE auto visit_float(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(Element<Half, DType::kFloat16>{});
    case DType::kBFloat16:
      return visit(Element<BFloat16, DType::kBFloat16>{});
    case DType::kFloat32:
      return visit(Element<float, DType::kFloat32>{});
    default:
      return visit(Element<double, DType::kFloat64>{});
  }
}

PG_ANY_CALLER
template <class Visitor>
PG_INLINE auto visit_dtype(DType dtype, Visitor&& visit) {
  return dtype >= DType::kFloat16 ? visit_float(dtype, visit) : visit_integer(dtype, visit);
}

template <int kBytes>
using Unsigned = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// The type that arithmetic on T is done in.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

PG_INLINE uint64_t load_bits(const char* address, int bytes) {
  switch (bytes) {
    case 1:
      return load<uint8_t>(address);
    case 2:
      return load<uint16_t>(address);
    case 4:
      return load<uint32_t>(address);
    default:
      return load<uint64_t>(address);
  }
}

// As load_bits, with a bool's byte as 0 or 1.
PG_INLINE uint64_t load_value_bits(const char* address, DType dtype) {
  const uint64_t bits = load_bits(address, format_of(dtype).bytes);
  return dtype == DType::kBool ? bits != 0 : bits;
}

template <class Real>
PG_INLINE Real load_real(const char* address, DType dtype) {
  return visit_dtype(dtype, [&](auto element) PG_LAMBDA {
    return static_cast<Real>(load<typename decltype(element)::Type>(address));
  });
}

// As load_real, with less code, for a dtype that is known to be a float.
template <class Real>
PG_INLINE Real load_float(const char* address, DType dtype) {
  return visit_float(dtype, [&](auto element) PG_LAMBDA {
    return static_cast<Real>(load<typename decltype(element)::Type>(address));
  });
}

template <class Real>
PG_INLINE void store_real(char* address, DType dtype, Real value) {
  visit_float(dtype, [&](auto element) PG_LAMBDA {
    using T = typename decltype(element)::Type;
    store(address, T(static_cast<RealOf<T>>(value)));
  });
}

}  // namespace pg
