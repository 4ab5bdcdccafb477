// What each instruction set provides. A kernel works through [begin, begin + count) on one thread.
#pragma once

#include "core/pointwise.h"
#include "core/scan.h"
#include "core/segmentation.h"

namespace pg::cpu {

using RejectsAny = bool(const Scan&, int64_t begin, int64_t count);

// Floats that are valid, fractional and not ignored add only a count and their extent to findings.
// Sift gives that extent, and puts the indices of all others in `rest`.
struct Sifted {
  Extent<int64_t> keys;
  int rest_count;
};
using Sift = Sifted(const Scan&, const char* adjacent, int count, int* rest);

template <class Loss>
using Forward = Totals(const Loss&, int64_t begin, int64_t count);
template <class Loss, class Gradient, class Result = void>
using Backward = Result(const Loss&, const Gradient&, int64_t begin, int64_t count);

// A range of one item's positions or, with a resize, of the cells along its band axis.
struct MaskTask {
  int item;
  int64_t first, end;
};

// All are added to: the sums as (classes, kSums), the counts as (classes, classes).
struct MaskResults {
  double* sums;
  int64_t* counts;
  const ClassScores* gradient;  // the early one, or null
};

using MaskForward = Totals(const Segmentation&, MaskTask, MaskResults);
using MaskBackward = uint32_t(const Segmentation&, const ClassScores&, MaskTask);

struct Kernels {
  RejectsAny* rejects_any;
  Sift* sift;
  Forward<CrossEntropy>* cross_entropy_forward;
  Backward<CrossEntropy, ClassScores, uint32_t>* cross_entropy_backward;  // gives a fingerprint
  Forward<CrossEntropy>* two_classes_forward;  // saves nothing for a position
  Backward<CrossEntropy, ClassScores, uint32_t>* two_classes_backward;
  Forward<Pointwise>* pointwise_forward;
  Backward<Pointwise, Operand>* pointwise_backward;
  MaskForward* segmentation_forward;
  MaskBackward* segmentation_backward;
};

#ifdef PG_ISA
namespace PG_ISA {

RejectsAny rejects_any;
Sift sift;
Forward<CrossEntropy> cross_entropy_forward, two_classes_forward;
Backward<CrossEntropy, ClassScores, uint32_t> cross_entropy_backward, two_classes_backward;
Forward<Pointwise> pointwise_forward;
Backward<Pointwise, Operand> pointwise_backward;
MaskForward segmentation_forward;
MaskBackward segmentation_backward;

}  // namespace PG_ISA
#endif

}  // namespace pg::cpu
