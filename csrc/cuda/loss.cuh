// A forward pass is two launches. In the first, each block leaves its totals in `partials`. In the
// second, block 0 adds them up in a fixed order, stores the loss, and publishes. Its other blocks
// are there to describe a failure, and leave at once if none is in sight.
#pragma once

#include "cuda/dossier.cuh"
#include "cuda/math.cuh"

namespace pg::cuda {

inline constexpr int kConcludeThreads = 256, kConcludeBlocksPerMultiprocessor = 4;
inline constexpr int kElementsPerConcludeBlock = 16 * kConcludeThreads;
// Rows up to these lengths are searched for the logit to blame by one thread, and by one warp.
inline constexpr int kLongestThreadBlame = 64, kLongestStridedThreadBlame = 1024;
inline constexpr int kLongestWarpBlame = 4096;

// Every thread of the block calls it.
__device__ __forceinline__ void store_partial(const Totals& mine, Partials* partials) {
  const Totals totals = sum_team(mine, blockDim.x);
  if (threadIdx.x != 0) return;
  partials->totals[blockIdx.x] = totals;
  partials->signs[blockIdx.x] = (totals.suspects ? Partials::kHasSuspects : 0) |
                                (totals.weight != 0 ? Partials::kHasWeight : 0);
}

// Every thread of the block calls it, and every block gets the same answer.
__device__ __forceinline__ bool foresees_findings(const Partials& partials, unsigned count,
                                                  bool may_be_empty) {
  int signs = may_be_empty ? 0 : Partials::kHasWeight;
  PG_UNROLL
  for (unsigned first = 0; first < Partials::kMost; first += kConcludeThreads)
    signs |= partials.signs[lesser(first + threadIdx.x, count - 1)];
  return __syncthreads_or(signs & Partials::kHasSuspects) ||
         !__syncthreads_or(signs & Partials::kHasWeight);
}

// A team of threads takes each position, so that a long row is no thread's alone.
template <class Examine>
__device__ __forceinline__ void for_each_blamed_logit(const CrossEntropy& problem, Crew crew,
                                                      Examine&& examine) {
  const int longest_alone =
      problem.logits.has_adjacent_classes() ? kLongestThreadBlame : kLongestStridedThreadBlame;
  const int team = problem.classes <= longest_alone       ? 1
                   : problem.classes <= kLongestWarpBlame ? kWarp
                                                          : kConcludeThreads;
  const int teams = kConcludeThreads / team, member = threadIdx.x % team;
  PG_NO_UNROLL
  for (int64_t first = crew.member * teams; first < problem.positions; first += crew.size * teams) {
    const int64_t position = first + threadIdx.x / team;
    const bool is_bad = position < problem.positions && problem.has_bad_loss(position);
    const CrossEntropy::Blame blame =
        reduce_team(is_bad ? problem.least_blame(position, member, team) : CrossEntropy::kNoBlame,
                    team, [](auto a, auto b) { return lesser(a, b); });
    if (is_bad && member == 0) examine(problem.blamed_logit(position, blame));
  }
}

template <class Loss>
__device__ __noinline__ void describe_loss(const Loss& problem, Conclusion conclusion, Crew crew,
                                           const Receipt& receipt) {
  const int subject = conclusion.subject;
  const Evidence evidence = problem.evidence(subject);
  Surveyor<int64_t> surveyor(format_of(evidence.dtype), evidence.predicate);
  const auto examine = [&](Exhibit exhibit) {
    surveyor.examine(load_value_bits(exhibit.address, evidence.dtype),
                     [&] { return exhibit.position; });
  };
  int64_t index = crew.member * kConcludeThreads + threadIdx.x;
  if constexpr (std::is_same_v<Loss, CrossEntropy>) {
    if (subject == CrossEntropy::kLogits) {
      for_each_blamed_logit(problem, crew, examine);
      index = evidence.extent;
    }
  }
  PG_NO_UNROLL
  for (; index < evidence.extent; index += crew.size * kConcludeThreads) {
    const Exhibit exhibit = problem.template exhibit<DeviceMath>(subject, index);
    if (exhibit.address) examine(exhibit);
  }
  if (surveyor.hand_in(crew, receipt)) {
    publish_findings(receipt, {conclusion.verdict, subject}, evidence.dtype,
                     [&](int64_t position) { return problem.address_of(subject, position); });
  }
}

template <class Loss>
__global__ void __launch_bounds__(kConcludeThreads, kConcludeBlocksPerMultiprocessor)
    conclude(const __grid_constant__ Loss problem, const Partials* partials, unsigned count,
             const __grid_constant__ Receipt receipt) {
  const bool leads = blockIdx.x == 0;
  if (!leads && !foresees_findings(*partials, count, problem.may_be_empty())) return;
  Totals totals{};
  for (unsigned i = threadIdx.x; i < count; i += kConcludeThreads)
    totals = totals + partials->totals[i];
  totals = sum_team(totals, kConcludeThreads);
  Conclusion conclusion;  // the same in every thread of every block
  if constexpr (std::is_base_of_v<CrossEntropy, Loss>) {
    double weight_sum = 0;
    if (problem.needs_weight_sum(totals))
      weight_sum = sum_team(problem.sum_weights(threadIdx.x, kConcludeThreads), kConcludeThreads);
    if (leads && threadIdx.x == 0) problem.store(totals, weight_sum);
    conclusion = problem.conclude(totals, weight_sum);
  } else {
    if (leads && threadIdx.x == 0) problem.store(totals);
    conclusion = problem.conclude(totals);
  }
  if (conclusion.needs_findings()) {
    // Weights of both signs can cancel unforeseen.
    const bool is_alone = leads && !foresees_findings(*partials, count, problem.may_be_empty());
    describe_loss(problem, conclusion, {int(blockIdx.x), is_alone ? 1 : int(gridDim.x)}, receipt);
  } else if (leads && threadIdx.x == 0) {
    publish(receipt, {conclusion.verdict, conclusion.subject}, nullptr);
  }
}

inline int64_t elements_of(const CrossEntropy& problem) {
  return problem.positions * problem.classes;
}
inline int64_t elements_of(const Pointwise& problem) { return problem.count; }

template <class Loss>
void launch_conclusion(const Loss& problem, const Partials* partials, unsigned count, Stream stream,
                       const OnDevice& device, const Receipt& receipt) {
  const unsigned crew = grid_for(elements_of(problem) / kElementsPerConcludeBlock,
                                 kConcludeBlocksPerMultiprocessor * device.multiprocessors());
  launch(conclude<Loss>, crew, kConcludeThreads, stream, problem, partials, count, receipt);
}

// The first grid depends on the problem alone, so the sum's order is the same on every card.
template <class Loss, class Kernel, class... Arguments>
Ticket submit_forward(Kernel kernel, int64_t tiles, int threads, const Loss& problem,
                      Partials* partials, Stream stream, std::vector<Subject> subjects,
                      const Arguments&... arguments) {
  const unsigned blocks = grid_for(tiles, Partials::kMost);
  return submit(stream, std::move(subjects), [&](const OnDevice& device, const Receipt& receipt) {
    launch(kernel, blocks, threads, stream, problem, partials, arguments...);
    launch_conclusion(problem, partials, blocks, stream, device, receipt);
  });
}

}  // namespace pg::cuda
