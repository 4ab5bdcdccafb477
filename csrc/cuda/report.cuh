// The end of every check: one block describes a failure, and one thread publishes the outcome.
//
// Describing happens on the device, in stream order, because the tensor may be overwritten or
// freed before the host looks.
#pragma once

#include "cuda/launch.cuh"

namespace pg::cuda {

inline constexpr int kOutcomeWords = sizeof(Outcome) / sizeof(int64_t);

// Verdict and subject are an Outcome's first word.
struct OutcomeHeader {
  Verdict verdict;
  int32_t subject;
};

// One thread calls it. `findings` is null when the verdict needs none.
__device__ inline void publish(const Receipt& receipt, OutcomeHeader header,
                               const Findings* findings) {
  Slot& slot = *receipt.slot;
  int64_t* const words = reinterpret_cast<int64_t*>(&slot.outcome);
  int64_t sequence = receipt.ticket;
  bool writes = true;
  if (receipt.is_captured()) {
    if (header.verdict == Verdict::kClean) return;
    // An unread failure is kept; only a warning gives way.
    const int64_t failures = load_from_host(&slot.sequence);
    const Verdict kept = bit_cast<OutcomeHeader>(load_from_host(words)).verdict;
    writes = failures == load_from_host(&slot.acknowledged) ||
             (kept == Verdict::kEmptyMean && header.verdict != kept);
    sequence = failures + 1;
  }
  if (writes) {
    store_to_host(words, bit_cast<int64_t>(header));
    if (header.verdict != Verdict::kClean) {
      PG_NO_UNROLL
      for (int i = 1; i < kOutcomeWords; ++i) {
        int64_t word = 0;
        if (findings) memcpy(&word, reinterpret_cast<const char*>(findings) + 8 * (i - 1), 8);
        store_to_host(words + i, word);
      }
    }
  }
  __threadfence_system();  // the outcome reaches the host before the number that announces it
  store_to_host(&slot.sequence, sequence);
}

struct MergedFindings {
  static constexpr int kParts = 8;
  Findings parts[kParts];
};

// Every thread of the block calls it, once, with what it found.
__device__ inline void merge_and_publish(const Receipt& receipt, OutcomeHeader header,
                                         const Findings& mine) {
  constexpr int kParts = MergedFindings::kParts;
  Findings* const parts = block_shared<MergedFindings>().parts;
  if (threadIdx.x < kParts) parts[threadIdx.x] = mine;
  for (unsigned turn = 1; turn < blockDim.x / kParts; ++turn) {
    __syncthreads();  // the previous turn's threads are done with the parts
    if (threadIdx.x / kParts == turn) parts[threadIdx.x % kParts].merge(mine);
  }
  __syncthreads();  // and so are the last turn's
  if (threadIdx.x != 0) return;
  PG_NO_UNROLL
  for (int part = 1; part < kParts; ++part) parts[0].merge(parts[part]);
  publish(receipt, header, parts);
}

}  // namespace pg::cuda
