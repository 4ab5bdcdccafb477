// One tensor to be tested, as both back ends receive it.
#pragma once

#include "core/findings.h"
#include "core/layout.h"

namespace pg {

// Walks the tensor in memory order. Broadcast dimensions are visited once.
struct Scan {
  Operand values;
  int64_t count;
  Predicate predicate;
  Layout positions;  // the same walk, in row-major positions
  int64_t first_position;

  PG_INLINE int64_t position(int64_t index) const {
    return first_position + positions.offset(index);
  }
};

// A bool's byte as 0 or 1; other types as they are.
PG_INLINE uint64_t load_value_bits(const char* address, DType dtype) {
  const uint64_t bits = load_bits(address, format_of(dtype).bytes);
  return dtype == DType::kBool ? bits != 0 : bits;
}

}  // namespace pg
