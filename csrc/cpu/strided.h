// Copies between a tensor of any layout and adjacent memory.
#pragma once

#include "core/layout.h"

namespace pg::cpu {

// Both take the elements [begin, begin + count) as they are stored.
void gather(const Operand& from, int64_t begin, int64_t count, char* adjacent);
void scatter(const Operand& to, int64_t begin, int64_t count, const char* adjacent);

// Whether it is better walked run by run where it lies, than copied.
PG_INLINE bool has_long_runs(const Operand& operand, int64_t step) {
  return operand.layout.stride[0] == step &&
         (operand.layout.ndim == 1 || operand.layout.size[0] >= 32);
}

}  // namespace pg::cpu
