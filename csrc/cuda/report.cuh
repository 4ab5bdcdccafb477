// The end of every check: one thread publishes the outcome to the host.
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
__device__ __noinline__ inline void publish(const Receipt& receipt, OutcomeHeader header,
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

}  // namespace pg::cuda
