// From a position's softmax to its loss, and to what the backward pass needs of it.
#pragma once

#include "cuda/loss.cuh"
#include "cuda/planes.cuh"

namespace pg::cuda {

template <class T, bool kSmooth>
using Softmax = RunningSoftmax<RealOf<T>, ScalarMath, kSmooth>;

template <class Real, bool kSmooth>
__device__ __forceinline__ void finish_position(
    const CrossEntropy& problem, int64_t position, int label, Real label_logit,
    const RunningSoftmax<Real, ScalarMath, kSmooth>& softmax, Totals& totals) {
  Real loss = 0, log_sum = 0;
  if (label >= 0) {
    const Real weight = problem.weight_of<Real>(label);
    log_sum = softmax.log_sum();
    loss = softmax.loss(log_sum, label_logit, weight, problem.smoothing<Real>());
    totals.loss += loss;
    totals.weight += weight;
    if (!(magnitude(loss) < problem.loss.term_limit<Real>())) {
      totals.suspects |= 1 << CrossEntropy::kLogits;
      log_sum = with_sign_bit<Unsigned<sizeof(Real)>, Real>(log_sum);
    }
  } else if (label == kBadLabel) {
    totals.suspects |= 1 << CrossEntropy::kTarget;
    loss = not_a_number<Real>();
  }
  problem.maxima<Real>()[position] = softmax.max;
  problem.log_sums<Real>()[position] = log_sum;
  if (problem.loss.reduction == Reduction::kNone)
    store_real(problem.loss.values.at(position), problem.loss.values.dtype, loss);
}

// One of `slices` consecutive parts of the classes. The last ones may be empty.
struct ClassSlice {
  int first, end;

  __device__ __forceinline__ ClassSlice(int classes, int slice, int slices) {
    const int size = (classes + slices - 1) / slices;
    first = lesser(slice * size, classes);
    end = lesser(first + size, classes);
  }
};

// In shared memory: each slice's softmax for each position of a tile, at slice * tile + place.
// Positions change hands here, so that a warp's labels and results are adjacent in global memory.
template <class T, bool kSmooth, int kShares>
class SoftmaxShares {
  using Real = RealOf<T>;
  static constexpr int kBatch = 2;  // positions whose loads a thread has in flight together

 public:
  __device__ __forceinline__ void put(int share, const Softmax<T, kSmooth>& softmax) {
    max_[share] = softmax.max;
    sum_[share] = softmax.sum;
    if constexpr (kSmooth) spread_[share] = softmax.spread;
  }

  // It is the same at every position, so one thread of each slice calls this.
  __device__ __forceinline__ void put_weight(int slice, const Softmax<T, kSmooth>& softmax) {
    if constexpr (kSmooth) weight_[slice] = softmax.weight;
  }

  // Every thread calls it, after a barrier.
  __device__ __forceinline__ void finish(const CrossEntropy& problem, int64_t start, int tile,
                                         int slices, Totals& totals) const {
    const int count = lesser<int64_t>(problem.positions - start, tile);
    PG_NO_UNROLL
    for (int first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
      int64_t positions[kBatch];
      int labels[kBatch];
      Real logits[kBatch];
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i)
        positions[i] = start + lesser<int>(first + i * blockDim.x, count - 1);
      read_labels(problem, positions, labels);
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        logits[i] = load<T>(problem.logits.rows.at(positions[i]) +
                            greater(labels[i], 0) * problem.logits.class_stride);
      }
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int place = first + i * blockDim.x;
        if (place >= count) continue;
        Softmax<T, kSmooth> softmax = get(place, 0);
        PG_NO_UNROLL
        for (int slice = 1; slice < slices; ++slice)
          softmax.merge(get(slice * tile + place, slice));
        finish_position(problem, positions[i], labels[i], logits[i], softmax, totals);
      }
    }
  }

 private:
  __device__ __forceinline__ Softmax<T, kSmooth> get(int share, int slice) const {
    if constexpr (kSmooth) return {max_[share], sum_[share], spread_[share], weight_[slice]};
    return {max_[share], sum_[share], 0, 0};
  }

  Real max_[kShares], sum_[kShares], spread_[kSmooth ? kShares : 1], weight_[kWarp];
};

}  // namespace pg::cuda
