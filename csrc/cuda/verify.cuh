// The end of a backward pass: whether the logits still had the forward pass's fingerprint.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/report.cuh"

namespace pg::cuda {

// Enough waves to even out the last one, and few enough that each block's atomic is nothing.
inline constexpr int kMostVerifyingBlocks = 1 << 14;

// Every thread of the grid calls it, last of all.
__device__ __forceinline__ void hand_in_print(const CrossEntropy& problem, uint32_t print,
                                              const Receipt& receipt) {
  print = sum_team(print, blockDim.x);
  if (threadIdx.x != 0) return;
  // The sum and the count are one word, so they need no fence.
  const Word mine = Word{print} << 32 | 1;
  const Word all = atomicAdd(&receipt.scratch->handed_in, mine) + mine;
  if (uint32_t(all) != gridDim.x * gridDim.y) return;
  store_relaxed(&receipt.scratch->handed_in, 0);
  const Conclusion conclusion = problem.conclude_backward(all >> 32);
  publish(receipt, {conclusion.verdict, conclusion.subject}, nullptr);
}

}  // namespace pg::cuda
