// How the blocks of a scan learn its verdict, so that one launch both tests and describes.
//
// A block that has finished waits for the rest, but only if all of them have started: CUDA
// promises progress to a block that has started, and nothing to one that still needs its place.
// So the last blocks to finish are always there to describe a failure, and on a card with room
// for the grid, that is all of them.
#pragma once

#include "cuda/dossier.cuh"

namespace pg::cuda {

class RollCall {
  // The fields of Scratch::roll, by their lowest bit. Being one word, they need no fence.
  enum Field { kStarted = 0, kFinished = 12, kGone = 24, kSuspicious = 36, kRound = 48 };

 public:
  static constexpr int kMostBlocks = (1 << kFinished) - 1;

  struct Result {
    int suspicion;  // the greatest of any block; 0 for a block that has nothing left to do
    Crew crew;
  };

  // Every thread constructs it, first of all.
  __device__ __forceinline__ explicit RollCall(const Receipt& receipt) : receipt_(receipt) {
    if (threadIdx.x != 0) return;
    block_shared<Start>().is_alone = gridDim.x == 1;
    if (gridDim.x > 1) at_start() = atomicAdd(&receipt.scratch->roll, one(kStarted));
  }

  // Every thread calls it, with its block's suspicion. A clean verdict is published here.
  __device__ __forceinline__ Result finish(int suspicion) const {
    Result& result = block_shared<Result>();
    if (threadIdx.x == 0) {
      result = gridDim.x == 1 ? Result{suspicion, {0, 1}} : answer(suspicion);
      if (!result.suspicion && result.crew.member == 0)
        publish(receipt_, {Verdict::kClean, 0}, nullptr);
    }
    __syncthreads();  // thread 0 has written the result
    return result;
  }

  // For one thread, once every block that waited has seen the verdict or may take it as clean.
  __device__ __forceinline__ void dismiss() const {
    if (block_shared<Start>().is_alone) return;
    store_relaxed(&receipt_.scratch->suspicion, 0);
    store_relaxed(&receipt_.scratch->roll, ((at_start() >> kRound) + 1) << kRound);
  }

 private:
  struct Start {
    Word roll;
    bool is_alone;
  };
  // Thread 0's alone. In a register it would crowd the hot loops.
  static __device__ __forceinline__ Word& at_start() { return block_shared<Start>().roll; }

  static __device__ __forceinline__ Word one(Field field) { return Word{1} << field; }
  static __device__ __forceinline__ int read(Word roll, Field field) {
    return roll >> field & kMostBlocks;
  }

  __device__ __forceinline__ Result answer(int suspicion) const {
    Scratch& scratch = *receipt_.scratch;
    const int blocks = gridDim.x;
    Word mine = one(kFinished);
    // Those that finished before the last one started are the ones that did not wait.
    if (read(at_start(), kStarted) == blocks - 1) mine += read(at_start(), kFinished) * one(kGone);
    if (suspicion) {
      atomicMax(&scratch.suspicion, Word(suspicion));
      __threadfence();  // the suspicion is in place before this block counts as finished
      mine += one(kSuspicious);
    }
    Word roll = atomicAdd(&scratch.roll, mine) + mine;
    const Result nothing_to_do{0, {blocks - read(roll, kFinished), 0}};
    if (read(roll, kStarted) < blocks) return nothing_to_do;
    while (read(roll, kFinished) < blocks) {
      __nanosleep(kPollNanoseconds);
      roll = load_relaxed(&scratch.roll);
      // A failure's round cannot end without this block, so the verdict was clean.
      if (roll >> kRound != at_start() >> kRound) return nothing_to_do;
    }
    if (!read(roll, kSuspicious)) {
      if (nothing_to_do.crew.member == 0) dismiss();
      return nothing_to_do;
    }
    __threadfence();  // the suspicion is read only after the last block has finished
    return {int(load_relaxed(&scratch.suspicion)),
            {nothing_to_do.crew.member, blocks - read(roll, kGone)}};
  }

  static constexpr unsigned kPollNanoseconds = 200;  // leaves the word free for those still to come

  const Receipt& receipt_;
};

}  // namespace pg::cuda
