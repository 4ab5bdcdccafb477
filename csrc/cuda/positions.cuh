// From a position's softmax to its loss, and to what the backward pass needs of it.
#pragma once

#include "cuda/loss.cuh"

namespace pg::cuda {

template <class T, bool kSmooth>
using Softmax = RunningSoftmax<RealOf<T>, DeviceMath, kSmooth>;

template <class Real>
struct Finished {
  Real max, log_sum, loss;

  __device__ __forceinline__ void save(const CrossEntropy& problem, int64_t position) const {
    problem.maxima<Real>()[position] = max;
    problem.log_sums<Real>()[position] = log_sum;
  }

  // Only under Reduction::kNone.
  __device__ __forceinline__ void store_loss(const CrossEntropy& problem, int64_t position) const {
    store_real(problem.loss.values.at(position), problem.loss.values.dtype, loss);
  }

  __device__ __forceinline__ void store(const CrossEntropy& problem, int64_t position) const {
    save(problem, position);
    if (problem.loss.reduction == Reduction::kNone) store_loss(problem, position);
  }
};

// `weight` is the label's. A thread makes one of these, so that its constants are worked out once.
template <class Real>
class Finisher {
 public:
  __device__ __forceinline__ explicit Finisher(const CrossEntropy& problem)
      : smoothing_(problem.smoothing<Real>()), limit_(problem.loss.term_limit<Real>()) {}

  template <bool kSmooth>
  __device__ __forceinline__ Finished<Real> operator()(
      const RunningSoftmax<Real, DeviceMath, kSmooth>& softmax, int label, Real label_logit,
      Real weight, Totals& totals) const {
    Real loss = 0, log_sum = 0;
    if (label >= 0) {
      log_sum = softmax.log_sum();
      loss = softmax.loss(log_sum, label_logit, weight, smoothing_);
      totals.loss += loss;
      totals.weight += weight;
      if (!(magnitude(loss) < limit_)) {
        totals.suspects |= 1 << CrossEntropy::kLogits;
        log_sum = with_sign_bit<Unsigned<sizeof(Real)>, Real>(log_sum);
      }
    } else if (label == kBadLabel) {
      totals.suspects |= 1 << CrossEntropy::kTarget;
      loss = not_a_number<Real>();
    }
    return {softmax.max, log_sum, loss};
  }

 private:
  Smoothing<Real> smoothing_;
  Real limit_;
};

// One of `slices` consecutive parts of the classes. The last ones may be empty.
struct ClassSlice {
  int first, end;

  __device__ __forceinline__ ClassSlice(int classes, int slice, int slices) {
    const int size = (classes + slices - 1) / slices;
    first = lesser(slice * size, classes);
    end = lesser(first + size, classes);
  }
};

template <class State, int kCount, int kThreads>
struct Shares {
  State at[kCount][kThreads];
};

// Threads that lie `width` apart hold slices of the same positions. Every thread of the block
// calls it, and the first `width` get the whole.
template <int kThreads, class State, int kCount>
__device__ __forceinline__ void merge_slices(State (&softmax)[kCount], unsigned width) {
  auto& shares = block_shared<Shares<State, kCount, kThreads>>().at;
  __syncthreads();  // the previous tile's shares have been read
  PG_UNROLL
  for (int i = 0; i < kCount; ++i) shares[i][threadIdx.x] = softmax[i];
  __syncthreads();  // this one's have been written
  if (threadIdx.x >= width) return;
  PG_NO_UNROLL
  for (unsigned other = threadIdx.x + width; other < kThreads; other += width) {
    PG_UNROLL
    for (int i = 0; i < kCount; ++i) softmax[i].merge(shares[i][other]);
  }
}

}  // namespace pg::cuda
