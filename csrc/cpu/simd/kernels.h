// What each instruction set provides. A kernel works through [begin, begin + count) on one thread.
#pragma once

#include "core/binary_cross_entropy.h"
#include "core/cross_entropy.h"
#include "core/scan.h"

namespace pg::cpu {

using RejectsAny = bool(const Scan&, int64_t begin, int64_t count);
template <class Loss>
using Forward = Totals(const Loss&, int64_t begin, int64_t count);
template <class Loss, class Gradient, class Result = void>
using Backward = Result(const Loss&, const Gradient&, int64_t begin, int64_t count);

struct Kernels {
  RejectsAny* rejects_any;
  Forward<CrossEntropy>* cross_entropy_forward;
  Backward<CrossEntropy, ClassScores, uint32_t>* cross_entropy_backward;  // gives a fingerprint
  Forward<BinaryCrossEntropy>* binary_cross_entropy_forward;
  Backward<BinaryCrossEntropy, Operand>* binary_cross_entropy_backward;
};

#ifdef PG_ISA
namespace PG_ISA {

RejectsAny rejects_any;
Forward<CrossEntropy> cross_entropy_forward;
Backward<CrossEntropy, ClassScores, uint32_t> cross_entropy_backward;
Forward<BinaryCrossEntropy> binary_cross_entropy_forward;
Backward<BinaryCrossEntropy, Operand> binary_cross_entropy_backward;

}  // namespace PG_ISA
#endif

}  // namespace pg::cpu
