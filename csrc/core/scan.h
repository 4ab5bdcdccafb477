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

}  // namespace pg
