// A forward pass is two launches. In the first, each block leaves its totals in `partials`. The
// second is one block: it adds them up in a fixed order, stores the loss, and publishes.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/report.cuh"

namespace pg::cuda {

inline constexpr int kConcludeThreads = 256;

// Every thread of the block calls it.
__device__ __forceinline__ void store_partial(const Totals& mine, Totals* partials) {
  const Totals totals = sum_team(mine, blockDim.x);
  if (threadIdx.x == 0) partials[blockIdx.x] = totals;
}

template <class Loss>
__device__ __noinline__ void describe_loss(const Loss& problem, Conclusion conclusion,
                                           const Receipt& receipt) {
  Findings findings;
  findings.clear();
  for (int64_t index = threadIdx.x; index < problem.extent(conclusion.subject);
       index += kConcludeThreads) {
    problem.inspect(conclusion.subject, index, findings);
  }
  merge_and_publish(receipt, {conclusion.verdict, conclusion.subject}, findings);
}

template <class Loss>
__global__ void __launch_bounds__(kConcludeThreads)
    conclude(const __grid_constant__ Loss problem, const Totals* partials, unsigned count,
             const __grid_constant__ Receipt receipt) {
  Totals totals{};
  for (unsigned i = threadIdx.x; i < count; i += kConcludeThreads) totals = totals + partials[i];
  totals = sum_team(totals, kConcludeThreads);
  Conclusion& conclusion = block_shared<Conclusion>();
  if constexpr (std::is_same_v<Loss, CrossEntropy>) {
    double weight_sum = 0;
    if (problem.needs_weight_sum(totals))
      weight_sum = sum_team(problem.sum_weights(threadIdx.x, kConcludeThreads), kConcludeThreads);
    if (threadIdx.x == 0) conclusion = problem.conclude(totals, weight_sum);
  } else {
    if (threadIdx.x == 0) conclusion = problem.conclude(totals);
  }
  __syncthreads();  // thread 0 has written the conclusion
  if (conclusion.needs_findings()) {
    describe_loss(problem, conclusion, receipt);
  } else if (threadIdx.x == 0) {
    publish(receipt, {conclusion.verdict, conclusion.subject}, nullptr);
  }
}

// The grid depends on the problem alone, so the loss is the same on every card.
template <class Loss, class Kernel, class... Arguments>
Ticket submit_forward(Kernel kernel, int64_t tiles, int threads, const Loss& problem,
                      Totals* partials, Stream stream, std::vector<Subject> subjects,
                      const Arguments&... arguments) {
  const unsigned blocks = grid_for(tiles, kMaxPartials);
  return submit(stream, std::move(subjects), [&](const OnDevice&, const Receipt& receipt) {
    launch(kernel, blocks, threads, stream, problem, partials, arguments...);
    launch(conclude<Loss>, 1, kConcludeThreads, stream, problem, partials, blocks, receipt);
  });
}

inline constexpr int64_t kMaxBackwardBlocks = 1 << 20;

}  // namespace pg::cuda
