#pragma once

#include "core/pointwise.h"
#include "core/segmentation.h"

namespace pg::cpu {

// Results do not depend on the number of threads.
Outcome forward(const CrossEntropy& problem, int threads);
Outcome forward(const Pointwise& problem, int threads);
Outcome forward(const Segmentation& problem, int threads);
// With a resize the gradient is contiguous Reals.
Outcome backward(const Segmentation& problem, const ClassScores& gradient, int threads);
Outcome backward(const CrossEntropy& problem, const ClassScores& gradient, int threads);
void backward(const Pointwise& problem, const Operand& gradient, int threads);

// Asks for huge pages under a fresh output: faulting it in 4 KB at a time costs more than the loss.
void prepare_output(void* data, int64_t bytes);

}  // namespace pg::cpu
