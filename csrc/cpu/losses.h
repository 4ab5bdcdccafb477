#pragma once

#include "core/binary_cross_entropy.h"
#include "core/cross_entropy.h"

namespace pg::cpu {

// Results do not depend on the number of threads.
Outcome forward(const CrossEntropy& problem, int threads);
Outcome forward(const BinaryCrossEntropy& problem, int threads);
Outcome backward(const CrossEntropy& problem, const ClassScores& gradient, int threads);
void backward(const BinaryCrossEntropy& problem, const Operand& gradient, int threads);

// Asks for huge pages under a fresh output: faulting it in 4 KB at a time costs more than the loss.
void prepare_output(void* data, int64_t bytes);

}  // namespace pg::cpu
