// Moves the elements [begin, begin + count) of any dtype and layout in and out of a small array.
#pragma once

#include "core/layout.h"
#include "core/predicate.h"

namespace pg::cpu::PG_ISA {

// Real is float or double.
template <class Real>
void read_tile(const Operand& operand, int64_t begin, int count, Real* tile);
template <class Real>
void write_tile(const Operand& operand, int64_t begin, int count, const Real* tile);

struct LabelRule {
  int classes;
  const Predicate& valid;
  double ignored_value;  // of labels that are stored as floats
};

// Each becomes a class, kIgnoredLabel or kBadLabel.
void read_labels(const Operand& target, int64_t begin, int count, const LabelRule& rule,
                 int32_t* labels);

}  // namespace pg::cpu::PG_ISA
